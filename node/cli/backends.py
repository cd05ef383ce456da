"""The one place that chooses between the public chain and Hub, and a devnet. It is slow to import,
so commands import it only once they run."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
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
from node.monitor.dashboard import Dashboard
from node.monitor.feed import Feed
from node.monitor.observer import Observer, observe
from node.system.backend import Backend, OpenBackend, PublicBackend, check_repo, find_run
from node.system.home import Home
from node.system.settings import RoleName, Target, WalletChoice
from protocol.clients.chain import check_network
from protocol.spec import RunSpec

WATCH_SECONDS = 1.0


@asynccontextmanager
async def open_backend(
    home: Home, target: Target, if_absent: IfAbsent = IfAbsent.OPEN
) -> AsyncIterator[Backend]:
    check_repo(target.repo, "--repo")
    if target.is_devnet:
        async with open_devnet(home, target, if_absent) as backend:
            yield backend
    else:
        if target.network:
            check_network(target.network)
        yield PublicBackend(home, target)


def backend_for(role: RoleName) -> OpenBackend:
    """A validator starts the home's devnet if it is not up; a miner waits for it."""
    if_absent = IfAbsent.START if role is RoleName.VALIDATOR else IfAbsent.WAIT
    return partial(open_backend, if_absent=if_absent)


@asynccontextmanager
async def open_observer(home: Home, target: Target) -> AsyncIterator[Observer]:
    async with open_backend(home, target, IfAbsent.SHOW) as backend:
        hub = backend.hub(None)
        run = await find_run(home, hub, await backend.repo())
        async with backend.chain(run.network, run.netuid, None) as chain:
            yield await observe(run, hub, chain)


async def feed_dashboard(
    home: Home, target: Target, dashboard: Dashboard, opened: Callable[[str], None]
) -> None:
    """For ever. It follows the home's own devnet through its stops and starts, and tells `opened`
    the run's repo each time."""
    while True:
        devnet = await running_devnet(home)
        async with open_observer(home, target) as observer:
            dashboard.feed = feed = Feed(observer, reads_chain=True)
            opened(observer.run.repo)
            try:
                if target.devnet or not target.is_devnet:
                    await asyncio.Event().wait()
                while await running_devnet(home) == devnet:
                    await asyncio.sleep(WATCH_SECONDS)
            finally:
                dashboard.feed = None
                await feed.close()


async def launch(home: Home, spec: RunSpec, target: Target, choice: WalletChoice) -> str:
    from node.devnet.owner import fit_to_devnet, launch_on_devnet, offer_run
    from node.owner.launching.commands import launch_in_public
    from node.owner.launching.corpus import prepare_data
    from node.owner.launching.launch import revise

    given = {name: value for name, value in vars(target).items() if value is not None}
    spec = revise(spec, **given)
    with tempfile.TemporaryDirectory(dir=home.root) as folder:
        scratch = Path(folder)
        if (spec.network, spec.netuid, spec.repo) != (None, None, None):
            return await launch_in_public(PublicBackend(home, Target()), spec, choice, scratch)
        data = prepare_data(spec, scratch)
        home.devnet.mkdir(exist_ok=True)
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

    public = nullcontext(PublicBackend(home, target))
    async with open_devnet_as_owner(home) if target.is_devnet else public as backend:
        return await amend_run(home, backend, choice, changes, from_round)
