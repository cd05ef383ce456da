"""With `max_steps_per_round`, fast miners rest, and a run keeps to its budget."""

import logging

import pytest

from node.miner.own_model import OwnLoop
from node.monitor.metrics import encode_metrics
from node.monitor.status import NodeStatus
from node.monitor.vitals import Vitals
from tests.simulation import invariants
from tests.simulation.world import build_miner, simulate

LIMIT = 5
LIMITED = {"spec": {"max_steps_per_round": LIMIT}, "miners": 2, "validators": 1}
FAST = LIMITED | {"step_blocks": 1}


def merged_steps(world, round):
    return [each.tokens // world.run.spec.inner.page_tokens for each in world.seal(round).roster]


def test_miners_rest_after_their_steps_say_so_once_and_stay_healthy(caplog):
    caplog.set_level(logging.INFO, "node.miner.inner_loop")

    async def story(world):
        world.start_all()
        await world.finish_round(2)
        invariants.check_recovery(world, 2)
        assert merged_steps(world, 1) == merged_steps(world, 2) == [LIMIT, LIMIT]
        assert caplog.text.count("rest until the next") == 2 * 3
        node, status = world.miners[0], NodeStatus(name="m0", role="miner", url="")
        Vitals(node.peer, node.role).fill(status)
        assert (status.steps, status.trouble, status.run_state.name) == (3 * LIMIT, None, "live")
        assert b"\nswarm_resting 1.0" in encode_metrics(status)

    simulate(story, **FAST)


@pytest.mark.parametrize("blocks", [-10, 0])
def test_a_restart_brings_no_more_steps_before_the_boundary_or_just_after_it(blocks):
    async def story(world):
        node = world.miners[0]
        world.start_all()
        await world.reach(world.run.boundary(2) - 11)
        await node.role.contributor.save()
        node.kill()
        await world.reach(world.run.boundary(2) + blocks)
        node.start()
        await world.finish_round(3)
        assert merged_steps(world, 2) == merged_steps(world, 3) == [LIMIT, LIMIT]
        assert node.role.contributor.inner_loop.steps == 2 * LIMIT

    simulate(story, **FAST)


@pytest.mark.parametrize("step_blocks", [1, 8])
def test_a_skipped_rounds_steps_go_into_the_next_beside_its_own(step_blocks):
    async def story(world):
        world.when(world.miners[0], 1, "contribute", world.validators[0].kill)
        world.start_all()
        await world.reach(world.run.boundary(2) - 10)
        world.validators[0].start()
        await world.finish_round(3)
        assert world.seal(1) is None
        assert (merged_steps(world, 2), merged_steps(world, 3)) == ([2 * LIMIT] * 2, [LIMIT] * 2)

    simulate(story, step_blocks=step_blocks, **LIMITED)


def test_a_manifest_with_one_step_too_many_is_invalid():
    def build_greedy(process, shards):
        miner = build_miner(process, shards)
        miner.contributor.inner_loop.max_steps += 1
        return miner

    async def story(world):
        world.miners[0].build = build_greedy
        world.start_all()
        await world.finish_round(1)
        verdict = world.verdicts(1)["m0"]
        assert (verdict.code, merged_steps(world, 1)) == ("malformed", [LIMIT])
        assert "claims 6 steps, and max_steps_per_round allows 5" in verdict.reason

    simulate(story, **FAST)


def test_an_own_loop_goes_on_and_claims_no_more_than_the_limit():
    loop = OwnLoop(None)
    loop.max_steps = LIMIT
    loop.begin(100, "", 1.0)
    for _ in range(8):
        loop.count_step()
    assert (loop.steps, loop.claims, loop.is_resting) == (8, {100: LIMIT}, False)
