import math

import pytest

from benchmarks.incentives_careers import best_pay
from tests.validator.records import SPEC, audit, key, merged, played, spec_with
from validator.history.vesting import Vesting

SPECS = [
    spec_with(roster={"seats": seats}, incentives={"audits": audits}, **pace)
    for seats, audits in ((64, 8), (64, 2), (4, 8), (1024, 8))
    for pace in (
        {},
        {
            "blocks_per_round": 30,
            "deadlines": {"announce": 4, "collect": 4, "reduce": 4, "anchor": 4, "slot": 20},
        },
    )
]


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("cost", [0, 0.5, 0.9])
def test_every_career_and_rate_of_cheating_pays_worse_than_honest_work(spec, cost):
    assert best_pay(spec, cost, passes=0) < 0.998


def test_honest_work_is_paid_in_full_and_a_cheat_that_no_replay_shows_would_win():
    assert best_pay(SPEC, cost=1, passes=1) == pytest.approx(1)
    assert best_pay(SPEC, cost=0.5, passes=1) == pytest.approx(2)


@pytest.mark.parametrize("spec", SPECS[:4])
def test_a_full_roster_calls_for_about_as_many_replays_as_the_spec_allows(spec):
    vesting = Vesting.of(spec)
    replays = spec.roster.seats * vesting.chance(1, vesting.rounds - 1) * spec.period
    assert replays == pytest.approx(spec.incentives.audits, rel=0.25)


def test_a_newcomer_is_always_drawn_and_more_earned_means_more_drawn():
    vesting = Vesting.of(SPEC)
    assert vesting.chance(1, 0) == 1
    assert 0 < vesting.chance(1, 9) < vesting.chance(2, 9) < vesting.chance(1000, 9) == 1


def test_earnings_cannot_be_run_up_while_a_replay_is_due():
    history = played([merged(0)], [audit(0)], rounds=30)
    for round, tokens in enumerate((1900, 3000, 1000), 31):
        history = history.after(SPEC, round, [merged(0, tokens)], due={key(0)})
    assert history.miners[key(0)].waiting == {32: 3000}


@pytest.mark.parametrize("fragments", [2, 4, 32])
@pytest.mark.parametrize("growth", [0.5, 1, 2, 2.5, 5])
def test_a_faked_round_in_one_send_of_each_fragment_loses_though_samples_may_miss_it(
    fragments, growth
):
    spec, rate, faked = SPECS[6], 1 / fragments, round(1000 * growth)
    before = played([merged(0)], [audit(0)], spec=spec)
    account = before.after(spec, 2, [merged(0, faked)], lumps={key(0): 1 - rate}).miners[key(0)]
    odds = Vesting.of(spec).chance(faked, account.unvested - faked)
    pay = sum(
        math.comb(fragments, hits) * rate**hits * (1 - rate) ** (fragments - hits) * stake
        for hits in range(fragments + 1)
        if (stake := account.unvested * (1 - min(hits * (1 if account.waiting else odds), 1)))
    )
    assert pay < before.miners[key(0)].unvested
