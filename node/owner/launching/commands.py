"""What `node launch` and `node amend` do: find the owner's hotkey, Hub and chain, and use them."""

import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from pydantic import ValidationError

from node.app.backend import Backend, PublicBackend, find_run
from node.devnet.client import DevnetBackend, IfAbsent, reach_devnet
from node.devnet.info import DevnetInfo
from node.devnet.owner import fit_to_devnet, launch_on_devnet, offer_run, owner_hub
from node.devnet.server import Keys
from node.devnet.substrate import register
from node.owner.launching.amend import amend, earliest_round, read_amendments
from node.owner.launching.launch import launch, prepare_data, revise
from node.system.home import Home
from node.system.settings import RoleName, Target, WalletChoice
from protocol.base.errors import OperatorError
from protocol.base.schema import first_problem
from protocol.commitments import Pin
from protocol.messages import Amendment
from protocol.spec import RunSpec

LEAD_BLOCKS = 50
"""From the launch to a run's first step, unless the spec says when: time to download round 0."""


async def launch_spec(home: Home, spec: RunSpec, target: Target, choice: WalletChoice) -> str:
    given = {name: value for name, value in vars(target).items() if value is not None}
    spec = revise(spec, **given)
    with tempfile.TemporaryDirectory(dir=home.root) as scratch:
        if spec.network is None and spec.netuid is None and spec.repo is None:
            return await _launch_on_devnet(home, spec, Path(scratch))
        return await _launch_in_public(home, spec, choice, Path(scratch))


async def _launch_on_devnet(home: Home, spec: RunSpec, scratch: Path) -> str:
    data = prepare_data(spec, scratch)
    home.devnet.mkdir(exist_ok=True)
    async with reach_devnet(home, None, IfAbsent.OPEN) as info:
        run = await launch_on_devnet(home, info, fit_to_devnet(spec, Keys(home)), data)
        await offer_run(home, info, run.repo)
    return (
        f"Launched {run.repo} on the devnet in {home.root}, with {run.spec.blocks_per_round} "
        "blocks to a round.\nJoin it with `node run --role validator` and `node run --role miner`."
    )


async def _launch_in_public(home: Home, spec: RunSpec, choice: WalletChoice, scratch: Path) -> str:
    if spec.network is None or spec.netuid is None or spec.repo is None or not spec.coordinators:
        raise OperatorError(
            "a real run needs network, netuid, repo and coordinators in its spec; set all four, "
            "or none of the first three for the devnet"
        )
    backend = PublicBackend(home, Target())
    owner = await backend.wallet(choice, RoleName.VALIDATOR)
    data = prepare_data(spec, scratch)
    async with backend.chain(spec.network, spec.netuid, owner) as chain:
        hub = backend.hub(owner)
        run = await launch(spec, data, owner.hotkey, hub, chain, scratch, lead=LEAD_BLOCKS)
        written = (await chain.commitments(await chain.finalized_block())).get(run.owner)
        # A run that is still going may need its amendments, which our commitment names.
        pin = Pin.parse(written.data) if written else None
        if pin is None or not pin.count:
            await chain.commit(Pin(repo=run.repo).encode(run.id))
    return (
        f"Launched {run.repo}; training starts at block {run.start_block}. Give each coordinator "
        f"write access to it.\nJoin it with `node run --role miner --repo {run.repo}`."
    )


async def amend_run(
    home: Home,
    changes: Mapping[str, object],
    from_round: int | None,
    target: Target,
    choice: WalletChoice,
) -> str:
    async with AsyncExitStack() as stack:
        backend: Backend
        if target.is_devnet:
            info = await stack.enter_async_context(_as_devnet_owner(home))
            backend, owner, hub = DevnetBackend(home, info), Keys(home).owner(), owner_hub(info)
        else:
            backend = PublicBackend(home, target)
            owner = await backend.wallet(choice, RoleName.VALIDATOR)
            hub = backend.hub(owner)
        run = await find_run(home, hub, await backend.repo())
        chain = await stack.enter_async_context(backend.chain(run.network, run.netuid, owner))
        await read_amendments(run, hub, chain)
        earliest = max([await earliest_round(run, chain), *(a.from_round for a in run.amendments)])
        try:
            amendment = Amendment.model_validate({"from_round": from_round or earliest, **changes})
        except ValidationError as error:
            raise OperatorError(f"{first_problem(error)}; correct that option") from None
        await amend(run, amendment, owner.hotkey, hub, chain)
    return f"Amended {run.repo} from round {amendment.from_round}."


@asynccontextmanager
async def _as_devnet_owner(home: Home) -> AsyncIterator[DevnetInfo]:
    """Only a registered hotkey can write a commitment. On a real subnet the owner's is UID 0."""
    async with reach_devnet(home, None, IfAbsent.OPEN) as info:
        await register(info.chain, Keys(home).owner().hotkey.ss58_address, validator=False)
        yield info
