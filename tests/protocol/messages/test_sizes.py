"""What a round stores, with as many members as a run can have."""

import random

from protocol.base.schema import as_reason
from protocol.messages import (
    MAX_FREE,
    MAX_STRETCHES,
    MAX_UIDS,
    Hand,
    Rejection,
    Report,
    Seal,
    Status,
    Table,
    Verdict,
)
from protocol.spec import MAX_SEATS
from protocol.spec.hub_plan import round_bytes
from protocol.update.sizes import MAX_PIECES
from tests.protocol.runs import RUN_ID, address, member, seal_of, spec_of
from tests.protocol.test_dealing import Game

LONGEST = as_reason("x" * 999)
ENVELOPE = 200


def seal_with(rows, table, **more):
    ours = {"tokens": 2**53 - 1, "share": 1 / 3}
    one = member("a")
    roster = tuple(one.model_copy(update=ours | {"uid": u, "rows": r}) for u, r in rows.items())
    fields = {"roster": roster, "table": table, "last_table": table}
    return seal_of(["a"], **more).model_copy(update=fields | {"pieces": ("4" * 64,) * MAX_PIECES})


def report_with(uids, reason):
    verdict = Verdict(
        uid=uids,
        hotkey=address("a"),
        registered_at=10**7,
        status=Status.NON_PARTICIPATING,
        reason=reason,
        code="missed_coordinator",
        tokens=10**9,
    )
    shares = dict.fromkeys(range(uids), 1 / 3000)
    fields = {"round": 10**6, "seal": RUN_ID, "verdicts": (verdict,) * uids, "shares": shares}
    return Report.model_construct(run=RUN_ID, hotkey=address("a"), **fields)


def test_the_longest_seal_and_report_are_within_their_limits():
    stretch = (2**50, 2**50 + 1)
    rows = dict.fromkeys(range(MAX_SEATS), (stretch,) * MAX_STRETCHES)
    hands = tuple(Hand(uid=uid, rows=each) for uid, each in rows.items())
    table = Table(origin=2**50, uids=MAX_UIDS, free=(stretch,) * MAX_FREE, hands=hands)
    rejections = (Rejection(hotkey=address("b"), reason=LONGEST, code="malformed"),)
    seal = seal_with(rows, table, rejections=rejections * (MAX_UIDS - MAX_SEATS))
    assert len(seal.body()) + ENVELOPE <= Seal.LIMIT
    assert len(report_with(MAX_UIDS, LONGEST).body()) + ENVELOPE <= Report.LIMIT


def test_a_full_roster_reads_no_row_twice_and_takes_no_more_of_the_hub_than_is_planned():
    dice, game = random.Random(0), Game(10**9, uids=MAX_SEATS)
    for _ in range(2):
        game.play({uid: dice.randint(500, 2000) for uid in range(MAX_SEATS)})
    assert (game.repeats, game.drawn) == (0, 0)
    seal = seal_with(game.announced, game.head.table)
    report = report_with(MAX_SEATS, "its contributions were merged, and it served as a reducer")
    planned = round_bytes(spec_of(roster={"seats": MAX_SEATS}))
    assert planned / 2 < len(seal.body()) + len(report.body()) < planned
