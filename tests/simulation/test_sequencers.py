"""One coordinator of three lies in its records. It costs no miner its pay, and stops few syncs."""

import pytest

from node.devnet.misbehaving.sequencers import SEQUENCERS
from protocol.base.reasons import Code
from tests.simulation import invariants
from tests.simulation.world import simulate

ROOMY = {"blocks_per_round": 65}
"""Each of the three has a slot in every round."""
NAMED = {"fork": "signed two records"}
QUICK = ("fork", "stall-syncs", "unseat", "rewind", "standby-sum")
KINDS = [pytest.param(e, marks=[] if e in QUICK else [pytest.mark.soak]) for e in SEQUENCERS]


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
            reducers = {e.reducer for r in judge.peer.log.sealed for s in r for e in s.outcomes}
            assert world.liars[0].address not in reducers
            if kind in NAMED:
                named = (
                    e["v1"] for e in verdicts if e["v1"].code in (Code.OUTVOTED, Code.FALSE_SUM)
                )
                assert any(NAMED[kind] in each.reason for each in named)

    three = {"validators": 3, "coordinators": 3, "miners": 3, "step_blocks": 13}
    simulate(story, liars={1: kind}, spec=ROOMY, **three)


def test_a_round_that_a_coordinator_has_a_friend_falsify_is_never_sealed(monkeypatch):
    async def story(world):
        friend, judge = world.miners[0], world.honest_validators[0]
        monkeypatch.setattr(SEQUENCERS["standby-sum"], "reducer", friend.address)
        world.start_all()
        await world.finish_round(3)
        invariants.check_safety(world)
        assert 1 in world.witness.falsified and not world.seal(1)
        for entries in judge.peer.log.sealed:
            assert friend.address not in {e.reducer for each in entries for e in each.outcomes}
        assert {world.statuses(3, judge)[node.name] for node in world.miners[1:]} == {"SUCCESS"}

    three = {"validators": 3, "coordinators": 3, "miners": 3, "step_blocks": 13}
    simulate(story, liars={0: "standby-sum"}, reducers={0: "false-sum"}, replays=False, **three)


def test_where_no_miner_can_be_called_a_coordinator_that_is_alive_reduces_for_the_writer():
    async def story(world):
        for miner in world.miners:
            miner.inbound = False
        world.start_all()
        await world.reach(world.run.start_block)
        world.validators[1].kill()
        await world.finish_round(1)
        assert {world.statuses(1)[node.name] for node in world.miners} == {"SUCCESS"}
        entries = world.validators[0].peer.log.sealed[-1]
        assert {e.reducer for each in entries for e in each.outcomes} == {
            world.validators[2].address
        }

    simulate(story, validators=3, coordinators=3, miners=2, step_blocks=8, replays=False)
