"""`node host`: launch the run if it is new, serve it, and coordinate it as a validator."""

import asyncio
import logging
import math
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from node.app.checks.startup import check_early
from node.app.outcome import Ending
from node.app.roles import build_role
from node.app.runtime import run_node
from node.host.backend import connect
from node.host.chain import HostChain, create_ledger
from node.host.clients import PrivateChain, PrivateHub
from node.host.link import Link
from node.host.members import HOST_NAME, Members
from node.host.membership import make_default, own_member
from node.host.mirror import Mirror, claim_mirror
from node.host.pace import default_round_seconds, fit_to_host, is_late, tuning_round_seconds
from node.host.server import HostServer
from node.host.serving import ledger_path, listening, open_server, own_membership
from node.host.start import Premises
from node.host.timeline import timeline_path
from node.owner.data.prepare import prepare
from node.owner.launching.corpus import prepare_data
from node.owner.launching.launch import launch
from node.owner.planning.friends import Tuning, write_tuning_spec
from node.system.backend import Guard, check_repo, find_run
from node.system.settings import NodeSettings, RoleName, Target
from protocol.base.errors import OperatorError
from protocol.base.progress import doing
from protocol.base.signing import digest_of
from protocol.base.tasks import first_of
from protocol.clients.hub import HuggingFaceHub
from protocol.peer import Peer, Role
from protocol.spec import RunSpec
from protocol.state.archive import Archive
from protocol.state.frozen_base import model_config
from protocol.state.shard_cache import ShardCache
from protocol.training.devices import choose_device
from protocol.training.model.causal_lm import parse_config, shapes, size_of
from protocol.upgrade.spec import is_same_run
from validator.loop import Validator

log = logging.getLogger(__name__)

LEAD_BLOCKS = 4
"""From the launch to the start. Until a miner is ready, a block is made only to seat the host and
that miner and to take their addresses, so it trains at once."""


@dataclass(frozen=True)
class HostSettings:
    spec: RunSpec | None
    """None goes on with the home's run."""
    round_seconds: float | None = None
    history_gb: float | None = None
    mirror: str | None = None
    """Empty for no mirror. This and `history_gb`, if None, are as they were last time."""
    tuning: Tuning | None = None
    """In place of a spec."""


async def host(
    premises: Premises,
    settings: HostSettings,
    node: NodeSettings,
    on_open: Callable[[], None] = lambda: None,
) -> None:
    """`node` are the settings of the host's own validator. `on_open` is called once guests can
    join."""
    premises.identity.peer_port = node.listening.port or premises.identity.peer_port
    node = _on_premises(premises, node)
    check_early(node)
    if settings.mirror:
        check_repo(settings.mirror, "--mirror")
        await claim_mirror(HuggingFaceHub(None, None), settings.mirror)
    if settings.tuning:
        spec = await asyncio.to_thread(_spec_for, settings.tuning, premises)
        settings = replace(settings, spec=spec)
    async with serving_run(premises, settings, node.local.device) as server:
        _announce(premises, node)
        on_open()
        ending = Ending(node.home, partial(_names, server.members))
        coordinating = _coordinate(premises, server, node, ending)
        try:
            await first_of(server.chain.run(), server.timeline.watch(), coordinating)
        except asyncio.CancelledError:
            if ending.told and (failure := ending.told.failure):
                raise OperatorError(failure) from None
            raise


def _names(members: Members) -> dict[str, str]:
    miners = (each for each in members.all() if each.role is RoleName.MINER)
    return {each.hotkey: each.name for each in miners if each.hotkey}


def _spec_for(tuning: Tuning, premises: Premises) -> RunSpec | None:
    """Writes the spec. Returns None if the same command began the home's run, which resumes."""
    identity, digest = premises.identity, tuning.digest()
    if identity.repo is None:
        identity.tuned_from = digest
        return write_tuning_spec(tuning, premises.home.host)
    if digest != identity.tuned_from:
        raise OperatorError(
            f"this home hosts {identity.repo}, which began with another model, data or settings; "
            "`node host` alone goes on with that run. For a new one, choose another --home"
        )
    return None


@asynccontextmanager
async def serving_run(
    premises: Premises, settings: HostSettings, device: str = "cpu"
) -> AsyncIterator[HostServer]:
    """Launches the run if it is new, and serves it. The caller runs the chain, which makes
    blocks."""
    home, identity, spec = premises.home, premises.identity, None
    if identity.repo is None:
        spec = await asyncio.to_thread(_begin, premises, settings, device)
    repo = str(spec.repo if spec else identity.repo)
    if settings.history_gb is not None:
        identity.history_gb = settings.history_gb
    if settings.mirror is not None:
        identity.mirror = settings.mirror or None
    server = open_server(home, identity, repo, identity.history_bytes)
    await server.chain.resume()
    make_default(home, HOST_NAME)
    async with listening(home, server, premises.listener):
        if spec and settings.spec:
            await _launch(premises, spec)
            identity.repo, identity.launched_from = repo, _digest(settings.spec)
        else:
            await _check_unchanged(premises, settings, server.chain)
        identity.save(home)
        yield server


def _begin(premises: Premises, settings: HostSettings, device: str) -> RunSpec:
    """Fit the spec, and start a ledger for it, in place of what an unfinished launch has left."""
    home, identity = premises.home, premises.identity
    if (spec := settings.spec) is None:
        raise OperatorError(f"{home.root} hosts no run yet; give --model and --data, or --run FILE")
    parameters = sum(map(math.prod, shapes(parse_config(spec.model)).values()))
    seconds = settings.round_seconds or (
        tuning_round_seconds(spec, size_of(model_config(spec)), choose_device(device).type == "cpu")
        if spec.epochs
        else default_round_seconds(spec, parameters)
    )
    spec = fit_to_host(spec, str(own_member(identity, "validator").hotkey), seconds)
    shutil.rmtree(home.host / "repos", ignore_errors=True)
    timeline_path(home).unlink(missing_ok=True)
    owner, block_seconds = own_member(identity, "owner").hotkey, seconds / spec.blocks_per_round
    create_ledger(ledger_path(home), str(owner), block_seconds, identity.derive("blocks"))
    log.info("launching %s: %s parameters, rounds of %g s", spec.name, f"{parameters:,}", seconds)
    return spec


async def _launch(premises: Premises, spec: RunSpec) -> None:
    membership = own_membership(premises.identity, "owner", premises.bound)
    link = Link(membership.addresses, membership.fingerprint, membership.token)
    with tempfile.TemporaryDirectory(dir=premises.home.root) as folder:
        with doing("packing the data"):
            data = await asyncio.to_thread(_prepare_data, spec, Path(folder))
        async with aclosing(link):
            hub, chain, owner = PrivateHub(link, HOST_NAME), PrivateChain(link), membership.wallet
            with doing("loading the first weights, and storing them for the guests"):
                await launch(spec, data, owner.hotkey, hub, chain, Path(folder), lead=LEAD_BLOCKS)


def _prepare_data(spec: RunSpec, scratch: Path) -> Path:
    """Every run names a corpus, though a custom model's members never read theirs."""
    if not spec.has_custom_model:
        return prepare_data(spec, scratch)
    (note := scratch / "note.txt").write_text("This run's members bring their own data.\n" * 1024)
    prepare([str(note)], scratch / "data")
    return scratch / "data"


async def _check_unchanged(premises: Premises, settings: HostSettings, chain: HostChain) -> None:
    identity, seconds = premises.identity, settings.round_seconds
    cure = "to go on with that run, or choose another --home for a new one"
    async with connect(own_membership(identity, "owner", premises.bound)) as backend:
        run = await find_run(premises.home, backend.hub(None), await backend.repo())
    if (spec := settings.spec) and not (
        is_same_run(spec, run.spec)
        if run.spec.upgraded_from
        else _digest(spec) == identity.launched_from
    ):
        raise OperatorError(
            f"this home hosts {identity.repo}, which was launched from another spec; drop --run "
            f"{cure}. `node amend` changes a run's schedule or its end"
        )
    was = run.spec.blocks_per_round * chain.rules.block_seconds
    if seconds and not math.isclose(seconds, was):
        raise OperatorError(f"this home's run has rounds of {was:g} s; drop --round-seconds {cure}")


def _digest(spec: RunSpec) -> str:
    """Covers only the keys that the owner wrote, since a later release may add defaults."""
    return digest_of(spec.model_dump_json(exclude_unset=True).encode())


def _on_premises(premises: Premises, node: NodeSettings) -> NodeSettings:
    """Peers reach the validator at the host's address, by default on the next port."""
    (host, port), listening = premises.bound, node.listening
    peer_port = premises.identity.peer_port or (None if premises.is_loopback else port + 1)
    listening = replace(
        listening, host=host, port=peer_port, external_host=premises.identity.external_host
    )
    return replace(node, listening=listening, target=Target(membership=HOST_NAME))


def _announce(premises: Premises, node: NodeSettings) -> None:
    identity = premises.identity
    log.info("hosting %s at %s", identity.repo, ", ".join(identity.addresses))
    if premises.is_loopback:
        log.info("only this machine can join; for others, add --bind 0.0.0.0:%d", premises.bound[1])
    else:
        log.info("guests need TCP ports %d and %d open", premises.bound[1], node.listening.port)
    mirror = f"; checkpoints are mirrored to {identity.mirror}" if identity.mirror else ""
    log.info("earlier checkpoints take up to %g GB%s", identity.history_gb, mirror)
    log.info("`node invite NAME` admits a guest; rounds begin with the first miner")


@dataclass(frozen=True)
class _OwnGuard:
    """Asks the host's chain directly whom to admit. A guest dials our validator as soon as it has
    named its peer id, which the validator would otherwise learn only with the next block."""

    chain: HostChain
    guard: Guard

    def admits(self, peer_id: str) -> bool:
        return self.chain.admits(peer_id)

    async def vouch_for(self, peer_id: str) -> None:
        await self.guard.vouch_for(peer_id)


async def _coordinate(
    premises: Premises, server: HostServer, node: NodeSettings, ending: Ending
) -> None:
    async def build(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
        server.follow(peer.run)
        role = await build_role(peer, shards, settings)
        if isinstance(role, Validator):
            server.chain.must_wait = lambda: is_late(role, server.chain.block)
        return role

    home = premises.home
    async with connect(own_membership(premises.identity, "validator", premises.bound)) as backend:
        backend.is_loopback = premises.is_loopback
        backend.guard = _OwnGuard(server.chain, backend.guard)
        guests = Members(home).guests
        tasks = [run_node(node, lambda home, target: nullcontext(backend), build, guests, ending)]
        if mirror := premises.identity.mirror:
            hub = backend.hub(None)
            archive = Archive(await find_run(home, hub, await backend.repo()), hub)
            scratch, real_hub = home.host / "mirror", HuggingFaceHub(None, None)
            tasks.append(Mirror(server.files, archive, real_hub, mirror, scratch).run())
        try:
            await first_of(*tasks)
        except asyncio.CancelledError:
            await ending.tell_so_far()
            raise
