"""One request on one stream.

1. The server greets: whether it has room, and how many bytes the caller may send (0 refuses).
2. The caller sends its request, and the server its reply, each after an 8-byte length.

With the greeting, a dead connection shows at once instead of looking like a slow handler, and a
long request that would be refused is never sent. A short one need not wait that round trip, and so
may arrive twice if its first stream breaks.
"""

import asyncio
import io
import struct
import time
from dataclasses import dataclass

from protocol.base.errors import InvalidError

GREETING = struct.Struct("!?Q")
NO_MEMBER = 2**64 - 1
"""In place of a greeting's allowance: the run is private, and the caller has no part in it."""

_LENGTH = struct.Struct("!Q")
_SEND_BYTES = 128 << 10
_MAX_PEERS = 4096


class Activity:
    """When bytes last moved to or from each peer. A busy connection is slow, but not dead."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}

    def note(self, peer_id: str) -> None:
        self._last.pop(peer_id, None)
        self._last[peer_id] = time.monotonic()
        if len(self._last) > _MAX_PEERS:
            del self._last[next(iter(self._last))]

    def quiet_seconds(self, peer_id: str) -> float:
        return time.monotonic() - self._last.get(peer_id, float("-inf"))


@dataclass(frozen=True)
class Wire:
    """Raises TimeoutError after `patience` seconds without progress, and EOFError if cut short."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    peer_id: str
    activity: Activity
    patience: float

    async def send(self, message: bytes) -> None:
        view = memoryview(message)
        self.writer.write(_LENGTH.pack(len(view)) + view[:_SEND_BYTES])
        for start in range(_SEND_BYTES, len(view), _SEND_BYTES):
            async with asyncio.timeout(self.patience):
                await self.writer.drain()
            self.activity.note(self.peer_id)
            self.writer.write(view[start : start + _SEND_BYTES])

    async def receive(self, limit: int) -> bytes:
        async with asyncio.timeout(self.patience):
            (length,) = _LENGTH.unpack(await self.reader.readexactly(_LENGTH.size))
        if length > limit:
            raise InvalidError(f"offered {length:,} bytes where at most {limit:,} may come")
        # It grows only as bytes arrive, and hands them over without another copy.
        message = io.BytesIO()
        while missing := length - message.tell():
            async with asyncio.timeout(self.patience):
                piece = await self.reader.read(missing)
            if not piece:
                raise EOFError
            self.activity.note(self.peer_id)
            message.write(piece)
        return message.getvalue()


def drop(writer: asyncio.StreamWriter) -> None:
    """Close now: a plain close would wait for ever on unsent bytes that nobody reads."""
    if writer.transport.get_write_buffer_size():
        writer.transport.abort()
    else:
        writer.close()
