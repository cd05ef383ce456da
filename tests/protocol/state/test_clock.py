import asyncio

from protocol.base.tasks import first_of
from protocol.state.clock import Clock
from tests.simulation.virtual import VirtualLoop

BLOCK_SECONDS = 12


class SteadyChain:
    polls = 0

    async def finalized_block(self):
        self.polls += 1
        return int((asyncio.get_running_loop().time() + 11.7) // BLOCK_SECONDS)


def test_on_a_steady_chain_a_block_is_seen_within_a_twelfth_of_its_time():
    chain, loop = SteadyChain(), VirtualLoop(0)

    async def watch(clock):
        lags = []
        for block in range(1, 41):
            await clock.reach(block)
            lags.append(loop.time() + 11.7 - block * BLOCK_SECONDS)
        return lags

    clock = Clock(chain, BLOCK_SECONDS)
    lags = loop.run_until_complete(first_of(watch(clock), clock.run()))
    loop.close()
    assert max(lags) <= BLOCK_SECONDS / 3
    assert max(lags[4:]) <= BLOCK_SECONDS / 12
    assert chain.polls <= 4 * 40
