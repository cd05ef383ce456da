"""Fetching many blobs over a link whose speed we do not know, from holders that may stall.

A deadline that is too short throws away all that was sent, and one that is too long lets a slow
holder keep us. So it follows what the last blob of that size took, and doubles when it is missed.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence

from protocol.base.errors import InvalidError, UnavailableError
from protocol.messages import BlobRef
from protocol.state.clock import Clock
from protocol.swarm.fetching import Fetcher
from protocol.swarm.requests import Kind, Request

AT_ONCE = 4
"""Enough to fill a link from holders whose own are busy."""
_SLACK = 2 * AT_ONCE
"""The last blob may have had the link to itself."""


class Downloads:
    def __init__(self, fetcher: Fetcher, clock: Clock, blocks_per_round: int) -> None:
        self._fetcher, self._store = fetcher, fetcher.store
        self._least = fetcher.stride * clock.block_seconds
        self._most = blocks_per_round * clock.block_seconds
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._seconds: dict[int, float] = {}
        """The deadline, by the bits in a blob's length."""
        self._misses = Counter[str]()

    async def fetch(
        self, ref: BlobRef, holders: Sequence[str], is_wanted: Callable[[], bool] = lambda: True
    ) -> bool:
        """Into the store. A holder that was too slow is asked again, while deadlines can grow."""
        if self._store.has(ref.digest):
            return True
        async with self._turns:
            waiting = sorted(holders, key=self._misses.__getitem__)
            while waiting and is_wanted() and not self._store.has(ref.digest):
                if await self._needs_longer(holder := waiting.pop(0), ref):
                    waiting.append(holder)
        return self._store.has(ref.digest)

    async def _needs_longer(self, holder: str, ref: BlobRef) -> bool:
        size, now = ref.length.bit_length(), asyncio.get_running_loop().time
        seconds, began = self._seconds.get(size, self._most / AT_ONCE), now()
        try:
            async with asyncio.timeout(seconds):
                request = Request(Kind.BLOB, ref.digest)
                blob = await self._fetcher.download(holder, request, ref.length)
        except TimeoutError:
            self._misses[holder] += 1
            self._seconds[size] = min(2 * seconds, self._most)
            return seconds < self._most
        except (UnavailableError, InvalidError):
            self._misses[holder] += 1
            return False
        self._misses[holder] //= 2
        self._seconds[size] = min(max(_SLACK * (now() - began), self._least), self._most)
        await self._store.add(blob, ref.digest)
        return False
