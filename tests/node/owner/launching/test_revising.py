"""The list of amendments, as the owner adds to it and withdraws from it."""

import pytest

from node.owner.launching import revising
from node.owner.launching.edits import describe_effects
from protocol.base.errors import OperatorError
from protocol.messages import Amendment, Amendments, Anchor
from protocol.messages.amendments import NewData
from tests.protocol.runs import address, run_of

TARGET = Anchor(round=2, digest="1" * 64)


def run_at(now, skipped=0, **spec):
    """Its last rounds were the skipped ones."""
    run = run_of(**spec)
    turn = min(now - skipped, run.budget or now)
    run.note_head(run.genesis.message.model_copy(update={"round": turn, "turn": turn}), now)
    return run


def amended(*amendments, now=0, skipped=0, **spec):
    run = run_at(now, skipped, **spec)
    for changes in amendments:
        revising.check_takes_effect(run, amendment := Amendment(**changes))
        run = revising.add(run, amendment, now)
        Amendments(run=run.id, hotkey=run.owner, entries=run.amendments)  # as peers will read it
    return run


def test_an_amendment_for_a_far_round_blocks_no_earlier_one_and_is_named():
    run = amended(
        {"from_round": 900, "learning_rate": 0.5}, {"from_round": 5, "learning_rate": 0.1}
    )
    assert [run.peak_rate(number) for number in (4, 5, 899, 900)] == [0.012, 0.1, 0.1, 0.5]
    assert "--withdraw 900" in describe_effects(run, run.amendments[0])[0]


def test_the_owners_latest_word_on_the_end_and_on_a_rollback_holds():
    far = {"from_round": 900, "rounds": 2000, "rollback": TARGET, "successor": "a/far"}
    run = amended(far, {"from_round": 7, "rounds": 50, "rollback": TARGET, "successor": "a/near"})
    run.note_head(run.genesis.message.model_copy(update={"round": 2, "turn": 2}))
    assert [run.is_over(number) for number in (54, 55, 900)] == [False, True, True]
    assert [run.is_void(number) for number in (2, 6, 7)] == [False, True, False]
    assert run.successor == "a/near"


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.1},
        {"seats": 2},
        {"min_version": "9.0.0"},
        {"rollback": TARGET},
        {"rounds": 5},
    ],
    ids=min,
)
def test_a_run_that_has_ended_takes_only_more_rounds_or_a_successor(change):
    with pytest.raises(OperatorError, match="has ended with round 10; add --extend"):
        amended({"from_round": 12, **change}, now=10, rounds=10)
    assert amended({"from_round": 12, **change, "rounds": 20}, now=10, rounds=10).budget == 20
    assert amended({"from_round": 12, "successor": "a/b"}, now=10, rounds=10).successor


def test_a_run_whose_nodes_have_gone_on_is_not_extended():
    with pytest.raises(OperatorError, match="have gone to a/b"):
        both = {"from_round": 12, "successor": "a/b"}, {"from_round": 12, "rounds": 20}
        amended(*both, now=10, rounds=10)


def test_a_change_from_beyond_the_last_round_is_refused():
    with pytest.raises(OperatorError, match="ends with round 10, so seats from round 11 would"):
        amended({"from_round": 11, "seats": 2}, rounds=10)


def test_a_withdrawal_leaves_the_other_amendments_and_lengthens_the_list():
    run = amended({"from_round": 5, "seats": 2}, {"from_round": 9, "rounds": 20}, rounds=30)
    run = revising.withdraw(run, 9, now=7)
    assert (run.last_round, run.spec_for(9).roster.seats, len(run.amendments)) == (30, 2, 3)
    with pytest.raises(OperatorError, match=r"no amendment begins in round 9.*to come: 5"):
        revising.withdraw(run, 9, now=1)


@pytest.mark.parametrize(
    ("change", "now", "cause"),
    [
        ({"seats": 2}, 8, "may be acting on"),
        ({"data": NewData(repo="a/b", manifest="0" * 64, chunks="0" * 64)}, 7, "may be acting on"),
        ({"rollback": TARGET}, 3, "holds at once"),
        ({}, 6, "would have ended by now"),
    ],
)
def test_what_peers_have_acted_on_is_not_withdrawn(change, now, cause):
    run = amended({"from_round": 9, "rounds": 20, **change}, rounds=5)
    with pytest.raises(OperatorError, match=cause):
        revising.withdraw(run, 9, now)


def test_the_longest_list_is_refused_with_its_limit():
    run = run_of()
    run.amendments = [Amendment(from_round=5, seats=2)] * 256
    with pytest.raises(OperatorError, match="takes 256 amendments"):
        revising.add(run, Amendment(from_round=5, seats=3), 0)


@pytest.mark.parametrize(
    ("schedule", "number", "rounds", "shares"),
    [
        ({"decay_rounds": 10}, 5, 20, {10: 0.5, 20: 0}),
        ({"decay_rounds": 11}, 5, 19, {10: 0.5, 19: 0.05}),
        ({"hold_rounds": 8, "decay_rounds": 2}, 5, 20, {18: 1, 19: 0.5, 20: 0}),
        ({"decay_rounds": 10}, 101, 20, {10: 0.5, 15: 0.25, 20: 0}),
    ],
)
def test_a_decay_that_ended_with_the_budget_ends_with_the_new_one(schedule, number, rounds, shares):
    run = run_of(rounds=10, schedule={"decay": "linear", "final_share": 0} | schedule)
    longer = revising.stretched_schedule(run, number, rounds)
    assert {each: longer.share(each) for each in shares} == pytest.approx(shares)


@pytest.mark.parametrize(("decay_rounds", "rounds"), [(4, 20), (10, 8), (50, 20)])
def test_any_other_decay_stays(decay_rounds, rounds):
    run = run_of(rounds=10, schedule={"decay": "linear", "decay_rounds": decay_rounds})
    assert revising.stretched_schedule(run, 5, rounds) is None


def test_more_rounds_than_a_schedule_can_have_are_refused():
    run = run_of(rounds=3, schedule={"decay": "linear", "decay_rounds": 3})
    with pytest.raises(OperatorError, match="add fewer rounds"):
        revising.stretched_schedule(run, 2, 10**12)


def test_skipped_rounds_bring_the_end_no_nearer():
    stalled = {"now": 40, "skipped": 37, "rounds": 10}
    assert amended(**stalled).last_round == 47
    assert amended({"from_round": 42, "rounds": 4}, **stalled).last_round == 41
    with pytest.raises(OperatorError, match="give --rounds 4 or more"):
        amended({"from_round": 42, "rounds": 3}, **stalled)
    run = amended({"from_round": 42, "rounds": 20}, **stalled)
    assert revising.withdraw(run, 42, now=40).last_round == 47


def test_a_run_that_cannot_seal_its_last_round_takes_other_coordinators():
    cure = {"from_round": 42, "coordinators": (address("third"),)}
    assert amended(cure, now=40, skipped=31, rounds=10).round(42).slots[0].hotkey == address(
        "third"
    )


def test_a_hold_is_lengthened_by_the_rounds_sealed_and_not_those_gone_by():
    schedule = {"decay": "linear", "hold_rounds": 8, "decay_rounds": 2}
    longer = revising.stretched_schedule(run_at(40, 37, rounds=10, schedule=schedule), 42, 20)
    assert (longer.hold_rounds, longer.decay_rounds) == (18, 2)
