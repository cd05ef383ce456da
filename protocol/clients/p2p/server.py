"""Answers the requests of one protocol, within limits that are checked before anything is read."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from hivemind.p2p.p2p_daemon_bindings.datastructures import StreamInfo

from protocol.base.errors import InvalidError
from protocol.base.interfaces import Gate, Handler
from protocol.clients.p2p.tasks import Tasks
from protocol.clients.p2p.wire import GREETING, NO_MEMBER, Activity, Wire, drop

log = logging.getLogger(__name__)

MAX_STREAMS = 512
MAX_CALL_STREAMS = 8192
"""In each of two open syncs, each of 1,024 members waits for a contribution and for a result. As
many again are left for all else."""
MAX_STREAMS_PER_PEER = 80
"""A caller has 32 calls open, and we may not have seen the end of the 32 before them yet."""
REQUEST_SECONDS = 10.0


class Server:
    def __init__(
        self,
        admits: Callable[[str], bool],
        gate: Gate,
        handler: Handler,
        tasks: Tasks,
        activity: Activity,
        patience: float,
        max_streams: int,
    ) -> None:
        self._max_streams = max_streams
        self._admits = admits
        self._gate = gate
        self._handler = handler
        self._tasks = tasks
        self._activity = activity
        self._patience = patience
        self._streams: Counter[str] = Counter()
        self._open = 0

    async def accept(
        self, info: StreamInfo, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        wire = Wire(reader, writer, str(info.peer_id), self._activity, self._patience)
        # hivemind's task is nobody's to cancel; ours ends with the transport.
        serving = self._tasks.start(self._serve(wire))
        serving.add_done_callback(lambda _: drop(writer))

    async def _serve(self, wire: Wire) -> None:
        peer_id = wire.peer_id
        if not self._admits(peer_id):
            wire.writer.write(GREETING.pack(False, NO_MEMBER))
            return
        has_room = self._streams[peer_id] < MAX_STREAMS_PER_PEER and self._open < self._max_streams
        allowance = max(self._gate(peer_id), 0) if has_room else 0
        wire.writer.write(GREETING.pack(has_room, allowance))
        if not allowance:
            return
        self._streams[peer_id] += 1
        self._open += 1
        try:
            with suppress(OSError, EOFError, InvalidError):
                await self._exchange(wire, allowance)
        finally:
            self._streams[peer_id] -= 1
            self._open -= 1
            if not self._streams[peer_id]:
                del self._streams[peer_id]

    async def _exchange(self, wire: Wire, allowance: int) -> None:
        async with asyncio.timeout(min(REQUEST_SECONDS, self._patience)):
            request = await wire.receive(allowance)
        answer = self._tasks.start(self._answer(wire.peer_id, request))
        hang_up = self._tasks.start(_hang_up(wire.reader))
        try:
            await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done() or answer.cancelled() or (reply := answer.result()) is None:
                return
            await wire.send(reply)
            # p2pd may reset a stream that we close, and the caller then loses what it has not read.
            await asyncio.wait([hang_up], timeout=self._patience)
        finally:
            answer.cancel()
            hang_up.cancel()
        wire.writer.close()
        async with asyncio.timeout(self._patience):
            await wire.writer.wait_closed()

    async def _answer(self, peer_id: str, request: bytes) -> bytes | None:
        try:
            return await self._handler(peer_id, request)
        except Exception:
            # Raising would let any peer that finds such a bug stop every node with one request.
            log.exception("A bug kept us from answering %s", peer_id)
            return None


async def _hang_up(reader: asyncio.StreamReader) -> None:
    """Returns when the caller leaves, or sends more than its request."""
    with suppress(OSError):
        await reader.read(1)
