"""The run that goes on from an old one: a new spec that names it, and a first seal at its head.

The chain, the repo, the start block and the length of a round stay, and so do the rounds' numbers.
"""

from collections.abc import Sequence

from protocol.base.interfaces import Hotkey
from protocol.base.signing import digest_of
from protocol.messages import Seal, sign
from protocol.run import Run
from protocol.upgrade.run import OldRun


def rounds_spent(old: OldRun, head: int, now: int, *, has_ended: bool) -> int:
    """How many rounds of its budget and schedule the old run has used.

    Old runs counted every round number, sealed or not. Rounds that passed after the head are not
    counted here, unless the run has ended. Rounds before a rollback or an extension takes effect
    are counted, because that amendment already added rounds for them.
    """
    spent, end = head, old.spec.rounds
    for entry in old.amendments:
        reopens = (
            entry.rounds is not None
            and end is not None
            and end < min(entry.from_round - 1, now + 1)
        )
        if entry.rollback or reopens:
            spent = max(spent, entry.from_round - 1)
        end = end if entry.rounds is None else entry.rounds
    return max(spent, end or 0) if has_ended else spent


def sign_first_seal(
    text: bytes, head: Seal, pieces: Sequence[str], spent: int, owner: Hotkey
) -> Run:
    seal = Seal(
        run=digest_of(text),
        hotkey=owner.ss58_address,
        round=head.round,
        turn=spent,
        block=head.block,
        previous=None,
        pieces=tuple(pieces),
        table=head.table,
        last_table=head.table,  # no miner has begun by an earlier one
    )
    return Run(text, sign(seal, owner).blob)
