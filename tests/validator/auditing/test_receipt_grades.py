"""Receipts' scores, made up as honest miners and cheaters give them, through to the weights."""

import math
import random
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from protocol.messages import ClaimedRow
from tests.validator.records import key, merged, neurons, rejected, spec_with
from validator.auditing.receipt_grades import Grading
from validator.auditing.receipt_sample import SECOND_LOOK, Sample
from validator.auditing.receipt_scores import RowScore
from validator.history import History
from validator.history.standing import barred_for
from validator.weights import shares

SPEC = spec_with(version=2)
USUAL, GUESS = 1000, 0.04
ROWS = [ClaimedRow(block=1, page=page, row=0) for page in range(64)]


def sample(
    dice, level=0.8, worked=1.0, tokens=USUAL, length=64, read=4, learned=(1, 1), trace=None
):
    """It read so many quarters of a row, and took each half of the layers' weight gradients in such
    a share of its steps. An honest row is unsteady once in 300 times."""
    trace = level / 4 if trace is None else trace

    def figure(mean, error, is_true):
        return dice.gauss(mean, math.hypot(error, mean / 12)) if is_true else dice.gauss(0, error)

    def score(row):
        is_true, luck = dice.random() < worked * (1 - 1 / 300), dice.random()
        quarters = tuple(figure(level, 2 * GUESS, is_true and n < read) for n in range(4))
        traces = tuple(figure(trace, 0.035, is_true and luck < share) for share in learned)
        return RowScore(row, row.page, sum(quarters) / 4, quarters, length, 0, traces)

    return Sample(SPEC.incentives, [score(row) for row in ROWS], tokens, True)


def first_look(whole):
    return replace(whole, drawn=whole.drawn[: len(ROWS) // SECOND_LOOK], is_whole=False)


def grade_receipts(whole):
    """With a second look at those whom the first leaves in doubt."""
    seen = {key: first_look(each) for key, each in whole.items()}
    for _ in range(2):
        seen |= {key: whole[key] for key in Grading(seen).doubted()}
    return Grading(seen).checks()


def grades(*samples):
    return grade_receipts({key(uid): each for uid, each in enumerate(samples)})


def among_honest(dice, **how):
    return grades(sample(dice, **how), *(sample(dice) for _ in range(3)))[0]


def career(trained, claimed, seed, rounds=30):
    """UID 0's weights over a career, where an honest miner's are 1."""
    dice, history, own, honest = random.Random(seed), History(), 0, 0
    for round in range(1, rounds + 1):
        samples = {key(uid): sample(dice) for uid in (1, 2, 3)}
        verdicts = [rejected(0), *(merged(uid, USUAL) for uid in (1, 2, 3))]
        if not barred_for(history, history.miners.get(key(0))):
            samples[key(0)] = sample(dice, worked=trained / claimed, tokens=claimed)
            verdicts[0] = merged(0, claimed)
        history = history.after(round, verdicts, (), grade_receipts(samples))
        weights = shares(SPEC, history, neurons(4))
        own, honest = own + weights.get(0, 0), honest + max(weights[uid] for uid in (1, 2, 3))
    return own / honest


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    trained=st.sampled_from([100, 500, 1000, 2000]), power=st.floats(0, 6), seed=st.integers(0, 99)
)
@example(trained=1000, power=0, seed=0)
@example(trained=500, power=3.3, seed=0)
def test_at_no_factor_from_a_tenth_more_to_a_million_does_overclaiming_pay(trained, power, seed):
    assert career(trained, round(1.1 * trained * 10**power), seed) < trained / USUAL


def test_a_skimmer_is_caught_within_two_rounds_99_times_in_100():
    dice = random.Random(0)
    escapes = sum(
        all(among_honest(dice, worked=0.8, tokens=1250).outcome != "false" for _ in range(2))
        for _ in range(200)
    )
    assert escapes <= 2


@pytest.mark.parametrize("level", [0.1, 0.3, 0.4, 0.9])
def test_honest_miners_lose_under_a_thousandth_however_far_they_drift(level):
    dice = random.Random(1)
    checks = [each for _ in range(100) for each in grades(*(sample(dice, level) for _ in "abcd"))]
    assert sum(1 - each.paid for each in checks) < 0.001 * len(checks)
    assert not any(each.outcome == "false" for each in checks)


@pytest.mark.parametrize(
    "how",
    [
        {"worked": 0.5},
        {"worked": 0},
        {"read": 2},
        {"learned": (1, 0)},
        {"learned": (0.1, 0.1)},
        {"level": 0.95},
    ],
)
def test_half_of_the_miners_alike_do_not_move_anybodys_standard(how):
    dice = random.Random(2)
    honest, alike = [sample(dice, 0.5) for _ in range(8)], [sample(dice, **how) for _ in range(8)]
    together = grades(*honest, *alike)
    assert {(each.outcome, each.paid) for each in together[:8]} == {("proven", 1)}
    assert {each.outcome for each in together[8:]} == {"proven" if "level" in how else "false"}


def test_where_nobodys_receipts_hold_the_fault_may_be_ours_and_nobody_is_blamed():
    dice = random.Random(3)
    for how in ({"worked": 0}, {"worked": 0.6}, {"read": 2}, {"learned": (0, 0)}):
        checks = grades(*(sample(dice, **how) for _ in range(4)))
        assert {(each.outcome, each.paid) for each in checks} == {("unproven", 1)}


@pytest.mark.parametrize("worked", [0, 0.7])
def test_a_far_faster_miner_is_not_barred_by_what_slow_ones_show_nor_paid_for_it(worked):
    check = among_honest(random.Random(4), worked=worked, tokens=8 * USUAL)
    assert (check.outcome, check.paid) == ("unproven", 0)


def test_rows_of_a_few_tokens_are_too_unsteady_to_be_false():
    assert among_honest(random.Random(4), worked=0.7, length=8).paid == 1


@pytest.mark.parametrize(
    ("how", "fault"),
    [
        ({"read": 3, "level": 0.5}, "do not match in quarter 4"),
        ({"worked": 0.5, "level": 0.2}, "match far less than other miners'"),
        ({"learned": (1, 0)}, "weight gradients of the later layers"),
        ({"learned": (0.4, 0.4)}, "lack the weight gradients"),
        ({"level": 0.15, "learned": (1, 0)}, "weight gradients of the later layers"),
        ({"level": 0.125}, "match far less than other miners'"),
        ({"trace": 0.04}, "lack the weight gradients"),
    ],
)
def test_work_that_is_missing_in_one_aspect_is_named(how, fault):
    check = among_honest(random.Random(4), **how)
    assert (check.outcome, check.paid) == ("false", 0)
    assert fault in check.reason


@pytest.mark.parametrize("lead", [1, 2, 4, 16])
def test_a_faster_miners_fainter_receipts_cost_it_nothing(lead):
    dice = random.Random(lead)
    for _ in range(30):
        fast = sample(dice, 0.5 / lead**0.75, tokens=lead * USUAL)
        assert grades(fast, *(sample(dice, level) for level in (0.5, 0.5, 0.9)))[0].paid == 1


def test_a_check_that_could_show_nothing_is_no_proof():
    dice = random.Random(5)
    assert among_honest(dice).outcome == "proven"
    assert among_honest(dice, level=0.2).outcome == "unproven"
    assert grades(*(sample(dice, trace=0.01) for _ in range(4)))[0].outcome == "unproven"


def test_rows_that_were_never_read_are_false_and_named():
    check = among_honest(random.Random(6), read=0)
    assert (check.outcome, check.paid, check.false) == ("false", 0, 64)
    assert list(check.false_rows) == ROWS[:8]


@pytest.mark.parametrize("trace", [0.03, 0.045, 0.06])
def test_one_witness_that_was_lucky_in_its_few_rows_convicts_nobody(trace):
    dice = random.Random(7)
    for _ in range(100):
        assert {each.paid for each in grades(*(sample(dice, trace=trace) for _ in "ab"))} == {1}


@pytest.mark.parametrize(("false", "paid"), [(2, 1), (3, 2 / 3)])
def test_a_small_claim_is_forgiven_two_rows(false, paid):
    dice = random.Random(8)
    rows = [*sample(dice, worked=0).scores[:false], *sample(dice).scores[false:12]]
    small = Sample(SPEC.incentives, rows, USUAL // 4, is_whole=True)
    checks = Grading({key(0): small, key(1): sample(dice), key(2): sample(dice)}).checks()
    assert checks[0].paid == pytest.approx(paid)


def test_a_first_quarter_that_drift_has_worn_down_costs_nothing():
    dice = random.Random(9)
    fast = sample(dice, 0.25, tokens=2 * USUAL)
    worn = [e._replace(quarters=(e.quarters[0] - 0.17, *e.quarters[1:])) for e in fast.drawn]
    assert grades(replace(fast, drawn=worn), *(sample(dice, 0.5) for _ in range(4)))[0].paid == 1


def in_haste(dice, level=0.8, **how):
    """A validator that has time for no second look."""
    samples = [sample(dice, level, length=128, **each) for each in (how, {}, {}, {})]
    return Grading({key(uid): first_look(each) for uid, each in enumerate(samples)})


@pytest.mark.parametrize("worked", [0.8, 0.5, 0.1, 0])
def test_without_a_second_look_skipping_rows_does_not_pay_and_bars_nobody(worked):
    dice = random.Random(10)
    checks = [in_haste(dice, worked=worked).checks()[0] for _ in range(100)]
    assert fmean(each.paid for each in checks) < worked + 0.01
    assert not any(each.outcome == "false" for each in checks)
    assert all("no second look" in each.reason for each in checks if each.paid < 1)


@pytest.mark.parametrize("level", [0.1, 0.4, 0.9])
def test_without_a_second_look_honest_miners_lose_under_a_thousandth(level):
    dice = random.Random(11)
    paid = [each.paid for _ in range(100) for each in in_haste(dice, level).checks()]
    assert fmean(paid) > 0.999


def test_the_second_look_begins_with_those_who_stand_to_lose():
    dice = random.Random(12)
    samples = {key(uid): first_look(sample(dice, worked=1 - uid // 3 / 2)) for uid in range(4)}
    one_odd_row = [sample(dice, worked=0).drawn[0], *samples[key(0)].drawn[1:]]
    samples[key(0)] = replace(samples[key(0)], drawn=one_odd_row)
    assert Grading(samples).doubted()[:2] == [key(3), key(0)]
