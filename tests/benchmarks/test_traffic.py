"""The traffic benchmark counts what the codecs say that a round must move."""

from benchmarks.traffic import Case, measure


def test_a_miner_moves_at_least_its_contribution_and_its_share_of_the_butterfly():
    (counted,) = measure(Case("150k", "dense", miners=2, rounds=1))
    contribution = counted["all-gather"] / 2
    assert counted["fp32"] / 16 < contribution < counted["fp32"] / 14
    # All of it to the coordinator, and half each way between the two reducers.
    assert 2 * contribution < counted["mean"] <= counted["most"] < counted["fp32"]
