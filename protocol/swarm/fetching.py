"""Getting a blob from whichever peer has it."""

import asyncio
import io
from collections import defaultdict
from collections.abc import Callable, Sequence

from protocol.base.errors import InvalidError, NotFoundError, OwnFaultError, UnavailableError
from protocol.base.reasons import Cause, Code
from protocol.base.signing import digest_of
from protocol.base.tasks import all_of, first_of
from protocol.messages import BlobRef
from protocol.state.blobs import BlobStore
from protocol.state.clock import Clock
from protocol.swarm.exchange import is_bundle
from protocol.swarm.requests import Kind, Request
from protocol.swarm.rpc import Rpc

STREAMS_A_PEER = 4


class Fetcher:
    def __init__(self, rpc: Rpc, store: BlobStore, clock: Clock, stride: int) -> None:
        self.stride = stride
        """Blocks that a holder gets, at first, before the next one is asked."""
        self._rpc = rpc
        self._store = store
        self._clock = clock
        self._streams: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(STREAMS_A_PEER)
        )
        self._result_streams: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(STREAMS_A_PEER)
        )
        """Apart, or two reducers would fill their streams with waiting for each other."""
        self._silent_until: dict[str, int] = {}

    async def download(self, holder: str, request: Request, limit: int) -> bytes:
        """One request, checked against the digest, and not stored."""
        blob = await self._rpc.ask(holder, request, limit)
        if len(blob) > limit or digest_of(blob) != request.digest:
            raise InvalidError("it served bytes that do not match their digest", Code.WRONG_BYTES)
        return blob

    async def fetch(self, holder: str, ref: BlobRef, round: int, *, result: bool = False) -> None:
        """From the peer that owes it in this round, for as long as it says "not yet"."""
        request = Request(Kind.BLOB, ref.digest, round, wait=True)
        async with (self._result_streams if result else self._streams)[holder]:
            while True:
                try:
                    blob = await self.download(holder, request, ref.length)
                    break
                except NotFoundError:
                    await self._clock.pause()
        await self._store.add(blob, ref.digest)

    async def fetch_bundle(self, holder: str, listing: str, refs: Sequence[BlobRef]) -> bool:
        """Ask once for all the parts that a manifest or a seal lists, if they are small.

        Returns whether they came. If not, asking for each will show what is wrong.
        """
        if not is_bundle(refs):
            return False
        try:
            limit = sum(ref.length for ref in refs)
            reply = io.BytesIO(await self._rpc.ask(holder, Request(Kind.PARTS, listing), limit))
        except (UnavailableError, InvalidError):
            return False
        for ref in refs:
            if BlobRef.of(blob := reply.read(ref.length)) != ref:
                return False
            await self._store.add(blob, ref.digest)
        return True

    async def fetch_from(
        self,
        holder: str,
        refs: Sequence[BlobRef],
        round: int,
        by: int,
        *,
        streams: int = STREAMS_A_PEER,
        arrived: Callable[[int], None] = lambda place: None,
        listing: str | None = None,
    ) -> Cause | None:
        """Fetch all of these from this peer and no other. Returns what went wrong, if anything.

        If our own machine took some of the peer's time, that has the code `NOT_CHECKED`.
        `arrived` is told each blob's place in `refs` once it is in the store. With the digest
        of the manifest that lists them, a bundle is tried first.
        """
        problem, waiting = Cause(Code.NOT_SERVED, "no answer in time"), [*range(len(refs))][::-1]
        hopeless, owed = False, len(refs)

        async def work() -> None:
            nonlocal problem, hopeless, owed
            while waiting and not hopeless:
                place = waiting.pop()
                try:
                    await self.fetch(holder, refs[place], round)
                    if self._store.length(refs[place].digest) not in (None, refs[place].length):
                        raise InvalidError("a blob has another length than its manifest says")
                    owed -= 1
                    arrived(place)
                except UnavailableError as error:
                    if problem.code is Code.NOT_SERVED:
                        ours = isinstance(error, OwnFaultError)
                        problem = Cause(Code.NOT_CHECKED if ours else Code.NOT_SERVED, str(error))
                    waiting.append(place)
                    await asyncio.sleep(self._clock.block_seconds)
                except InvalidError as error:
                    problem, hopeless = Cause(Code.WRONG_BYTES, str(error)), True

        async def fetch_all() -> None:
            nonlocal owed
            if listing and await self.fetch_bundle(holder, listing, refs):
                owed = 0
                for place in range(len(refs)):
                    arrived(place)
            else:
                await all_of(*(work() for _ in range(streams)))

        await first_of(fetch_all(), self._clock.allow(by))
        return problem if owed else None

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
                if self._store.has(ref.digest):
                    return True
                await self._try(
                    holder, ref, self.stride << (doubled + doubling), insistent=doubling > 0
                )
            if self._store.has(ref.digest):
                return True
        return self._store.has(ref.digest)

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
            await self._store.add(blob, ref.digest)
