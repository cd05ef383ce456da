"""Careers through the grading of audits and the weights, with the fits that each could show."""

import math
import random
from statistics import NormalDist

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from protocol.messages import Audit
from tests.validator.records import audit, key, merged, neurons, rejected, spec_with
from validator.history import History
from validator.history.standing import barred_for, grade_audits
from validator.weights import shares

USUAL, ERROR, ROUNDS = 1000, 0.08, 24
NORMAL = NormalDist()


def best_fit(trained, claimed):
    """An honest miner's fit is 0.75, and thins as its claim grows. A liar can spread its training
    so as to keep the square root of its share of that."""
    mark = NORMAL.inv_cdf(0.875) * math.sqrt(min(USUAL / claimed, 1) * trained / claimed)
    return 2 * NORMAL.cdf(mark) - 1


def pay(work, seed=0):
    """UID 0's mean weight over the second half of its career, where an honest miner's is 1.
    `work(round)` gives the tokens that it trains on and those that it claims."""
    noise, history, ratios = random.Random(seed), History(), []
    for round in range(1, ROUNDS + 1):
        everyone = dict(enumerate([work(round), *[(USUAL, USUAL)] * 4]))
        barred = [rejected(0)] if barred_for(history, history.miners.get(key(0))) else []
        roster = {uid: each for uid, each in everyone.items() if uid or not barred}
        fits = {uid: min(noise.gauss(best_fit(*each), ERROR), 1) for uid, each in roster.items()}
        measured = [
            Audit(hotkey=key(uid), passed=True, reason="", rows=32, fit=fit, error=ERROR)
            for uid, fit in fits.items()
        ]
        claims = {key(uid): claimed for uid, (_, claimed) in roster.items()}
        verdicts = [*barred, *(merged(uid, claimed) for uid, (_, claimed) in roster.items())]
        history = history.after(round, verdicts, grade_audits(history, measured, claims))
        weights = shares(spec_with(), history, neurons(5))
        ratios.append(weights.get(0, 0) / max(weights[uid] for uid in range(1, 5)))
    return sum(ratios[ROUNDS // 2 :]) / (ROUNDS // 2)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    trained=st.sampled_from([10, 250, 500, 1000, 2000]),
    power=st.floats(math.log10(3), 6),
    seed=st.integers(0, 100),
)
@example(trained=500, power=math.log10(2000), seed=0)
def test_claiming_three_to_a_million_times_the_work_earns_less_than_the_truth(trained, power, seed):
    assert pay(lambda _: (trained, round(trained * 10**power)), seed) < trained / USUAL


def test_one_huge_claim_does_not_blind_the_audits_of_the_next_rounds():
    assert pay(lambda round: (100, USUAL if round % 4 else 10**9)) < 0.1


@pytest.mark.parametrize("speed", [2, 4, 8])
def test_a_fast_honest_miner_is_paid_as_audits_prove_it(speed):
    assert pay(lambda _: (speed * USUAL, speed * USUAL)) > 0.75 * speed


def test_an_audit_that_could_show_nothing_is_no_pass():
    outcomes = [audit(0, expected=0.02), audit(0), audit(0, passed=False)]
    assert [each.outcome for each in outcomes] == ["inconclusive", "passed", "failed"]
