"""One coordinator of three lies in its records. It costs no miner its pay, and stops few syncs."""

import pytest

from node.devnet.misbehaving.sequencers import SEQUENCERS
from protocol.base.reasons import Code
from tests.simulation import invariants
from tests.simulation.world import simulate

ROOMY = {"blocks_per_round": 65}
"""Each of the three has a slot in every round."""
NAMED = {"fork": "signed two records"}
QUICK = ("fork", "stall-syncs", "unseat", "rewind")
KINDS = [
    pytest.param(kind, marks=[] if kind in QUICK else [pytest.mark.soak])
    for kind in SEQUENCERS
    if kind != "standby-sum"
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_lying_sequencer_costs_nobody_a_round_and_the_run_at_most_its_own_turn(kind):
    async def story(world):
        world.start_all()
        await world.finish_round(2)
        world.step_blocks = 2  # an outer step must fit into `deadlines.collect` at a takeover
        await world.reach(world.run.boundary(3) + 6)
        world.step_blocks = 13
        await world.finish_round(3)
        invariants.check_safety(world)
        invariants.check_nobody_honest_is_caught(world)
        steps = [world.seal(round).outer_steps for round in (1, 2, 3)]
        # The liar relieves an honest coordinator in round 2, and writes most of round 3.
        assert min(steps[:2]) >= 4, steps
        for judge in world.honest_validators:
            verdicts = [world.verdicts(round, judge) for round in (1, 2, 3)]
            for miner in world.miners:
                assert all(each[miner.name].status == "SUCCESS" for each in verdicts)
                tokens = sum(each[miner.name].tokens for each in verdicts)
                assert tokens >= 3 * 65 // 13 * world.run.spec.inner.page_tokens
            if kind in NAMED:
                named = (
                    e["v1"] for e in verdicts if e["v1"].code in (Code.OUTVOTED, Code.FALSE_SUM)
                )
                assert any(NAMED[kind] in each.reason for each in named)

    three = {"validators": 3, "coordinators": 3, "miners": 3, "step_blocks": 13}
    simulate(story, liars={1: kind}, spec=ROOMY, **three)


def test_a_round_that_a_coordinator_has_falsified_as_its_only_reducer_is_never_sealed():
    async def story(world):
        liar, judge = world.liars[0], world.honest_validators[0]
        world.start_all()
        await world.finish_round(4)
        invariants.check_safety(world)
        assert world.witness.falsified and world.seal(4)
        later = (world.seal(round) for round in range(min(world.witness.falsified), 5))
        assert liar.address not in {seal.hotkey for seal in later if seal}
        for entries in judge.peer.log.sealed:
            reducers = [each.reducer for entry in entries for each in entry.outcomes]
            assert 2 * reducers.count(liar.address) <= len(reducers)
        assert {world.statuses(4, judge)[node.name] for node in world.miners} == {"SUCCESS"}

    three = {"validators": 3, "coordinators": 3, "miners": 2, "step_blocks": 13}
    simulate(story, liars={0: "standby-sum"}, replays=False, **three)
