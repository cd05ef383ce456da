"""Changing a run from a future round."""

import asyncio

from node.owner.launching.launch import revise
from node.owner.launching.limits import check_limits
from protocol.base.errors import OperatorError, UnavailableError
from protocol.base.interfaces import Chain, Hotkey, Hub
from protocol.commitments import Pin
from protocol.messages import Amendment, Amendments, sign
from protocol.run import Run
from protocol.state.archive import Archive, amendments_path

FINALITY_BLOCKS = 50
NOTICE_ROUNDS = 2
"""So that the owner's commitment is finalized, and read, before the round that it changes."""


async def earliest_round(run: Run, chain: Chain) -> int:
    return run.round_at(await chain.finalized_block()) + NOTICE_ROUNDS


async def _read_pin(run: Run, chain: Chain) -> Pin | None:
    written = (await chain.commitments(await chain.finalized_block(), [run.owner])).get(run.owner)
    return Pin.parse(written.data, run.id) if written else None


async def read_amendments(run: Run, hub: Hub, chain: Chain) -> None:
    pin = await _read_pin(run, chain)
    if pin and pin.count:
        run.amendments = await Archive(run, hub).amendments(pin)


async def amend(run: Run, amendment: Amendment, owner: Hotkey, hub: Hub, chain: Chain) -> None:
    """The Hub gets the signed list first, and the chain's commitment then puts it in force."""
    if owner.ss58_address != run.owner:
        raise OperatorError(f"only the run's owner, {run.owner}, can amend it; use that hotkey")
    await read_amendments(run, hub, chain)
    earliest = max([await earliest_round(run, chain), *(a.from_round for a in run.amendments)])
    if amendment.from_round < earliest:
        raise OperatorError(f"that leaves peers no time to read it; amend from round {earliest} on")
    if amendment.rounds is not None and amendment.rounds < amendment.from_round - 1:
        raise OperatorError(
            f"the run can end with round {amendment.from_round - 1} at the earliest"
        )
    if run.is_over(amendment.from_round - 1) and (amendment.rounds or amendment.coordinators):
        raise OperatorError(
            "the run will have ended by then; launch another, and name it successor"
        )
    if amendment.coordinators:
        revised = revise(run.spec, coordinators=list(amendment.coordinators))
        check_limits(revised, await chain.rules())
    entries = (*run.amendments, amendment)
    signed = sign(Amendments(run=run.id, hotkey=run.owner, entries=entries), owner)
    digest = signed.ref.digest
    await hub.commit(run.repo, {amendments_path(digest): signed.blob}, "Amend the run")
    pin = Pin(repo=run.repo, count=len(entries), from_round=amendment.from_round, digest=digest)
    await chain.commit(pin.encode(run.id))
    # Until it is finalized, another amendment would build on the old list and erase this one.
    pause = (await chain.rules()).block_seconds
    for _ in range(FINALITY_BLOCKS):
        if await _read_pin(run, chain) == pin:
            run.amendments = entries
            return
        await asyncio.sleep(pause)
    raise UnavailableError("the amendment was sent, but the chain has not finalized it")
