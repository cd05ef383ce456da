"""Sends requests to peers, and replaces connections that went stale when a peer restarted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from weakref import WeakValueDictionary

from protocol.base.errors import RefusedError, UnavailableError
from protocol.base.interfaces import Address
from protocol.clients.p2p.daemon import DAEMON_ERRORS
from protocol.clients.p2p.dialer import Dialer, Stream, raw_id
from protocol.clients.p2p.wire import GREETING, NO_MEMBER, Activity, Wire

MAX_CALLS_PER_PEER = 32
"""Further calls wait their turn. A server takes more, as it learns of a cancelled call late."""

_GREETING_SECONDS = 10.0
_DOUBT_SECONDS = 1.5
_MAX_PEERS = 4096
_EARLY_BYTES = 256
"""A request this short does not wait for the greeting, on a route that has worked before."""

_Route = tuple[tuple[str, ...], tuple[bytes, ...]]
"""Where a peer says that it is, and the far ends of our connections to it."""


class _StaleConnectionError(Exception):
    """A connection that was there before this call gave no greeting; a new one may."""


class Caller:
    def __init__(
        self, dialer: Dialer, activity: Activity, patience: float, admits: Callable[[str], bool]
    ) -> None:
        self._admits = admits
        self._dialer = dialer
        self._activity = activity
        self._patience = patience
        self._proven: dict[str, _Route] = {}
        self._connections: dict[bytes, tuple[bytes, ...]] = {}
        self._listings = self._listed = 0
        """How often we have asked p2pd for its connections, and which answer those are."""
        self._listing = asyncio.Lock()
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Semaphore] = WeakValueDictionary()

    async def call(self, peer: Address, protocol: str, request: bytes, limit: int) -> bytes:
        if not self._admits(peer.peer_id):
            raise RefusedError("the peer is no member of this private run, or only just")
        turn = asyncio.Semaphore(MAX_CALLS_PER_PEER)
        try:
            async with self._turns.setdefault((peer.peer_id, protocol), turn):
                with suppress(_StaleConnectionError):
                    return await self._attempt(peer, protocol, request, limit, last=False)
                return await self._attempt(peer, protocol, request, limit, last=True)
        except TimeoutError:
            raise UnavailableError("the peer fell silent") from None
        except DAEMON_ERRORS as error:
            raise UnavailableError("the stream ended before the whole reply came") from error

    async def _attempt(
        self, peer: Address, protocol: str, request: bytes, limit: int, *, last: bool
    ) -> bytes:
        async with self._dialer.socket() as stream:
            wire = Wire(stream.reader, stream.writer, peer.peer_id, self._activity, self._patience)
            early = partial(wire.send, request) if len(request) <= _EARLY_BYTES else None
            has_room, allowance, is_sent = await self._reach(stream, peer, protocol, early, last)
            if allowance == NO_MEMBER:
                raise RefusedError("the peer's run is private, and it does not know us as a member")
            if not has_room:
                raise UnavailableError("the peer is busy")
            if not allowance:
                raise RefusedError("the peer takes no requests from us now")
            if len(request) > allowance:
                raise RefusedError(f"the peer takes at most {allowance:,} bytes from us now")
            if not is_sent:
                await wire.send(request)
            return await wire.receive(limit)

    async def _reach(
        self,
        stream: Stream,
        peer: Address,
        protocol: str,
        early: Callable[[], Awaitable[None]] | None,
        last: bool,
    ) -> tuple[bool, int, bool]:
        """Open the stream, connecting first if need be. Returns the greeting, and whether we have
        sent the request `early`. A refusal may then be lost to a reset, so the last try waits."""
        ends = await self._ends(stream, peer)
        if not ends:
            await self._dialer.connect(peer)
            ends, last = await self._ends(stream, peer), True
        route = (peer.multiaddrs, ends)
        # A restart shows as a new address or a second connection. On a route that has worked,
        # silence is far more often a busy peer, whose other streams a disconnection would break.
        replaceable = bool(peer.multiaddrs) or len(ends) > 1
        is_proven = self._proven.get(peer.peer_id) == route
        doubtful = replaceable and not last and not is_proven
        early = early if is_proven and not last else None
        seconds = min(_DOUBT_SECONDS if doubtful else _GREETING_SECONDS, self._patience)
        try:
            async with self._unless_quiet(peer, seconds):
                await stream.open(peer, protocol)
                if early:
                    await early()
                has_room, allowance = GREETING.unpack(
                    await stream.reader.readexactly(GREETING.size)
                )
        except TimeoutError:
            if replaceable and self._activity.quiet_seconds(peer.peer_id) >= seconds:
                await self._dialer.disconnect(peer)
            if not doubtful:
                raise
            raise _StaleConnectionError from None
        except DAEMON_ERRORS as error:
            if last:
                raise UnavailableError("the peer is not serving") from error
            raise _StaleConnectionError from error
        self._prove(peer, route)
        return has_room, allowance, early is not None

    async def _ends(self, stream: Stream, peer: Address) -> tuple[bytes, ...]:
        """The remote addresses of our connections to a peer.

        p2pd can only list all connections, and a sync calls every member at once. So concurrent
        calls share any listing that was requested after they began.
        """
        before = self._listings
        async with asyncio.timeout(_GREETING_SECONDS), self._listing:
            if self._listed <= before:
                self._listings += 1
                self._connections = await stream.connections()
                self._listed = self._listings
        return self._connections.get(raw_id(peer), ())

    def _prove(self, peer: Address, route: _Route) -> None:
        self._activity.note(peer.peer_id)
        self._proven.pop(peer.peer_id, None)
        self._proven[peer.peer_id] = route
        if len(self._proven) > _MAX_PEERS:
            del self._proven[next(iter(self._proven))]

    @asynccontextmanager
    async def _unless_quiet(self, peer: Address, seconds: float) -> AsyncIterator[None]:
        """Time out after `seconds`; but while other streams move, only when our patience ends."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            left = seconds - self._activity.quiet_seconds(peer.peer_id)
            if left > 0:
                timer = loop.call_later(left, check)
            elif not timeout.expired():
                timeout.reschedule(loop.time())

        async with asyncio.timeout(self._patience) as timeout:
            timer = loop.call_later(seconds, check)
            try:
                yield
            finally:
                timer.cancel()
