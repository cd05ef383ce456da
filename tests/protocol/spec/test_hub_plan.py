import pytest

from protocol.base.errors import OperatorError
from protocol.spec.hub_plan import DAY_BLOCKS, GB, hub_plan, hub_rounds
from tests.protocol.runs import spec_of

LLAMA_1B = 1_100_048_384
BUDGET = {"gb_per_day": 48, "gb_stored": 190}


def spec(blocks, **publish):
    return spec_of(version=2, publish=publish).model_copy(update={"blocks_per_round": blocks})


@pytest.mark.parametrize("blocks", [12, 25, 100, 500])
def test_llama_1b_stays_in_its_budget_with_daily_weights_and_samples(blocks):
    plan = hub_plan(spec(blocks, **BUDGET), LLAMA_1B)
    assert 40 * GB < plan.bytes_per_day <= 48 * GB and plan.bytes_stored <= 190 * GB
    assert plan.checkpoint_every * blocks <= DAY_BLOCKS / 2
    assert plan.sample_every * blocks <= 500 and plan.sample_parts >= 2


def test_a_run_that_fits_is_published_whole_and_so_is_any_of_version_1():
    assert not hub_plan(spec(500, **BUDGET), 10**7).sample_every
    released = hub_plan(spec_of(blocks_per_round=500), LLAMA_1B)
    assert not released.sample_every and released.bytes_per_day > 396 * GB


def test_a_small_store_lowers_the_daily_bytes_and_one_too_small_does_not_fit():
    tight, hopeless = spec(25, gb_per_day=48, gb_stored=70), spec(25, gb_stored=5)
    plan = hub_plan(tight, LLAMA_1B)
    assert plan.fits(tight) and plan.bytes_per_day < 30 * GB
    assert not hub_plan(hopeless, LLAMA_1B).fits(hopeless)


def test_seals_stay_for_weeks_within_the_hubs_limit_on_a_folder():
    assert [hub_rounds(spec(blocks)) for blocks in (500, 25, 4)] == [1024, 4032, 8192]


def test_a_budget_needs_version_2():
    with pytest.raises(OperatorError, match="needs `version: 2`"):
        spec_of(publish=BUDGET)
