from tests.validator.records import audit, key, merged, neurons, played, rejected, spec_with
from validator.history import History
from validator.seats import choose_seats

SPEC = spec_with(roster={"seats": 4, "newcomer_seats": 1})
VETERANS = played([merged(uid, 1000 + uid) for uid in range(5)], [audit(uid) for uid in range(5)])


def seated(count, history, entropy="a", spec=SPEC):
    hotkeys = choose_seats(spec, neurons(count), history, entropy)
    return [uid for uid in range(count) if key(uid) in hotkeys]


def test_everyone_is_seated_while_there_is_room():
    history = played([merged(0), rejected(1)], [audit(0, passed=False)])
    assert seated(4, history) == [0, 1, 2, 3]


def test_the_most_work_keeps_its_seats_and_every_newcomer_gets_a_turn():
    rosters = [seated(9, VETERANS, str(entropy)) for entropy in range(40)]
    assert {tuple(roster[:3]) for roster in rosters} == {(2, 3, 4)}
    assert {roster[3] for roster in rosters} == {5, 6, 7, 8}


def test_without_newcomers_their_seats_go_by_lot_to_the_rest():
    assert {seated(5, VETERANS, str(entropy))[0] for entropy in range(20)} == {0, 1}


def test_a_failed_audit_loses_the_seat():
    history = played([merged(uid) for uid in range(5)], [audit(4, passed=False)], start=VETERANS)
    assert seated(5, history) == [0, 1, 2, 3]


def test_an_unaudited_claim_displaces_nobody():
    history = played([merged(uid, 1000 + uid) for uid in range(5)], start=VETERANS)
    history = played(
        [merged(uid, 1000 + uid if uid < 5 else 10**9) for uid in range(8)], start=history
    )
    assert seated(8, history)[:3] == [2, 3, 4]


def test_an_unproven_boast_of_a_veteran_counts_no_more_than_its_stake():
    claims = [merged(uid, 10**9 if uid == 0 else 5000) for uid in range(5)]
    history = played(claims, [audit(uid) for uid in range(1, 5)], start=VETERANS)
    assert not all(0 in seated(5, history, str(entropy)) for entropy in range(20))


def test_newcomer_seats_never_take_over_a_small_roster():
    assert seated(12, VETERANS, spec=spec_with(roster={"seats": 4}))[:2] == [3, 4]


def test_the_order_of_candidates_does_not_matter():
    forward = choose_seats(SPEC, neurons(9), History(), "a")
    assert choose_seats(SPEC, neurons(9)[::-1], History(), "a") == forward[::-1]
