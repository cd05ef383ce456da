"""Answering other peers' requests for the parts of syncs, and for records."""

import asyncio
from contextlib import suppress

from protocol.base.errors import NotFoundError, RefusedError
from protocol.state.blobs import BlobStore
from protocol.state.chain_view import ChainView
from protocol.swarm.requests import LONG_POLL_SECONDS, MAX_RECORDS, Request, long_poll
from protocol.sync.follower import Follower
from protocol.sync.log import Log
from protocol.sync.sync import Sync


class SyncServer:
    def __init__(
        self, me: str, follower: Follower, log: Log, store: BlobStore, view: ChainView
    ) -> None:
        self._me, self._follower, self._log = me, follower, log
        self._store, self._view = store, view

    async def answer_contribution(self, caller: str, request: Request) -> bytes:
        """Each part goes to its reducer, and to validators."""
        sync = await self._sync_for(request)
        if caller != sync.parts[request.round].reducer and not self._view.is_validator(caller):
            raise RefusedError("that part is another reducer's")
        await long_poll(sync.offered, lambda: sync.contributions or sync.kept_until)
        if not sync.contributions:
            raise RefusedError("that sync ended before we had sent anything")
        return sync.contributions[request.round].blob

    async def answer_result(self, caller: str, request: Request) -> bytes:
        """The one that its reducer gave us, whichever the record names."""
        part = request.round
        is_held = (known := self._follower.syncs.get(request.digest)) and part in known.results
        if not is_held and (digest := self._log.result(request.digest, part)):
            with suppress(NotFoundError):
                return await self._store.read(digest)
        sync = await self._sync_for(request)
        await long_poll(
            sync.offered if sync.parts[part].reducer == self._me else sync.changed,
            lambda: part in sync.results or part in sync.failed or sync.kept_until,
        )
        if part not in sync.results:
            raise RefusedError("we have no result for that part")
        return sync.contradictions.get(part, sync.results[part].result).blob

    async def answer_inputs(self, caller: str, request: Request) -> bytes:
        sync = self._follower.syncs.get(request.digest)
        if not self._view.is_validator(caller) or not sync or request.round not in sync.inputs:
            raise RefusedError("a reducer shows validators the inputs of its latest results only")
        return b"".join(each.blob for each in sync.inputs[request.round])

    async def answer_tip(self, caller: str, request: Request) -> bytes:
        return self._log.entries[-1].record.blob if self._log.entries else b""

    async def answer_records(self, caller: str, request: Request) -> bytes:
        ours, count = self._log, min(max(request.round, 1), MAX_RECORDS)
        records = [entry.record for each in (*ours.sealed[-2:], ours.entries) for entry in each]
        for end in range(len(records), 0, -1):
            if records[end - 1].ref.digest == request.digest:
                return b"\0".join(each.blob for each in records[max(end - count, 0) : end])
        raise NotFoundError("that record is not here")

    async def _sync_for(self, request: Request) -> Sync:
        """The caller may have had the record a moment before us."""
        follower = self._follower
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS):
                await follower.opened.wait_for(lambda: request.digest in follower.syncs)
        sync = follower.syncs.get(request.digest)
        if sync is None or request.round >= len(sync.parts):
            raise RefusedError("that sync has no such part")
        return sync
