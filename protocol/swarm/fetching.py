"""Getting a blob from whichever peer has it."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.reasons import Code
from protocol.base.signing import digest_of
from protocol.messages import BlobRef
from protocol.state.blobs import BlobStore
from protocol.state.clock import Clock
from protocol.swarm.requests import Kind, Request
from protocol.swarm.rpc import Rpc

STREAMS_A_PEER = 4


class Fetcher:
    def __init__(self, rpc: Rpc, store: BlobStore, clock: Clock, stride: int) -> None:
        self.stride = stride
        """Blocks that a holder gets, at first, before the next one is asked."""
        self.relay: str | None = None
        """The member that passes on to us what a coordinator has for everybody."""
        self._rpc = rpc
        self.store = store
        self._clock = clock
        self._streams: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(STREAMS_A_PEER)
        )
        self._silent_until: dict[str, int] = {}

    async def download(self, holder: str, request: Request, limit: int) -> bytes:
        """One request, checked against the digest, and not stored."""
        blob = await self._rpc.ask(holder, request, limit)
        if len(blob) > limit or digest_of(blob) != request.digest:
            raise InvalidError("it served bytes that do not match their digest", Code.WRONG_BYTES)
        return blob

    async def broadcast(self, holder: str, digest: str, limit: int) -> bytes:
        """Download what all members want at once. A relay that fails costs us one block."""
        request = Request(Kind.BLOB, digest, wait=True)
        if self.relay:
            with suppress(UnavailableError, InvalidError, TimeoutError):
                async with asyncio.timeout(self._clock.block_seconds):
                    return await self.download(self.relay, request, limit)
        return await self.download(holder, request, limit)

    async def find(
        self, ref: BlobRef, holders: Sequence[str], passes: int, *, doubled: int = 0
    ) -> bool:
        """Ask each holder in turn, giving it twice as long on every pass.

        The first time is already `doubled` that often. `ref.length` may be an upper bound.
        """
        for doubling in range(passes):
            if doubling:
                await self._clock.pause()
            for holder in holders:
                if self.store.has(ref.digest):
                    return True
                await self._try(
                    holder, ref, self.stride << (doubled + doubling), insistent=doubling > 0
                )
            if self.store.has(ref.digest):
                return True
        return self.store.has(ref.digest)

    async def _try(self, holder: str, ref: BlobRef, blocks: int, *, insistent: bool) -> None:
        async with self._streams[holder]:
            # Without this, a frozen holder would cost its full time for every few blobs.
            if not insistent and self._clock.block < self._silent_until.get(holder, 0):
                return
            try:
                async with self._clock.until(self._clock.block + blocks) as alarm:
                    blob = await self.download(holder, Request(Kind.BLOB, ref.digest), ref.length)
            except (UnavailableError, InvalidError):
                return
        if alarm.expired():
            self._silent_until[holder] = self._clock.block + 4 * blocks
        else:
            await self.store.add(blob, ref.digest)
