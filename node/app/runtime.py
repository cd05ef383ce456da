"""`node run`: the real chain, Hub and transport, put under a peer and its role."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Literal

from node.app.activity import describe
from node.app.checks.standing import default_repo
from node.app.checks.startup import check_early, check_fit, checking_reach, learn_address
from node.app.listening import listen
from node.app.outcome import Ending
from node.app.roles import BuildRole, build_role
from node.miner.loop import Miner
from node.monitor.guests import Guests
from node.monitor.server import Monitor
from node.system.backend import (
    PRIVATE_NETWORK,
    Backend,
    OpenBackend,
    find_run,
    read_ownership_problem,
)
from node.system.home import Home, exclusive
from node.system.settings import NodeSettings
from node.system.signals import time_to_save
from protocol.base import stored
from protocol.base.errors import OperatorError, RefusedError, UnavailableError
from protocol.base.interfaces import Hub
from protocol.base.progress import doing
from protocol.base.retry import retry
from protocol.base.schema import RepoId, StrictModel
from protocol.base.tasks import cancel, in_background
from protocol.clients.wallet import Wallet
from protocol.peer import HEAD, Clients, Peer, PeerSettings, Role
from protocol.run import Run
from protocol.upgrade.home import move_state

log = logging.getLogger(__name__)


class _Remembered(StrictModel):
    """So that a restart keeps its address, and needs no Hub to know its own repo."""

    version: Literal[1] = 1
    port: int = 0
    repo: RepoId | None = None


async def run_node(
    settings: NodeSettings,
    open_backend: OpenBackend,
    build: BuildRole = build_role,
    guests: Guests | None = None,
    ending: Ending | None = None,
) -> None:
    home = Home.open(settings.home)
    check_early(settings)
    async with AsyncExitStack() as stack:
        monitor = await stack.enter_async_context(Monitor(settings, guests).serving())
        with doing("reaching the host" if settings.target.is_private else "finding the run"):
            backend = await stack.enter_async_context(open_backend(home, settings.target))
        wallet = await backend.wallet(settings.wallet, settings.role)
        hotkey = wallet.hotkey.ss58_address
        taken = f"a node with hotkey {hotkey} already runs in {home.root}; stop it first"
        stack.enter_context(exclusive(home.node(hotkey) / "lock", taken))
        stack.enter_context(monitor.listed(home, hotkey))
        repo = await backend.repo()
        while True:
            async with _open_peer(home, backend, wallet, repo, settings) as peer:
                with doing("checking this machine against the run"):
                    await asyncio.to_thread(check_fit, home, peer, settings)
                with doing("fetching the run's data, and any frozen weights"):
                    shards = await peer.open()
                with doing("building the model"):
                    role = await build(peer, shards, settings)
                monitor.watch(peer, role)
                try:
                    telling = _telling(peer, role, ending or Ending(settings.home))
                    async with checking_reach(peer, settings), telling:
                        repo = await _play(peer, role)
                finally:
                    peer.store.drop_spares()
                    with time_to_save():
                        await role.close()
            log.info("the owner has named %s as the next run; joining it", repo)


@asynccontextmanager
async def _telling(peer: Peer, role: Role, ending: Ending) -> AsyncIterator[None]:
    """What the node is doing, and how a private run has turned out."""
    is_private = peer.run.network == PRIVATE_NETWORK
    watching = [in_background("the run's summary", ending.watch(peer, role))] if is_private else []
    try:
        with doing(partial(describe, peer, role)):
            yield
    finally:
        await cancel(*watching)


async def _play(peer: Peer, role: Role) -> str:
    """A miner that is told to stop stays in the swarm until its last steps are merged."""
    playing = asyncio.create_task(peer.play(role))
    try:
        await asyncio.wait([playing])
        return playing.result()
    except asyncio.CancelledError:
        if isinstance(role, Miner):
            with time_to_save():
                await role.hand_over()
        raise
    finally:
        await cancel(playing)


@asynccontextmanager
async def _open_peer(
    home: Home, backend: Backend, wallet: Wallet, repo: str, settings: NodeSettings
) -> AsyncIterator[Peer]:
    hub, hotkey = backend.hub(wallet), wallet.hotkey.ss58_address
    run = await find_run(home, hub, repo)
    folder = home.state(hotkey, run.id)
    if earlier := run.spec.upgraded_from:
        move_state(home.state(hotkey, earlier), folder, run.spec)
    path = folder / "node.json"
    remembered = stored.load(_Remembered, path) or _Remembered()
    own_repo = settings.own_repo or await _default_repo(hub, run, hotkey, remembered.repo)
    identity, listening = home.node(hotkey) / "identity.key", settings.listening
    async with AsyncExitStack() as stack:
        chain = await stack.enter_async_context(backend.chain(run.network, run.netuid, wallet))
        rules = await retry("read the run's rules", chain.rules, 2.0, None)
        if problem := await read_ownership_problem(run, rules.owner, chain):
            if not (folder / HEAD).exists():
                raise OperatorError(problem)
            log.warning("we go on with the run that we know, although %s", problem)
        if not backend.is_loopback:
            with doing("having our port checked from outside"):
                listening = await learn_address(settings, backend, run, chain, wallet.hotkey)
        transport = await stack.enter_async_context(
            listen(wallet.hotkey, identity, listening, backend, remembered.port)
        )
        multiaddrs = transport.address.multiaddrs
        port = int(multiaddrs[0].rsplit("/", 1)[1]) if multiaddrs else 0
        with suppress(OSError):
            stored.save(_Remembered(port=port, repo=own_repo), path)
        where = multiaddrs[0] if multiaddrs else "no inbound port"
        log.info("%s %s joins %s from %s", settings.role, hotkey, repo, where)
        cache = int(settings.data_cache_gb * 2**30)
        peer_settings = PeerSettings(folder, own_repo, listening.bandwidth, cache)
        yield Peer(run, rules, Clients(wallet.hotkey, chain, hub, transport), peer_settings)


async def _default_repo(hub: Hub, run: Run, hotkey: str, remembered: str | None) -> str | None:
    try:
        user = await retry("ask for our account's name", hub.whoami, 0.5, 1 if remembered else 3)
    except RefusedError as error:
        if hotkey in run.spec.coordinators:
            raise OperatorError(
                f"a coordinator must be able to write to the Hub: {error}"
            ) from None
        log.warning("we will publish nothing of our own: %s", error)
        return None
    except UnavailableError:
        return remembered
    return default_repo(user, run, hotkey)
