"""A first round from fresh weights, in which the slow miner's rows are far from the midpoint."""

from benchmarks.incentives import HONEST, RULES
from benchmarks.incentives_swarm import Setup, Swarm


def test_a_runs_first_steps_cost_nothing_and_later_guesses_are_false():
    config = {"audits": 1, "audit_rows": 2}
    setup = Setup((*HONEST, "boast"), *RULES["tuned"][1], 19, 1, 12, incentives=config)
    *honest, boaster = Swarm(setup).play(1)["receipts"]
    assert [each["paid"] for each in honest] == [1] * len(HONEST)
    assert boaster["outcome"] == "false"
