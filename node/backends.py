"""The one place that chooses between the public chain and Hub, a devnet and a private run. It is
slow to import, so commands import it only once they run."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

from node.devnet.access import (
    IfAbsent,
    open_devnet,
    open_devnet_as_owner,
    reach_devnet,
    running_devnet,
)
from node.devnet.server import Keys
from node.host.backend import connect, join
from node.host.invitation import Invitation
from node.host.members import HOST_NAME, Members
from node.host.membership import Membership
from node.host.serving import is_hosting, open_own_run
from node.monitor.dashboard import Dashboard
from node.monitor.feed import Feed
from node.monitor.observer import Observer, observe
from node.system.backend import Backend, OpenBackend, PublicBackend, check_repo, find_run
from node.system.home import Home
from node.system.settings import RoleName, Target, WalletChoice
from protocol.base.errors import OperatorError
from protocol.clients.chain import check_network
from protocol.spec import RunSpec

WATCH_SECONDS = 1.0


@asynccontextmanager
async def open_backend(
    home: Home, target: Target, if_absent: IfAbsent = IfAbsent.OPEN
) -> AsyncIterator[Backend]:
    check_repo(target.repo, "--repo")
    target = target.in_home(home.root)
    if target.is_private:
        async with _open_private(home, target, if_absent) as private:
            yield private
    elif target.is_devnet:
        async with open_devnet(home, target, if_absent) as backend:
            yield backend
    else:
        if target.network:
            check_network(target.network)
        yield PublicBackend(home, target)


def _open_private(
    home: Home, target: Target, if_absent: IfAbsent
) -> AbstractAsyncContextManager[Backend]:
    wait = if_absent in (IfAbsent.WAIT, IfAbsent.START)
    if target.join:
        return join(home, Invitation.parse(target.join), wait=wait)
    if target.membership != HOST_NAME:
        return connect(Membership.load(home, str(target.membership)), wait=wait)
    if wait:
        raise OperatorError(
            "this home hosts a run, and `node host` is its validator; to take part from here too, "
            "run `node invite NAME`, and give the line that it prints with --join"
        )
    return open_own_run(home, "validator", only_reads=if_absent is IfAbsent.SHOW)


def backend_for(role: RoleName) -> OpenBackend:
    """A validator starts the home's devnet if it is not up; a miner waits for it."""
    if_absent = IfAbsent.START if role is RoleName.VALIDATOR else IfAbsent.WAIT
    return partial(open_backend, if_absent=if_absent)


@asynccontextmanager
async def open_observer(
    home: Home, target: Target, *, any_version: bool = True
) -> AsyncIterator[Observer]:
    async with open_backend(home, target, IfAbsent.SHOW) as backend:
        hub = backend.hub(None)
        run = await find_run(home, hub, await backend.repo(), to_read=any_version)
        async with backend.chain(run.network, run.netuid, None) as chain:
            yield await observe(run, hub, chain)


async def feed_dashboard(
    home: Home, target: Target, dashboard: Dashboard, opened: Callable[[str], None]
) -> None:
    """For ever. It follows the home's own devnet or host through their stops and starts, and tells
    `opened` the run's repo each time."""
    is_host = target.membership == HOST_NAME
    if is_host:
        dashboard.guests = Members(home).guests

    async def server(before: object = None) -> object:
        """Who serves the run; nothing, if we must read it from the disk."""
        if is_host:  # It comes back at the same address, so we go on asking there.
            return before or await asyncio.to_thread(is_hosting, home)
        return await running_devnet(home) if target.is_devnet and not target.devnet else target

    while True:
        serving = await server()
        async with open_observer(home, target) as observer:
            dashboard.feed = feed = Feed(observer, reads_chain=True, at_rest=not serving)
            opened(observer.run.repo)
            try:
                while await server(serving) == serving:
                    await asyncio.sleep(WATCH_SECONDS)
            finally:
                dashboard.feed = None
                await feed.close()


async def launch(home: Home, spec: RunSpec, target: Target, choice: WalletChoice) -> str:
    from node.devnet.owner import fit_to_devnet, launch_on_devnet, offer_run
    from node.owner.launching.commands import launch_in_public
    from node.owner.launching.corpus import prepare_data
    from node.owner.launching.launch import check_replayable, revise

    given = {name: value for name, value in vars(target).items() if value is not None}
    spec = revise(spec, **given)
    check_replayable(spec)
    with tempfile.TemporaryDirectory(dir=home.root) as folder:
        scratch = Path(folder)
        if (spec.network, spec.netuid, spec.repo) != (None, None, None):
            return await launch_in_public(PublicBackend(home, Target()), spec, choice, scratch)
        data = prepare_data(spec, scratch)
        home.devnet.mkdir(exist_ok=True, mode=0o700)
        async with reach_devnet(home, None, IfAbsent.OPEN) as info:
            run = await launch_on_devnet(home, info, fit_to_devnet(spec, Keys(home)), data)
            await offer_run(home, info, run.repo)
    return (
        f"Launched {run.repo} on the devnet in {home.root}, with {run.spec.blocks_per_round} "
        "blocks to a round.\nJoin it with `node run --role validator` and `node run --role miner`."
    )


async def amend(
    home: Home,
    changes: Mapping[str, object],
    from_round: int | None,
    target: Target,
    choice: WalletChoice,
) -> str:
    from node.owner.launching.commands import amend_run

    target = target.in_home(home.root)
    as_owner: AbstractAsyncContextManager[Backend] = nullcontext(PublicBackend(home, target))
    if target.is_devnet:
        as_owner = open_devnet_as_owner(home)
    elif target.is_private:
        if target.membership != HOST_NAME:
            raise OperatorError("only its host amends a private run; run this in the host's home")
        if changes["successor"] or changes["take_over_from"]:
            raise OperatorError("a private run has one owner and no successor; host the next anew")
        as_owner = open_own_run(home, "owner")
    async with as_owner as backend:
        return await amend_run(home, backend, choice, changes, from_round)
