"""Amending a run, withdrawing an amendment, rolling the run back, and taking it over."""

import asyncio
import math
from contextlib import suppress

from node.owner.launching import revising
from node.owner.launching.launch import revise
from node.owner.launching.limits import check_limits, check_seats
from protocol.base.errors import NotFoundError, OperatorError, UnavailableError
from protocol.base.interfaces import Chain, Hotkey, Hub, SubnetRules
from protocol.commitments import Pin, find_head
from protocol.messages import (
    Amendment,
    Amendments,
    Anchor,
    Seal,
    Signed,
    anchor_of,
    open_signed,
    sign,
)
from protocol.run import Run
from protocol.state.archive import (
    LAST_AMENDMENTS,
    NEXT_AMENDMENTS,
    ROLLBACK_TAG,
    Archive,
    amendments_path,
)
from protocol.state.frozen_base import model_config
from protocol.state.progress import note_progress
from protocol.training.model.causal_lm import shapes

FINALITY_BLOCKS = 50


async def current_round(run: Run, chain: Chain) -> int:
    return run.round_at(await chain.finalized_block())


async def _read_pin(run: Run, chain: Chain, hotkey: str) -> Pin | None:
    written = (await chain.commitments(await chain.finalized_block(), [hotkey])).get(hotkey)
    return Pin.parse(written.data, run.id) if written else None


async def read_amendments(run: Run, owner: str, hub: Hub, chain: Chain) -> None:
    """Loads the run's amendments and progress, for an owner who is about to add one."""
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
    block = await chain.finalized_block()
    head = find_head(run, await chain.commitments(block, run.all_coordinators))
    await note_progress(Archive(run, hub), head, block)


async def take_over(run: Run, last_owner: str, owner: str, hub: Hub, chain: Chain) -> Pin:
    """Name the run and its amendments in our own commitment. That needs no access to its repo."""
    await _check_owns_subnet(run, owner, chain)
    pins = [await _read_pin(run, chain, each) for each in (owner, last_owner)]
    pins[1] = pins[1] or await _pin_from_hub(run, last_owner, hub)
    pin = max(filter(None, pins), key=lambda each: each.count)
    await commit_pin(run, pin, owner, chain)
    return pin


async def rollback_to(run: Run, number: int, hub: Hub) -> Anchor:
    """That round's seal, if peers can still get its weights."""
    if number < (first := run.genesis.message.round):
        raise OperatorError(f"the run was upgraded at round {first}; choose that or a later one")
    if run.is_void(number):
        raise OperatorError(f"round {number} has been rolled back already; choose another")
    return anchor_of(await _seal_of_checkpoint(Archive(run, hub), number))


async def _seal_of_checkpoint(archive: Archive, number: int) -> Signed[Seal]:
    return await archive.seal(await _checkpoint_of(archive, number), number)


async def _checkpoint_of(archive: Archive, number: int) -> str:
    """The commit with that round's weights."""
    with suppress(NotFoundError):
        commit = await archive.tagged(number)
        if (await archive.index(commit)).checkpoint == number:
            return commit
    commit = await archive.latest()
    if (newest := (await archive.index(commit)).checkpoint) == number:
        return commit
    raise OperatorError(
        f"the run's repo has no checkpoint of round {number}; choose a round N that has the tag "
        f"{archive.run.spec.name}.N.0 and was a checkpoint, as round {newest} was"
    )


async def amend(
    run: Run, amendment: Amendment, owner: Hotkey, hub: Hub, chain: Chain, now: int | None = None
) -> None:
    """`now` is the current round, if the amendment's own was worked out from it."""
    await read_amendments(run, owner.ss58_address, hub, chain)
    now = await current_round(run, chain) if now is None else now
    revised = revising.add(run, amendment, now)
    back = amendment.rollback
    target = (await _seal_of_checkpoint(Archive(run, hub), back.round)).message if back else None
    revising.check_takes_effect(run, amendment, target)
    if amendment.coordinators or amendment.seats:
        _check_later_limits(revised, amendment.from_round, await chain.rules())
    if amendment.seats:
        parameters = sum(map(math.prod, shapes(model_config(run.spec)).values()))
        check_seats(run.spec, parameters, amendment.seats)
    await put_in_force(run, revised, amendment.from_round, owner, hub, chain)


async def withdraw(run: Run, number: int, owner: Hotkey, hub: Hub, chain: Chain) -> list[Amendment]:
    """Take back the amendments that begin in that round, and return them."""
    await read_amendments(run, owner.ss58_address, hub, chain)
    revised = revising.withdraw(run, number, await current_round(run, chain))
    withdrawn = revising.beginning_in(run, number)
    if any(each.coordinators or each.seats for each in withdrawn):
        _check_later_limits(revised, number, await chain.rules())
    await put_in_force(run, revised, number, owner, hub, chain)
    return withdrawn


async def put_in_force(
    run: Run, revised: Run, number: int, owner: Hotkey, hub: Hub, chain: Chain
) -> None:
    """`revised` differs from round `number` on. The Hub gets its signed list first, and the chain's
    commitment then puts it in force."""
    target, target_tag = None, f"{run.spec.name}.{revised.origin.round}.0"
    if any(each.rollback and each not in run.amendments for each in revised.amendments):
        # Before our own commit, on which a host may trim its oldest checkpoint.
        target = await _checkpoint_of(Archive(run, hub), revised.origin.round)
        await hub.tag(run.repo, target, ROLLBACK_TAG)
        await hub.tag(run.repo, target, target_tag)
    if revised.budget != run.budget:
        ends = (each for each in (run.last_round, revised.last_round) if each is not None)
        number = min(number, min(ends) + 1)
    entries = tuple(revised.amendments)
    signed = sign(Amendments(run=run.id, hotkey=owner.ss58_address, entries=entries), owner)
    digest = signed.ref.digest
    files = dict.fromkeys((amendments_path(digest), NEXT_AMENDMENTS), signed.blob)
    await hub.commit(run.repo, files, "Amend the run")
    pin = Pin(repo=run.repo, count=len(entries), from_round=number, digest=digest)
    await commit_pin(run, pin, owner.ss58_address, chain)
    run.amendments = entries
    await hub.commit(run.repo, {LAST_AMENDMENTS: signed.blob}, "Note the amendments in force")
    if target:
        await hub.tag(run.repo, target, target_tag)  # a prune that was under way may have taken it
        run.note_head((await Archive(run, hub).seal(target, run.origin.round)).message)


def _check_later_limits(run: Run, number: int, rules: SubnetRules) -> None:
    """Coordinators and seats must also fit what amendments for later rounds set."""
    for each in {entry.from_round for entry in run.amendments if entry.from_round >= number}:
        check_limits(revise(run.spec_for(each)), rules)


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
    return Pin(repo=run.repo, count=len(signed.message.entries), digest=signed.ref.digest)


async def commit_pin(run: Run, pin: Pin, owner: str, chain: Chain) -> None:
    await chain.commit(pin.encode(run.id))
    # Until it is finalized, another amendment would build on the old list and erase this one.
    pause = (await chain.rules()).block_seconds
    for _ in range(FINALITY_BLOCKS):
        if await _read_pin(run, chain, owner) == pin:
            return
        await asyncio.sleep(pause)
    raise UnavailableError("the amendment was sent, but the chain has not finalized it")
