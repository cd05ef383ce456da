import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.messages import Status
from tests.validator.records import (
    absent,
    audit,
    key,
    merged,
    neurons,
    played,
    rejected,
    spec_with,
    verdict,
)
from validator.history import History
from validator.weights import shares

SPEC = spec_with()
THREE = [merged(0), merged(1), merged(2)]


def ratio(history, uid=0):
    """To miner 1, which is honest and usual."""
    weights = shares(SPEC, history, neurons(16))
    return weights.get(uid, 0) / weights[1]


def test_only_merged_work_earns_and_from_the_first_round():
    history = played([merged(0), verdict(1), rejected(2), absent(3)])
    assert shares(SPEC, history, neurons(4)) == {0: 1.0}


def test_nobody_earned_anything():
    assert shares(SPEC, History(), neurons(3)) == {}


def test_a_new_owner_of_the_uid_is_not_paid_for_the_old_one():
    assert shares(SPEC, played(THREE), neurons(3, registered_at=7)) == {}


@pytest.mark.parametrize(
    ("burn", "owner", "verdicts", "expected"),
    [
        (0.25, 2, THREE[:2], {0: 0.375, 1: 0.375, 2: 0.25}),
        (0.25, 1, THREE[:2], {0: 0.375, 1: 0.625}),
        (0.25, 9, THREE[:2], {0: 0.5, 1: 0.5}),
        (0.25, 2, [], {2: 1.0}),
        (1.0, 2, THREE[:2], {2: 1.0}),
    ],
    ids=["a share", "the owner mines", "the owner has no UID", "nobody earned", "all"],
)
def test_burning(burn, owner, verdicts, expected):
    spec = spec_with(owner=key(owner), incentives={"burn": burn})
    assert shares(spec, played(verdicts), neurons(3)) == pytest.approx(expected)


def test_twice_the_work_earns_twice_as_much():
    assert ratio(played([merged(0, 2000), *THREE[1:]])) == pytest.approx(2)


def test_splitting_a_gpu_earns_no_more():
    others = [merged(uid) for uid in (1, 2, 3, 4, 5)]
    split = played([*others, *(merged(uid, 250) for uid in (6, 7, 8, 9))])
    whole = played([*others, merged(0)])
    assert sum(ratio(split, uid) for uid in (6, 7, 8, 9)) == pytest.approx(ratio(whole))


def test_a_large_claim_is_paid_only_once_audits_prove_it():
    roster = [merged(0, 8000), *THREE[1:]]
    assert ratio(played(roster)) < 0.2
    assert ratio(played(roster, [audit(0, 0.4, 0.3)], rounds=8)) == pytest.approx(8)


def test_a_good_record_does_not_cover_one_enormous_claim():
    history = played(THREE, [audit(0)], rounds=20)
    assert ratio(played([merged(0, 2**52), *THREE[1:]], start=history)) < 1


@pytest.mark.parametrize("trained", [0.1, 0.25, 0.5, 0.75])
def test_overclaiming_loses_even_when_every_audit_passes(trained):
    history = played(THREE, [audit(0, fit=0.7 * trained**0.5)], rounds=10)
    assert 0 < ratio(history) < trained


@pytest.mark.parametrize("expected", [0.001, 0.02, 0.05])
def test_bad_luck_in_an_audit_that_could_show_little_costs_next_to_nothing(expected):
    assert ratio(played(THREE, [audit(0, -0.2, expected, error=0.1)])) > 0.98


def test_a_reducer_earns_a_little_more_unless_it_does_not_serve():
    assert ratio(played([merged(0, reduced=True), merged(1)])) == pytest.approx(1.05)
    assert ratio(played([merged(0, status=Status.FAIL), merged(1)])) == pytest.approx(0.5)


def test_an_outage_costs_that_round_alone():
    history = played([absent(0), *THREE[1:]], start=played(THREE, rounds=30))
    assert 0.85 < ratio(history) < ratio(played(THREE, rounds=8, start=history)) < 1


def test_an_hours_outage_costs_the_same_in_short_rounds_as_in_long_ones():
    def after_outage(blocks):
        spec = spec_with(version=2).model_copy(update={"blocks_per_round": blocks})
        history = played(THREE, rounds=3200 // blocks, start=History().for_run(spec))
        return ratio(played([absent(0), *THREE[1:]], rounds=300 // blocks, start=history))

    assert after_outage(25) == pytest.approx(after_outage(100), abs=0.02)


def test_rounds_without_a_seal_cost_nothing():
    before, last = played(THREE, rounds=10), [absent(0), *THREE[1:]]
    assert ratio(before.after(500, last, [])) == ratio(before.after(11, last, []))


def test_a_failed_audit_forfeits_what_was_earned_before():
    assert ratio(played(THREE, [audit(0, passed=False)], start=played(THREE, rounds=10))) == 0


def test_alternating_with_rejected_rounds_earns_less_than_staying_away():
    def alternating(off):
        history = History()
        for _ in range(10):
            history = played(THREE, start=played([off, *THREE[1:]], start=history))
        return ratio(history)

    assert alternating(rejected(0)) < 0.5 * alternating(absent(0))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(
        st.lists(
            st.tuples(st.integers(0, 2**53), st.floats(-1, 1), st.floats(0, 1), st.booleans()),
            max_size=4,
        ),
        max_size=6,
    )
)
def test_shares_are_positive_and_sum_to_one(rounds):
    history = History()
    for rows in rounds:
        verdicts = [
            merged(uid, row[0]) if row[0] else rejected(uid) for uid, row in enumerate(rows)
        ]
        audits = [audit(uid, row[1], row[2], passed=row[3]) for uid, row in enumerate(rows)]
        history = played(verdicts, audits, start=history)
    weights = shares(SPEC, history, neurons(4))
    assert all(weight >= 0 for weight in weights.values())
    assert sum(weights.values()) == pytest.approx(1 if weights else 0)


@pytest.mark.parametrize(("version", "audits", "lead"), [(2, 0, 10), (2, 8, 0.08), (1, 0, 0.08)])
def test_a_run_without_audits_counts_a_fast_members_tokens_in_full(version, audits, lead):
    spec = spec_with(version=version, incentives={"audits": audits})
    weights = shares(spec, played([merged(0, 10_000), *THREE[1:]], rounds=3), neurons(3))
    assert weights[0] / weights[1] == pytest.approx(lead)
