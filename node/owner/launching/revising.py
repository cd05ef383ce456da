"""What the list of amendments becomes when the owner adds one or withdraws one. All is pure.

The list stays in the order of its rounds, whatever the order in which the owner spoke. Every change
makes it one entry longer, because a peer that cannot read the new list tells from its length that
it has missed only one change. `now` is the last round whose boundary has passed.
"""

import copy
from dataclasses import replace

from protocol.base.errors import OperatorError
from protocol.messages import Amendment, Seal
from protocol.messages.amendments import MAX_AMENDMENTS
from protocol.run import Run
from protocol.training.config import RateSchedule

NOTICE_ROUNDS = 2
"""So that the owner's commitment is finalized, and read, before the round that it changes."""
WHOLE_RUN = ("rounds", "rollback", "successor")
"""A run has one of each, which is the last in the list."""


def earliest_round(now: int, *, with_data: bool = False) -> int:
    """A round's pages are drawn in the round before it, so new data needs one round more."""
    return now + NOTICE_ROUNDS + with_data


def add(run: Run, amendment: Amendment, now: int) -> Run:
    """The run with that amendment. It overrules what later ones say of `WHOLE_RUN`."""
    number = amendment.from_round
    if number < (earliest := earliest_round(now, with_data=amendment.data is not None)):
        raise OperatorError(f"that leaves peers no time to read it; amend from round {earliest} on")
    overruled = dict.fromkeys(amendment.changes.keys() & WHOLE_RUN)
    before = [each for each in run.amendments if each.from_round <= number]
    after = [each.model_copy(update=overruled) for each in run.amendments[len(before) :]]
    return _with(run, [*before, amendment, *after])


def sealed_before(run: Run, number: int) -> int:
    """How many rounds will have been sealed before that one, if no more are skipped."""
    last = run.last_round
    return run.turn_of(number) - 1 if last is None or number <= last else last - run.skipped


def check_takes_effect(run: Run, amendment: Amendment, target: Seal | None = None) -> None:
    """`target` is the seal that it rolls back to."""
    number, keys = amendment.from_round, amendment.changes.keys()
    done = target.turn if target else sealed_before(run, number)
    rounds = run.budget if amendment.rounds is None else amendment.rounds
    if run.has_ended and keys - {"successor"}:
        if run.successor:
            raise OperatorError(
                f"the run has ended, and its nodes have gone to {run.successor}; amend that run"
            )
        if (rounds or 0) <= (run.budget or 0):
            raise OperatorError(
                f"the run has ended with round {run.last_round}; add --extend N to train N more "
                "rounds, or take an earlier checkpoint with `node download --revision`"
            )
    if amendment.rounds is not None and amendment.rounds < done:
        raise OperatorError(
            f"the run may have sealed {done} rounds before its peers have read that; give --rounds "
            f"{done} or more"
        )
    # A run that seals nothing does not end, and this amendment may be its cure.
    is_too_late = rounds is not None and rounds <= done and not run.is_stalled
    if is_too_late and (idle := keys - set(WHOLE_RUN)):
        raise OperatorError(
            f"the run ends with round {run.last_round if rounds == run.budget else number - 1}, so "
            f"{min(idle)} from round {number} would never hold; leave that out, name an earlier "
            "round, or add --extend N"
        )


def withdraw(run: Run, number: int, now: int) -> Run:
    """The run without the amendments from that round, in whose place stand empty ones."""
    if not (doomed := beginning_in(run, number)):
        coming = {e.from_round for e in run.amendments if e.changes and e.from_round > now}
        rounds = ", ".join(map(str, sorted(coming)))
        raise OperatorError(
            f"no amendment begins in round {number}; "
            + (f"name the round of one that is to come: {rounds}" if coming else "none is to come")
        )
    if any(each.rollback for each in doomed):
        raise OperatorError(
            "a rollback holds at once, and peers have dropped the void rounds; to go on sooner, "
            "roll back to the same round again"
        )
    if number < earliest_round(now, with_data=any(each.data for each in doomed)):
        raise OperatorError(
            f"peers may be acting on the amendment from round {number} already; amend the run "
            "again, with the old values"
        )
    empty = Amendment(from_round=number)
    entries = [empty if each in doomed else each for each in run.amendments]
    revised = _with(run, sorted([*entries, empty], key=lambda each: each.from_round))
    if revised.budget != run.budget and revised.is_over(earliest_round(now) - 1):
        raise OperatorError(
            "without that amendment the run would have ended by now; end it with --rounds"
        )
    return revised


def beginning_in(run: Run, number: int) -> list[Amendment]:
    return [each for each in run.amendments if each.from_round == number and each.changes]


def stretched_schedule(run: Run, number: int, rounds: int) -> RateSchedule | None:
    """For a run that, from round `number`, has a budget of `rounds`: the schedule whose decay ends
    with the new budget, if it ended with the old one. Else the added rounds would train at the
    decay's floor, which is often nothing."""
    schedule, last = run.spec_for(number).schedule, run.budget
    if schedule.decay == "constant" or last is None or rounds <= last:
        return None
    start = schedule.warmup_rounds + schedule.hold_rounds
    end = start + schedule.decay_rounds
    more = rounds + (end > last) - end
    if more <= 0 or (end < last and schedule.final_share > 0):
        return None
    held = more if schedule.hold_rounds and sealed_before(run, number) <= start else 0
    hold, decay = schedule.hold_rounds + held, schedule.decay_rounds + more - held
    try:
        return replace(schedule, hold_rounds=hold, decay_rounds=decay)
    except ValueError as error:
        raise OperatorError(f"no schedule is that long ({error}); add fewer rounds") from None


def _with(run: Run, entries: list[Amendment]) -> Run:
    if len(entries) > MAX_AMENDMENTS:
        raise OperatorError(
            f"a run takes {MAX_AMENDMENTS} amendments and withdrawals; launch another, with "
            "`start_from` set to its checkpoint"
        )
    revised = copy.copy(run)
    revised.amendments = tuple(entries)
    return revised
