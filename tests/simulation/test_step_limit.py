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


def test_a_miner_that_restarts_claims_no_more_than_the_limit():
    async def story(world):
        node = world.miners[0]
        world.start_all()
        await world.reach(world.run.boundary(2) - 15)
        node.kill()
        node.start()
        await world.finish_round(3)
        assert merged_steps(world, 2) == merged_steps(world, 3) == [LIMIT, LIMIT]

    simulate(story, **FAST)


@pytest.mark.parametrize(("step_blocks", "loses_records"), [(1, False), (7, False), (1, True)])
def test_skipped_rounds_bring_no_more_steps(step_blocks, loses_records):
    async def story(world):
        (validator,) = world.validators
        world.when(world.miners[0], 1, "contribute", validator.kill)
        world.start_all()
        await world.reach(world.run.boundary(3) - 10)
        if loses_records:
            for node in world.nodes.values():
                for digest in world.witness.records:
                    (node.folder / "blobs" / digest).unlink(missing_ok=True)
        validator.start()
        await world.finish_round(6)
        seals = sorted(each.message.round for each in world.seals.values())[1:]
        assert seals == ([4, 5] if loses_records else [3, 4])
        assert [merged_steps(world, number) for number in seals] == [[LIMIT] * 2] * 2
        assert [node.steps for node in world.miners] == [(2 + loses_records) * LIMIT] * 2

    spec = LIMITED["spec"] | {"rounds": 2}
    simulate(story, step_blocks=step_blocks, **LIMITED | {"spec": spec})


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
