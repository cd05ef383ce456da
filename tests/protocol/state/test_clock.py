import asyncio

from protocol.base.tasks import first_of
from protocol.state.clock import Clock
from tests.simulation.virtual import VirtualLoop

BLOCK_SECONDS = 12


class HastyChain:
    """Answers at once, with no news."""

    polls = 0

    async def next_block(self):
        self.polls += 1
        await asyncio.sleep(0.01)
        return 5


def test_an_endpoint_that_does_not_wait_for_news_is_asked_three_times_a_block():
    chain, loop = HastyChain(), VirtualLoop(0)
    loop.run_until_complete(
        first_of(asyncio.sleep(10 * BLOCK_SECONDS), Clock(chain, BLOCK_SECONDS).run())
    )
    loop.close()
    assert 30 <= chain.polls <= 32


class ScriptedChain:
    """Says that its blocks take 12 s."""

    def __init__(self):
        self.block, self.answers = 100, asyncio.Event()
        self.answers.set()

    async def next_block(self):
        await asyncio.sleep(0.5)
        await self.answers.wait()
        return self.block

    async def make(self, blocks, seconds):
        for _ in range(blocks):
            await asyncio.sleep(seconds)
            self.block += 1


def test_a_blocks_time_is_measured_and_a_halt_is_told_from_silence():
    async def story(chain, clock):
        def state():
            return clock.times.is_moving, clock.times.has_halted, clock.times.is_unanswered

        await asyncio.sleep(1)
        assert (clock.times.block_seconds, state()) == (12, (False, False, False))
        await chain.make(20, 42)
        await clock.reach(120)
        assert (clock.when(130), state()) == ("in 10 blocks (7 min)", (True, False, False))
        await asyncio.sleep(3600)
        assert state() == (False, True, False)
        await chain.make(3, 42)
        assert (round(clock.times.block_seconds), state()) == (42, (True, False, False))
        chain.answers.clear()
        await asyncio.sleep(60)
        assert clock.times.is_unanswered

    chain, loop = ScriptedChain(), VirtualLoop(0)
    clock = Clock(chain, BLOCK_SECONDS)
    loop.run_until_complete(first_of(story(chain, clock), clock.run()))
    loop.close()


def test_a_chain_that_leaps_while_we_watch_is_not_taken_for_our_absence(caplog):
    async def story(chain, clock):
        await clock.reach(100)
        chain.block += 30
        await clock.reach(130)
        assert not caplog.records
        chain.answers.clear()
        await chain.make(30, BLOCK_SECONDS)
        chain.answers.set()
        await clock.reach(160)
        assert "we saw nothing of blocks 131 to 160 (6 min)" in caplog.text

    chain, loop = ScriptedChain(), VirtualLoop(0)
    clock = Clock(chain, BLOCK_SECONDS)
    loop.run_until_complete(first_of(story(chain, clock), clock.run()))
    loop.close()
