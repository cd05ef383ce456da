"""Changing a run from a future round, rolling it back, and taking it over."""

import asyncio
import math
from collections.abc import Iterable
from contextlib import suppress

from node.owner.launching.launch import revise
from node.owner.launching.limits import check_limits, check_seats
from protocol.base.errors import NotFoundError, OperatorError, UnavailableError
from protocol.base.interfaces import Chain, Hotkey, Hub
from protocol.commitments import Pin
from protocol.messages import Amendment, Amendments, Anchor, anchor_of, open_signed, sign
from protocol.run import Run
from protocol.state.archive import LAST_AMENDMENTS, Archive, amendments_path
from protocol.state.frozen_base import model_config
from protocol.training.model.causal_lm import shapes

FINALITY_BLOCKS = 50
NOTICE_ROUNDS = 2
"""So that the owner's commitment is finalized, and read, before the round that it changes."""
_LATER_KEYS = {"learning_rate", "seats", "data"}


async def earliest_round(run: Run, chain: Chain, *, with_data: bool = False) -> int:
    """A round's pages are drawn in the round before it, so new data needs one round more."""
    notice = run.round_at(await chain.finalized_block()) + NOTICE_ROUNDS + with_data
    return max([notice, *(each.from_round for each in run.amendments)])


async def _read_pin(run: Run, chain: Chain, hotkey: str) -> Pin | None:
    written = (await chain.commitments(await chain.finalized_block(), [hotkey])).get(hotkey)
    return Pin.parse(written.data, run.id) if written else None


async def read_amendments(run: Run, owner: str, hub: Hub, chain: Chain) -> None:
    """As the subnet's owner, about to add one."""
    await _check_owns_subnet(run, owner, chain)
    pin = await _read_pin(run, chain, owner)
    if pin is None and owner != run.owner:
        raise OperatorError(
            f"{run.repo} was launched by {run.owner}; first take it over, with "
            "`node amend --take-over-from` and the last owner's hotkey"
        )
    pin = pin or await _pin_from_hub(run, owner, hub)  # our commitment may name a later run
    if pin.count:
        run.amendments = await Archive(run, hub).amendments(pin)


async def take_over(run: Run, last_owner: str, owner: str, hub: Hub, chain: Chain) -> Pin:
    """Name the run and its amendments in our own commitment. That needs no access to its repo."""
    await _check_owns_subnet(run, owner, chain)
    pins = [await _read_pin(run, chain, each) for each in (owner, last_owner)]
    pins[1] = pins[1] or await _pin_from_hub(run, last_owner, hub)
    pin = max(filter(None, pins), key=lambda each: each.count)
    await _commit(run, pin, owner, chain)
    return pin


async def rollback_to(run: Run, number: int, hub: Hub) -> Anchor:
    """That round's seal, if peers can still get its weights."""
    if run.spec.version == 1:
        raise OperatorError(
            "a version 1 run cannot be rolled back; launch another with `start_from` set to that "
            "round's checkpoint, and name it as --successor"
        )
    if run.is_void(number):
        raise OperatorError(f"round {number} has been rolled back already; choose another")
    archive = Archive(run, hub)
    with suppress(NotFoundError):
        commit = await archive.tagged(number)
        if (await archive.index(commit)).checkpoint == number:
            return anchor_of(await archive.seal(commit, number))
    newest = (await archive.index(await archive.latest())).checkpoint
    raise OperatorError(
        f"the Hub has no checkpoint of round {number}; choose a round N that has the tag "
        f"{run.spec.name}.N.0 and was a checkpoint, as round {newest} was"
    )


def check_version(run: Run, keys: Iterable[str]) -> None:
    if run.spec.version == 1 and (later := _LATER_KEYS.intersection(keys)):
        raise OperatorError(
            f"a version 1 run's {min(later)} cannot be amended; launch another run, and name it "
            "as --successor"
        )


async def amend(run: Run, amendment: Amendment, owner: Hotkey, hub: Hub, chain: Chain) -> None:
    """The Hub gets the signed list first, and the chain's commitment then puts it in force."""
    await read_amendments(run, owner.ss58_address, hub, chain)
    earliest = await earliest_round(run, chain, with_data=amendment.data is not None)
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
    check_version(run, amendment.changes)
    if amendment.coordinators or amendment.seats:
        spec = run.spec_for(amendment.from_round)
        coordinators = list(amendment.coordinators or spec.coordinators)
        roster = spec.roster.model_dump() | {"seats": amendment.seats or spec.roster.seats}
        check_limits(revise(spec, coordinators=coordinators, roster=roster), await chain.rules())
    if amendment.seats:
        parameters = sum(map(math.prod, shapes(model_config(run.spec)).values()))
        check_seats(run.spec, parameters, amendment.seats, (await chain.rules()).block_seconds)
    entries = (*run.amendments, amendment)
    signed = sign(Amendments(run=run.id, hotkey=owner.ss58_address, entries=entries), owner)
    digest = signed.ref.digest
    await hub.commit(run.repo, {amendments_path(digest): signed.blob}, "Amend the run")
    pin = Pin(repo=run.repo, count=len(entries), from_round=amendment.from_round, digest=digest)
    await _commit(run, pin, owner.ss58_address, chain)
    run.amendments = entries
    await hub.commit(run.repo, {LAST_AMENDMENTS: signed.blob}, "Note the amendments in force")


async def _check_owns_subnet(run: Run, hotkey: str, chain: Chain) -> None:
    if hotkey != (owner := (await chain.rules()).owner):
        raise OperatorError(f"only the run's owner, {owner}, can amend it; use that hotkey")


async def _pin_from_hub(run: Run, last_owner: str, hub: Hub) -> Pin:
    archive = Archive(run, hub)
    try:
        blob = await archive.read(await archive.latest(), LAST_AMENDMENTS, Amendments.LIMIT)
    except NotFoundError:
        return Pin(repo=run.repo)
    signed = open_signed(Amendments, blob, run.id)
    if (signer := signed.message.hotkey) not in (last_owner, run.owner):
        raise OperatorError(
            f"the run's amendments are signed by {signer}; if that hotkey owned the subnet, name "
            "it with --take-over-from"
        )
    entries, digest = signed.message.entries, signed.ref.digest
    return Pin(repo=run.repo, count=len(entries), from_round=entries[-1].from_round, digest=digest)


async def _commit(run: Run, pin: Pin, owner: str, chain: Chain) -> None:
    await chain.commit(pin.encode(run.id))
    # Until it is finalized, another amendment would build on the old list and erase this one.
    pause = (await chain.rules()).block_seconds
    for _ in range(FINALITY_BLOCKS):
        if await _read_pin(run, chain, owner) == pin:
            return
        await asyncio.sleep(pause)
    raise UnavailableError("the amendment was sent, but the chain has not finalized it")
