"""Time, which is the finalized block number."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from protocol.base.interfaces import BlockSource
from protocol.base.progress import duration
from protocol.base.retry import retry
from protocol.base.tasks import Signal
from protocol.state.block_times import BlockTimes

log = logging.getLogger(__name__)

TRIES_PER_BLOCK = 3
LEAP_BLOCKS = 3
TOLD_LEAP_BLOCKS = 8


class Clock:
    """Never runs backwards, whatever a stale endpoint says, and stands still without a chain."""

    def __init__(self, blocks: BlockSource, block_seconds: float) -> None:
        self.block_seconds = block_seconds
        self.times = BlockTimes(block_seconds)
        self.block = 0
        self.unseen = range(0)
        """The blocks of the last leap: we were frozen, or could not read the chain."""
        self._blocks = blocks
        self._ticked = Signal()
        self._alarms: dict[asyncio.Timeout, int] = {}

    async def read(self) -> None:
        await self._take(self._blocks.finalized_block)

    async def _take(self, ask: Callable[[], Awaitable[int]]) -> None:
        self.times.ask()
        block = await retry("read the finalized block", ask, self.block_seconds, None)
        self.times.answer(block)
        if block >= self.block + LEAP_BLOCKS:
            self.unseen = range(self.block + 1, block)
        if block > self.block:
            self.block = block
            self._ticked.notify()
            self._ring()

    async def run(self) -> None:
        now = asyncio.get_running_loop().time
        answered_at = now()
        while True:
            seen, asked_at = self.block, now()
            await self._take(self._blocks.next_block)
            away, answered_at = now() - answered_at, now()
            if min(self.block - seen, away / self.block_seconds) >= TOLD_LEAP_BLOCKS:
                log.warning(
                    "we saw nothing of blocks %d to %d (%s): this machine was frozen, or could not "
                    "read them. What we missed in that time is no peer's fault",
                    *(seen + 1, self.block, duration(away)),
                )
            if self.block == seen:  # an endpoint may answer at once, again and again
                await asyncio.sleep(asked_at + self.block_seconds / TRIES_PER_BLOCK - now())

    def when(self, block: int) -> str:
        """Such as "in 25 blocks (5 min)"."""
        left = max(block - self.block, 0)
        return f"in {left:,} block{'s' * (left != 1)} ({duration(left * self.times.block_seconds)})"

    async def pause(self) -> None:
        """Wait a fraction of a block, as between two tries."""
        await asyncio.sleep(self.block_seconds / TRIES_PER_BLOCK)

    async def reach(self, block: int) -> None:
        await self._ticked.wait_for(lambda: self.block >= block)

    async def allow(self, deadline: int) -> None:
        """Waits until a deadline that another peer must meet.

        If the clock jumps over half of the wait at once, we may have been frozen or offline. The
        peer then gets the time that it had left a second time, but only once.
        """
        leap = max((deadline - self.block) // 2, LEAP_BLOCKS)
        while (seen := self.block) < deadline:
            await self.reach(seen + 1)
            if self.block >= seen + leap:
                await self.reach(self.block + deadline - seen)

    async def hash_of(self, block: int) -> str:
        await self.reach(block)
        return await retry(
            "read a block's hash", lambda: self._blocks.block_hash(block), self.block_seconds, None
        )

    @asynccontextmanager
    async def until(self, block: int) -> AsyncIterator[asyncio.Timeout]:
        """Abandon the body when `block` is finalized. The result's `expired()` tells if so."""
        alarm = asyncio.timeout(None)
        try:
            async with alarm:
                self._alarms[alarm] = block
                if block <= self.block:
                    self._ring()
                try:
                    yield alarm
                finally:
                    self._alarms.pop(alarm, None)
        except TimeoutError:
            if not alarm.expired():
                raise

    def _ring(self) -> None:
        for alarm in [alarm for alarm, block in self._alarms.items() if block <= self.block]:
            del self._alarms[alarm]
            alarm.reschedule(0)
