"""Friends' runs: a member or two, whose steps may be slow or few, and who come and go."""

import asyncio
import logging
from functools import partial

import pytest

from node.miner.contributor import Contributor
from node.miner.inner_loop import InnerLoop
from node.miner.loop import Miner
from protocol.state import archive
from protocol.training.data.pages import PageStream
from protocol.training.trainer import Trainer
from tests.simulation.world import BLOCK_SECONDS, LOCAL, SPEC, SimTrainingThread, simulate

HOST = {
    "blocks_per_round": 40,
    "deadlines": {"announce": 8, "collect": 10, "reduce": 10, "anchor": 4, "slot": 30},
    "update": {"fragments": 4},
}
"""A host's blocks. By default its round has 10 s, so a step of 7 s takes 28 of them."""


def simulate_hosted(story, spec=None, **options):
    return simulate(story, spec=HOST | (spec or {}), validators=1, **{"miners": 0} | options)


class BusyThread(SimTrainingThread):
    """While a step is under way, nothing else gets a turn, and the step has not ended."""

    def __init__(self, work, blocks):
        self._work, self._seconds, self._turn = work, blocks * BLOCK_SECONDS, asyncio.Lock()

    async def between_steps(self, work):
        async with self._turn:
            return work()

    async def failure(self):
        while True:
            async with self._turn:
                self._tend()
                before = self._work.steps
                self._step()
                taken, self._work.steps = self._work.steps - before, before
                await asyncio.sleep(self._seconds if taken else BLOCK_SECONDS / 4)
                self._work.steps += taken


async def start_slow(world, steps):
    """Miners with no inbound port, whose steps take so many blocks."""

    def build(blocks, process, shards):
        peer = process.peer
        trainer = Trainer(peer.config, peer.run.spec.inner, LOCAL)
        work = InnerLoop(trainer, PageStream(shards.corpus, peer.me, ahead=0))
        return Miner(peer, Contributor(peer, work, BusyThread(work, blocks)), shards)

    nodes = [world.add(f"m{each}", partial(build, each), inbound=False) for each in steps]
    await world.reach(world.block + 3)
    world.start_all()
    return nodes


def checkpoint_of(world):
    repo = world.repos[world.run.repo]
    return archive.Index.model_validate_json(repo.commits[repo.head][archive.INDEX]).checkpoint


@pytest.mark.parametrize("steps", [[28], [36], [28, 6], [28, 31]], ids=str)
def test_steps_that_take_most_of_a_round_are_merged_in_every_round(steps):
    async def story(world):
        nodes = await start_slow(world, steps)
        await world.finish_round(3)
        for number in range(1, 4):
            assert set(world.statuses(number).values()) == {"SUCCESS"}, number
            assert [each.share for each in world.seal(number).roster] == [1] * len(nodes), number

    simulate_hosted(story)


@pytest.mark.parametrize("steps", [[65], [65, 8]], ids=str)
def test_a_step_that_is_longer_than_a_round_is_no_failure(steps):
    async def story(world):
        slow, *_ = await start_slow(world, steps)
        await world.finish_round(3)
        said = [world.statuses(n)[slow.name] for n in range(1, 4) if world.seal(n)]
        assert "FAIL" not in said and "SUCCESS" in said
        assert slow.role.contributor.inner_loop.steps == 2
        assert not slow.role.contributor.weights.has_unsent

    simulate_hosted(story)


def test_what_the_last_member_left_is_sealed_and_published_and_then_the_run_waits(caplog):
    caplog.set_level(logging.INFO, "validator.loop")

    async def story(world):
        (miner,) = world.miners
        world.start_all()
        await world.reach(world.run.boundary(2) - 5)
        miner.kill()
        await world.finish_round(3)
        assert (world.seal(2), world.seal(3).roster, world.seal(3).turn) == (None, (), 2)
        assert world.seal(3).state_digest != world.seal(1).state_digest

        await world.reach(world.run.boundary(6) + 10)
        assert checkpoint_of(world) == 3
        assert caplog.text.count("spends none of its rounds") == 2
        miner.start()
        await world.finish_round(7)
        assert world.statuses(7)[miner.name] == "SUCCESS"
        assert (world.seal(7).turn, miner.peer.journal.phase) == (3, "finished")

    publish = SPEC["publish"] | {"checkpoint_every": 4}
    simulate_hosted(story, {"rounds": 3, "publish": publish}, miners=1, step_blocks=5)
