"""The traffic benchmark counts what the codec says that a sync must move."""

import pytest

from benchmarks.traffic import Case, for_model, measure, payloads


@pytest.fixture(scope="module")
def found():
    return measure(Case(members=4))


def test_a_member_moves_its_payloads_and_about_a_kilobyte_for_each_other(found):
    assert found["reducers"] == 4
    values = payloads(4, found["payload"])["member"] + found["payload"] / 4
    assert values < found["mean"] < values + 4 * 2000


def test_the_busiest_member_stays_within_an_all_gather(found):
    """In which each of the four sends its payload to the three others, and gets theirs."""
    assert found["most"] <= 2 * 3 * found["payload"]


def test_the_coordinator_gets_the_results_and_one_parts_inputs(found):
    assert 2 * found["payload"] < found["coordinator"] < 2 * found["payload"] + 4 * 3000


def test_in_a_large_model_the_payloads_are_all_that_counts(found):
    contribution = 10**9 * (2 / 8 + 2 / 256)
    large = for_model(4, found, 10**9)
    assert large["coordinator"] == pytest.approx(1.25 * contribution, rel=1e-3)
    assert large["member"] == pytest.approx((3 + 1.25 / 4) * contribution, rel=1e-3)
