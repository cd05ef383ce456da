import pytest

from protocol.spec.hub_plan import (
    DAY_BLOCKS,
    GB,
    HOUR_BLOCKS,
    HOURLY_PRUNE_WRITES,
    WRITES_AN_HOUR,
    hub_plan,
    hub_rounds,
)
from tests.protocol.runs import spec_of

LLAMA_1B = 1_100_048_384
BUDGET = {"gb_per_day": 48, "gb_stored": 190}


def spec(blocks, seats=64, **publish):
    launched = spec_of(publish=publish, roster={"seats": seats})
    return launched.model_copy(update={"blocks_per_round": blocks})


@pytest.mark.parametrize("seats", [64, 1024])
@pytest.mark.parametrize("blocks", [12, 25, 100, 500])
def test_llama_1b_stays_in_its_budget_with_weights_several_times_a_day(blocks, seats):
    plan = hub_plan(spec(blocks, seats, **BUDGET), LLAMA_1B)
    assert 40 * GB < plan.bytes_per_day <= 48 * GB and plan.bytes_stored <= 190 * GB
    assert plan.checkpoint_every * blocks <= DAY_BLOCKS / 3


def test_a_run_that_fits_has_a_checkpoint_of_every_round():
    assert hub_plan(spec(500, **BUDGET), 10**7).checkpoint_every == 1


@pytest.mark.parametrize("parameters", [10**5, LLAMA_1B])
@pytest.mark.parametrize("budget", [{}, BUDGET])
def test_no_length_of_round_brings_more_writes_in_an_hour_than_the_hub_takes(parameters, budget):
    for blocks in (*range(4, 130), 299, 300, 500):
        plan = hub_plan(spec(blocks, **budget), parameters)
        commits, tags, checkpoints = (
            -(-HOUR_BLOCKS // (period * blocks))
            for period in (plan.commit_every, plan.tag_every, plan.checkpoint_every)
        )
        made = commits + (2 * checkpoints if plan.uploads_apart else tags)
        assert made + tags * plan.prune_writes + HOURLY_PRUNE_WRITES <= WRITES_AN_HOUR, blocks


def test_a_small_store_lowers_the_daily_bytes_and_one_too_small_does_not_fit():
    tight, hopeless = spec(25, gb_per_day=48, gb_stored=70), spec(25, gb_stored=5)
    plan = hub_plan(tight, LLAMA_1B)
    assert plan.fits(tight) and plan.bytes_per_day < 30 * GB
    assert not hub_plan(hopeless, LLAMA_1B).fits(hopeless)


def test_seals_stay_for_weeks_within_the_hubs_limit_on_a_folder():
    assert [hub_rounds(spec(blocks)) for blocks in (500, 25, 4)] == [1024, 4032, 8192]
