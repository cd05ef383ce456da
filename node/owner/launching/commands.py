"""`node launch` on a public chain, and `node amend`: the steps, with the Hub and chain opened."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from node.owner.launching.amend import (
    amend,
    current_round,
    read_amendments,
    rollback_to,
    take_over,
    withdraw,
)
from node.owner.launching.corpus import prepare_data
from node.owner.launching.edits import changes_from, describe_changes, describe_effects
from node.owner.launching.launch import launch
from node.owner.launching.limits import chain_warnings
from node.owner.launching.new_data import upload_new_data
from node.owner.launching.revising import earliest_round, stretched_schedule
from node.owner.launching.run_repo import ATTEMPTS
from node.system.backend import Backend, find_run
from node.system.home import Home
from node.system.settings import RoleName, WalletChoice
from protocol.base.errors import OperatorError
from protocol.base.interfaces import Chain, Hotkey, Hub
from protocol.base.retry import retry
from protocol.base.schema import first_problem
from protocol.commitments import Pin
from protocol.messages import Amendment
from protocol.run import Run
from protocol.spec import RunSpec

log = logging.getLogger(__name__)

LEAD_BLOCKS = 50
"""From the launch to a run's first step, unless the spec says when: time to download round 0."""


async def launch_in_public(
    backend: Backend, spec: RunSpec, choice: WalletChoice, scratch: Path
) -> str:
    if spec.network is None or spec.netuid is None or spec.repo is None or not spec.coordinators:
        raise OperatorError(
            "a real run needs network, netuid, repo and coordinators in its spec; set all four, "
            "or none of the first three for the devnet"
        )
    owner = await backend.wallet(choice, RoleName.VALIDATOR)
    data = prepare_data(spec, scratch)
    async with backend.chain(spec.network, spec.netuid, owner) as chain:
        await _warn(spec, chain)
        hub = backend.hub(owner)
        run = await launch(spec, data, owner.hotkey, hub, chain, scratch, lead=LEAD_BLOCKS)
        written = (await chain.commitments(await chain.finalized_block(), [run.owner])).get(
            run.owner
        )
        # A run that is still going may need its amendments, which our commitment names.
        pin = Pin.parse(written.data) if written else None
        if pin is None or not pin.count:
            await chain.commit(Pin(repo=run.repo).encode(run.id))
    return (
        f"Launched {run.repo}; training starts at block {run.start_block}. Give each coordinator "
        f"write access to it.\nJoin it with `node run --role miner --repo {run.repo}`."
    )


async def _warn(spec: RunSpec, chain: Chain) -> None:
    async def read() -> list[str]:
        neurons = await chain.neurons(await chain.finalized_block())
        return chain_warnings(spec, await chain.rules(), neurons)

    for warning in await retry("read the subnet", read, 2.0, ATTEMPTS):
        log.warning("%s", warning)


async def amend_run(
    home: Home,
    backend: Backend,
    choice: WalletChoice,
    changes: Mapping[str, object],
    from_round: int | None,
) -> str:
    owner = await backend.wallet(choice, RoleName.VALIDATOR)
    hub = backend.hub(owner)
    run = await find_run(home, hub, await backend.repo())
    async with backend.chain(run.network, run.netuid, owner) as chain:
        me, said = owner.hotkey.ss58_address, []
        changes = {name: value for name, value in changes.items() if value is not None}
        if last_owner := changes.pop("take_over_from", None):
            pin = await take_over(run, str(last_owner), me, hub, chain)
            said.append(f"Took over {run.repo}, with {pin.count} amendment(s).")
        if "withdraw" in changes:
            number = int(str(changes.pop("withdraw")))
            gone = await withdraw(run, number, owner.hotkey, hub, chain)
            said += [f"Withdrew, from round {number}: {each.describe()}" for each in gone]
        if "data" in changes:
            await read_amendments(run, me, hub, chain)  # only the owner should wait for an upload
            with tempfile.TemporaryDirectory(dir=home.root) as scratch:
                folder = Path(str(changes["data"])).expanduser().absolute()
                changes["data"] = await upload_new_data(run, folder, hub, Path(scratch))
        if changes:
            said.append(await _amend(run, changes, from_round, owner.hotkey, hub, chain))
    return "\n".join(said)


async def _amend(
    run: Run, changes: dict[str, Any], from_round: int | None, owner: Hotkey, hub: Hub, chain: Chain
) -> str:
    await read_amendments(run, owner.ss58_address, hub, chain)
    now = await current_round(run, chain)
    earliest = earliest_round(now, with_data="data" in changes)
    number, notes = from_round or earliest, []
    if "extend" in changes:
        if run.budget is None:
            raise OperatorError("this run has no last round to move; --rounds N gives it one")
        changes["rounds"] = run.budget + changes.pop("extend")
    if "schedule" in changes:
        edited = changes.pop("schedule")
        from_file, untaken = changes_from(run, edited)
        if edited.data.path and "data" not in changes:
            notes.append("The file's data is not read; only --data changes that.")
        if untaken:
            notes.append(f"NOT changed, though the file differs from the run: {', '.join(untaken)}")
        changes = from_file | changes
    elif "rounds" in changes:
        changes["schedule"] = stretched_schedule(run, number, changes["rounds"])
    if "rollback" in changes:
        changes["rollback"] = await rollback_to(run, changes["rollback"], hub)
    try:
        amendment = Amendment.model_validate({"from_round": number, **changes})
    except ValidationError as error:
        raise OperatorError(f"{first_problem(error)}; correct that option") from None
    lines = describe_changes(run, amendment)
    await amend(run, amendment, owner, hub, chain, now)
    lines += describe_effects(run, amendment)
    return "\n  ".join([f"Amended {run.repo} from round {amendment.from_round}:", *lines, *notes])
