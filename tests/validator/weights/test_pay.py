import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.messages import Status
from tests.validator import records
from tests.validator.records import (
    SPEC,
    absent,
    audit,
    key,
    merged,
    neurons,
    rejected,
    spec_with,
    verdict,
)
from validator.history import History
from validator.weights import shares

THREE = [merged(0), merged(1), merged(2)]


def played(verdicts, audits=None, **options):
    """Unless told otherwise, everybody who was merged passes a replay."""
    passes = [audit(each.uid) for each in verdicts if each.merged]
    return records.played(verdicts, passes if audits is None else audits, **options)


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


def test_a_newcomer_has_no_weight_until_it_passes_and_then_has_lost_nothing():
    waiting = played(THREE, [audit(1)], rounds=3)
    assert ratio(waiting) == 0
    account = played(THREE, [audit(0, stands_in=3)], start=waiting).miners[key(0)]
    assert (account.unvested, account.vested, account.waiting) == (4000, 0, {})


def test_a_good_record_does_not_cover_one_enormous_claim():
    boast = played([merged(0, 2**52), *THREE[1:]], [], start=played(THREE, rounds=20))
    assert ratio(boast) < 1
    assert ratio(played(THREE, start=boast, rounds=3)) < 1, "nor do later replays of usual claims"


def test_a_pass_frees_only_what_could_have_been_drawn():
    assert ratio(played([merged(0, 10**6), merged(1)], [audit(0, covers=0.001), audit(1)])) == 1


def test_a_pass_frees_no_more_than_the_lapsed_replays_that_it_stands_in_for():
    waiting = played(THREE, [audit(1)], rounds=9)
    account = played(THREE, [audit(0, stands_in=2)], start=waiting).miners[key(0)]
    assert (account.unvested, sum(account.waiting.values())) == (3000, 7000)


def test_after_a_lapse_nothing_vests_until_a_pass_and_nothing_is_lost():
    lapse = audit(0, lapsed=True, score=None)
    assert ratio(played(THREE, [lapse, audit(1)])) == 0
    lapsed = played(THREE, [lapse], start=played(THREE, rounds=20))
    held = played(THREE, [], start=lapsed, rounds=3)
    assert ratio(held) == 0 and held.miners[key(0)].vested == lapsed.miners[key(0)].vested
    freed = played(THREE, [audit(0, stands_in=3)], start=held).miners[key(0)]
    assert freed.vesting + freed.vested == pytest.approx(25_000)


def test_a_miner_that_leaves_after_a_lapse_does_not_wait_for_ever():
    lapsed = played(THREE, [audit(0, lapsed=True, score=None)], start=played(THREE, rounds=20))
    assert ratio(played([absent(0), *THREE[1:]], start=lapsed, rounds=12)) > 0


def test_work_that_was_hard_to_repeat_costs_that_share_of_the_stake_and_does_not_bar():
    history = played(THREE, [audit(0, credit=0.25)], start=played(THREE, rounds=20))
    assert ratio(history) == pytest.approx(0.25) and not history.is_barred(THREE[0])


def test_what_was_traced_is_paid_and_not_what_was_claimed():
    assert ratio(played([merged(0, 9000, earned=500), merged(1)])) == 0.5


def test_a_reducer_earns_a_little_more_unless_it_does_not_serve():
    assert ratio(played([merged(0, reduced=True), merged(1)])) == pytest.approx(1.05)
    assert ratio(played([merged(0, status=Status.FAIL), merged(1)])) == pytest.approx(0.5)


def test_an_outage_costs_that_round_alone():
    history = played([absent(0), *THREE[1:]], start=played(THREE, rounds=30))
    assert 0.85 < ratio(history) < ratio(played(THREE, rounds=8, start=history)) < 1


def test_rounds_without_a_seal_cost_nothing():
    before, last = played(THREE, rounds=10), [absent(0), *THREE[1:]]
    assert ratio(before.after(SPEC, 500, last)) == ratio(before.after(SPEC, 11, last))


def test_a_failed_replay_forfeits_all_that_has_not_vested_and_bars():
    history = played(THREE, [audit(0, passed=False)], start=played(THREE, rounds=10))
    assert ratio(history) == 0 and history.miners[key(0)].vested > 0
    assert ratio(barred := played(THREE, start=history, rounds=11)) == 0
    assert barred.is_barred(THREE[0])
    assert ratio(played(THREE, start=barred, rounds=2)) > 0


def test_untraced_work_bars_but_forfeits_nothing():
    history = played(THREE, [audit(0, passed=False, score=None)], start=played(THREE, rounds=10))
    assert ratio(history) == 1 and history.is_barred(THREE[0])


def test_an_account_follows_a_hotkey_swap():
    swapped = [merged(0, hotkey=key(9)), *THREE[1:]]
    history = played(swapped, [], start=played(THREE))
    assert key(0) not in history.miners
    assert history.miners[key(9)].unvested == history.miners[key(1)].unvested


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 2**53), st.booleans()), max_size=4),
        max_size=6,
    )
)
def test_shares_are_positive_and_sum_to_one(rounds):
    history = History()
    for rows in rounds:
        verdicts = [
            merged(uid, row[0]) if row[0] else rejected(uid) for uid, row in enumerate(rows)
        ]
        audits = [audit(uid, passed=row[1]) for uid, row in enumerate(rows)]
        history = played(verdicts, audits, start=history)
    weights = shares(SPEC, history, neurons(4))
    assert all(weight >= 0 for weight in weights.values())
    assert sum(weights.values()) == pytest.approx(1 if weights else 0)


def test_a_run_without_audits_pays_every_claim_at_once():
    spec = spec_with(incentives={"audits": 0})
    history = played([merged(0, 10_000), *THREE[1:]], [], spec=spec)
    assert shares(spec, history, neurons(3))[0] == pytest.approx(10 / 12)
