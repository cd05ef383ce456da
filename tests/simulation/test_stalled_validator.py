"""A validator that stalls past a miner's deadline, and goes on, must not blame the miner."""

import asyncio

import pytest

from tests.simulation.world import BLOCK_SECONDS, simulate


@pytest.mark.parametrize(
    ("slow_from", "phase", "blocks"),
    [("manifests", "manifests", 5), ("collect", "collect", 5), ("screen", "judge", 9)],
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
