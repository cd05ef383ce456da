"""A validator that stalls past a miner's deadline, and goes on, must not blame the miner."""

import asyncio

import pytest

from tests.simulation.world import BLOCK_SECONDS, simulate


@pytest.mark.parametrize(
    ("slow_from", "phase", "blocks"),
    [("manifests", "manifests", 5), ("merge", "merge", 5), ("close", "judge", 9)],
)
def test_a_freeze_with_one_answer_still_on_its_way_fails_no_miner(slow_from, phase, blocks):
    async def story(world):
        validator, far, loop = world.validators[0], world.miners[0], asyncio.get_running_loop()

        def slow_down():
            validator.process.transport._latency = lambda node: 8 if node is far else 0.1
            far.process.transport._latency = lambda node: 8 if phase == "manifests" else 0.1

        def strike():
            loop.call_later(2, validator.freeze)
            loop.call_later(2 + blocks * BLOCK_SECONDS, validator.thaw)

        world.when(validator, 1, slow_from, slow_down)
        world.when(validator, 1, phase, strike)
        world.start_all()
        await world.finish_round(1)
        assert world.seal(1).hotkey == validator.address
        for judge in world.validators:
            assert "FAIL" not in world.statuses(1, judge).values()

    simulate(story)


def test_a_reducer_is_not_blamed_if_we_saw_nothing_of_its_time():
    """It was ready to serve until its deadline, and is busy with other things by now."""

    async def story(world):
        validator, reducer = world.validators[1], world.miners[0]

        def strike():
            loop = asyncio.get_running_loop()
            validator.freeze()
            loop.call_later(12 * BLOCK_SECONDS, reducer.freeze)
            loop.call_later(13 * BLOCK_SECONDS, validator.thaw)
            loop.call_later(20 * BLOCK_SECONDS, reducer.thaw)

        world.when(reducer, 0, "reducing", strike)
        world.start_all()
        await world.finish_round(1)
        assert world.seal(1).roster[0].reduced
        assert world.statuses(1, validator)[reducer.name] == "SUCCESS"

    simulate(story, miners=1)
