"""A node says how quick its syncs are, and whom they wait for."""

import asyncio
import itertools

import pytest

from node.system.settings import RoleName
from tests.node.monitor.test_status import monitor_of
from tests.simulation.world import BLOCK_SECONDS, simulate


def slow_down(miner, times):
    thread, turns = miner.role.contributor.thread, itertools.count()
    step = thread._step
    thread._step = lambda: next(turns) % times == 0 and step()


@pytest.fixture(scope="module")
def seen():
    """For a round both miners step in every block; in the next two, one in every third."""

    async def story(world):
        nodes = {RoleName.VALIDATOR: world.validators[0], RoleName.MINER: world.miners[0]}
        world.start_all()
        await world.reach(world.run.start_block + 5)
        monitors = [monitor_of(node, role) for role, node in nodes.items()]

        async def watch_until(block):
            while world.block < block:
                await asyncio.sleep(BLOCK_SECONDS)
                statuses = [monitor.status() for monitor in monitors]
            return statuses

        even = await watch_until(world.run.boundary(1) - 1)
        slow_down(world.miners[1], 3)
        uneven = await watch_until(world.run.boundary(3) - 1)
        doing = monitors[0]._vitals.activities()
        world.miners[1].kill()
        await watch_until(world.block + 6)
        return world, even, uneven, (doing, monitors[0]._vitals.activities())

    return simulate(story, validators=1, miners=2, step_blocks=1, replays=False)


def test_the_member_that_the_syncs_wait_for_is_named_by_the_coordinator_and_by_the_others(seen):
    world, even, uneven, _ = seen
    assert [status.syncs.stragglers for status in even] == [[], []]
    for status in uneven:
        (straggler,) = status.syncs.stragglers
        assert straggler.hotkey == world.miners[1].address
        assert BLOCK_SECONDS < straggler.seconds < 3 * BLOCK_SECONDS


def test_the_pace_and_the_bytes_are_those_of_the_last_round(seen):
    world, even, uneven, _ = seen
    syncs, seconds = uneven[1].syncs, world.run.spec.blocks_per_round * BLOCK_SECONDS
    for status, number in ((even[1], 1), (uneven[1], 2)):
        sealed = seconds / world.seal(number).outer_steps
        assert status.syncs.seconds_per_outer_step == pytest.approx(sealed, rel=0.15)
    results = world.run.spec.update.result_bytes(10_800) / syncs.seconds_per_outer_step
    assert results / 2 < syncs.received_bytes_per_second < 4 * results
    assert syncs.seconds == pytest.approx(seconds, abs=2 * BLOCK_SECONDS)


def test_a_coordinator_knows_who_is_training_before_any_verdict_says_so(seen):
    world, _, _, (both, after) = seen
    assert both == {miner.address: "training" for miner in world.miners}
    assert after.get(world.miners[1].address) != "training"
