"""The devnet's subnet owner, who fits a run spec to the devnet and launches it."""

import json
import logging
import math
import tempfile
from pathlib import Path

from node.devnet.client import DevnetBackend, ask, owner_hub
from node.devnet.server import BLOCK_SECONDS, DEVNET_NETUID, ORGANIZATION, Devnet, DevnetInfo, Keys
from node.owner.launching.corpus import prepare_data
from node.owner.launching.launch import launch, needs_linear_rule, revise, with_linear_rule
from node.owner.recipes.demo import demo_spec
from node.system.backend import DEVNET_NETWORK
from node.system.home import Home
from protocol.base.errors import OperatorError
from protocol.run import Run
from protocol.spec import Deadlines, RunSpec
from protocol.state.frozen_base import model_config
from protocol.training.model.causal_lm import size_of
from protocol.upgrade.spec import has_old_version, is_same_run, upgrade_spec

log = logging.getLogger(__name__)

SEATS = 2
QUICK = Deadlines(announce=6, collect=6, reduce=8, slot=23, anchor=4)
QUICK_PARAMETERS = 2_000_000
"""`QUICK` suits models up to this size on a laptop."""
FROZEN_WORK = 1 / 4
"""A frozen parameter takes time in passes, and none in encoding, sending or storing."""


def fit_to_devnet(
    spec: RunSpec, keys: Keys, seats: int = SEATS, block_seconds: float = BLOCK_SECONDS
) -> RunSpec:
    """Returns the spec with the devnet's chain, repo and hotkeys filled in.

    It also gets the devnet's round length and deadlines, if its own are the defaults, or were
    planned for GPUs and are too short for a laptop.
    """
    if needs_linear_rule(spec):
        log.warning(
            "a devnet is a subnet, whose validators cannot replay %s, so this run trains with kron "
            "at the same rate; `incentives.audits: 0` trusts its miners instead",
            spec.inner.optimizer,
        )
        spec = with_linear_rule(spec)
    deadlines, blocks = spec.deadlines, spec.blocks_per_round
    seats = len(spec.coordinators) or seats
    size = size_of(model_config(spec))
    parameters = size.parameters + size.frozen * FROZEN_WORK
    scale = math.ceil(max(parameters / QUICK_PARAMETERS, 1) ** 0.6)
    default = Deadlines(), RunSpec.model_fields["blocks_per_round"].default
    too_quick = scale > 1 and deadlines.slot * block_seconds < scale * QUICK.slot * BLOCK_SECONDS
    if (deadlines, blocks) == default or too_quick:
        deadlines = Deadlines(**{name: scale * value for name, value in QUICK})
        blocks = deadlines.announce + seats * deadlines.slot + 1
    else:
        seats = min(seats, deadlines.slots_in(blocks))
    publish, incentives = dict[str, int](), {}
    if parameters > QUICK_PARAMETERS:  # the default budgets are those of a validator with a GPU
        publish["eval_pages"], incentives = 2, {"audits": 1, "check_rows": 8}
    return revise(
        spec,
        network=DEVNET_NETWORK,
        netuid=DEVNET_NETUID,
        repo=f"{ORGANIZATION}/{spec.name}",
        coordinators=keys.coordinators(seats),
        start_block=None,
        deadlines=deadlines.model_dump(),
        blocks_per_round=blocks,
        data=spec.data.model_dump() | {"repo": None},
        incentives=incentives | spec.incentives.model_dump(exclude_unset=True),
        publish=publish | spec.publish.model_dump(exclude_unset=True) | {"checkpoint_every": 1},
    )


async def launch_on_devnet(
    home: Home, info: DevnetInfo, spec: RunSpec, data: Path, *, lead: int = 1
) -> Run:
    """`spec` has been fitted. Nodes learn of the run from `offer_run`."""
    owner = Keys(home).owner()
    with tempfile.TemporaryDirectory(dir=home.devnet) as scratch:
        async with DevnetBackend(home, info).chain(DEVNET_NETWORK, DEVNET_NETUID, owner) as chain:
            hub = owner_hub(info)
            return await launch(spec, data, owner.hotkey, hub, chain, Path(scratch), lead=lead)


async def offer_run(home: Home, info: DevnetInfo, repo: str) -> None:
    """Make it the run that nodes join when they name none."""
    await ask(
        info.hub, "/devnet/run", {"repo": repo, "proof": Keys(home).seed(f"run {repo}").hex()}
    )


async def ensure_run(home: Home, devnet: Devnet, spec: RunSpec | None) -> None:
    """Launch the spec, or the demo's if the devnet has no run; a run that it has goes on."""
    current = devnet.info.global_repo
    if current and spec is None:
        return
    seconds = devnet.chain.ledger.rules.block_seconds
    spec = spec or demo_spec(rounds=100)
    note = home.devnet / "specs" / f"{spec.name}.json"
    fitted = fit_to_devnet(spec, devnet.keys, block_seconds=seconds)
    if note.exists():
        if not _is_noted(fitted, note.read_text()):
            raise OperatorError(
                f"this devnet already has another run named {fitted.name}; change the spec's name, "
                "or choose another --home"
            )
    else:
        with tempfile.TemporaryDirectory(dir=home.devnet) as scratch:
            await launch_on_devnet(home, devnet.info, fitted, prepare_data(fitted, Path(scratch)))
        note.parent.mkdir(exist_ok=True)
        note.write_text(fitted.model_dump_json())
    devnet.set_run(str(fitted.repo))


def _is_noted(spec: RunSpec, note: str) -> bool:
    if has_old_version(document := json.loads(note)):
        return is_same_run(spec, RunSpec.model_validate(upgrade_spec(document)[0]))
    return note == spec.model_dump_json()
