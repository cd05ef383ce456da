"""The incentives benchmark in short."""

from benchmarks.incentives import ONE_LAYER, honest
from benchmarks.incentives_swarm import Setup, run


def test_bfloat16_passes_a_replay_in_float32_and_an_added_direction_does_not():
    setup = Setup("short", ("bfloat16", "adds 0.2"), 1, 2, changes=ONE_LAYER, step_blocks=6)
    outcome = run(setup)
    assert [each["passed"] for each in outcome["miners"]["adds 0.2"]["replays"]] == [False] * 2
    (row, _) = honest([(setup, outcome)])
    assert (row["replays"], row["under the bar"], row["of them unpaid"]) == (2, 0, 0)
    assert 0.99 < row["worst score"] < 1
