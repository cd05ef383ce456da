"""Opens streams to peers, in such a way that a peer that comes back is reachable at once.

After a failed dial libp2p leaves that address alone for 5 seconds to 5 minutes, and p2pd cannot be
told otherwise. So it is never allowed to fail: we ask for a stream only over a connection that
exists, and for a connection only to a port that has just answered us.

The requests to p2pd are written here because hivemind's wrappers take no timeout, and leave their
socket open when they are cancelled.
"""

import asyncio
import io
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address

from google.protobuf.proto import serialize_length_prefixed
from hivemind.p2p import PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import raise_if_failed, read_pbmsg_safe
from hivemind.proto.p2pd_pb2 import (
    ConnectRequest,
    DisconnectRequest,
    Request,
    Response,
    StreamOpenRequest,
)
from hivemind.utils.multiaddr import Multiaddr

from protocol.base.errors import OwnFaultError, UnavailableError, is_exhaustion
from protocol.base.interfaces import Address
from protocol.base.tasks import cancel
from protocol.clients.p2p import addresses
from protocol.clients.p2p.daemon import DAEMON_ERRORS, Daemon
from protocol.clients.p2p.tasks import Tasks
from protocol.clients.p2p.wire import drop

_READ_BUFFER_BYTES = 1 << 20
_MAX_PEER_ID_CHARS = 64
_PROBE_SECONDS = 5
# Just under libp2p's own limits of 5 and 15 seconds: a dial that we give up is no failure to it.
_NEAR_DIAL_SECONDS = 4
_FAR_DIAL_SECONDS = 14
_OPEN_SECONDS = 15
_CALL_BACK_SECONDS = 150
"""A peer with no inbound port connects to each validator every ten blocks."""


@dataclass(frozen=True)
class Stream:
    """A socket to p2pd. It takes requests until one opens a stream, and then it is that stream."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def open(self, peer: Address, protocol: str) -> None:
        wanted = StreamOpenRequest(peer=raw_id(peer), proto=[protocol], timeout=_OPEN_SECONDS)
        await self.ask(Request(type=Request.STREAM_OPEN, streamOpen=wanted))

    async def connections(self) -> dict[bytes, tuple[bytes, ...]]:
        """The far end of each open connection, by raw peer id."""
        found: dict[bytes, tuple[bytes, ...]] = {}
        for each in (await self.ask(Request(type=Request.LIST_PEERS))).peers:
            found[each.id] = (*found.get(each.id, ()), *each.addrs)
        return found

    async def ask(self, request: Request) -> Response:
        framed = io.BytesIO()
        serialize_length_prefixed(request, framed)
        self.writer.write(framed.getvalue())
        response = Response()
        await read_pbmsg_safe(self.reader, response)
        raise_if_failed(response)
        return response


class Dialer:
    def __init__(self, daemon: Daemon, tasks: Tasks) -> None:
        self._daemon = daemon
        self._tasks = tasks
        self._dials: dict[Address, asyncio.Task[bool | OwnFaultError]] = {}

    @asynccontextmanager
    async def socket(self) -> AsyncIterator[Stream]:
        path = self._daemon.control_socket
        try:
            stream = Stream(*await asyncio.open_unix_connection(path, limit=_READ_BUFFER_BYTES))
        except OSError as error:
            raise OwnFaultError(f"we cannot reach our own p2pd: {error.strerror}") from error
        try:
            yield stream
        finally:
            drop(stream.writer)

    async def connect(self, peer: Address) -> None:
        if not peer.multiaddrs:
            if time.monotonic() < self._daemon.died_at + _CALL_BACK_SECONDS:
                raise OwnFaultError("our p2pd has just restarted, and lost its connections")
            raise UnavailableError("the peer has no inbound port, and is not connected to us")
        if peer not in self._dials:
            self._dials[peer] = self._tasks.start(self._dial(peer))
        outcome = await asyncio.shield(self._dials[peer])
        if isinstance(outcome, OwnFaultError):
            raise outcome
        if not outcome:
            raise UnavailableError("the peer does not answer at any of its addresses")

    async def disconnect(self, peer: Address) -> None:
        async with self.socket() as socket:
            unwanted = DisconnectRequest(peer=raw_id(peer))
            await socket.ask(Request(type=Request.DISCONNECT, disconnect=unwanted))

    async def _dial(self, peer: Address) -> bool | OwnFaultError:
        """The error is returned, since a task that raises would stop the transport."""
        endpoints = map(addresses.endpoint_of, peer.multiaddrs[: addresses.MAX_MULTIADDRS])
        probes = [asyncio.create_task(probe(*endpoint)) for endpoint in endpoints if endpoint]
        try:
            for first in asyncio.as_completed(probes):
                if (answered := await first) and await self.dial_at(peer, *answered):
                    return True
            return False
        except OwnFaultError as error:
            return error
        finally:
            del self._dials[peer]
            await cancel(*probes)

    async def dial_at(self, peer: Address, ip: str, port: int) -> bool:
        seconds = _FAR_DIAL_SECONDS if ip_address(ip).is_global else _NEAR_DIAL_SECONDS
        multiaddr = Multiaddr(addresses.multiaddr_of(ip, port)).to_bytes()
        wanted = ConnectRequest(peer=raw_id(peer), addrs=[multiaddr], timeout=seconds)
        with suppress(*DAEMON_ERRORS):
            async with asyncio.timeout(seconds + 1), self.socket() as socket:
                await socket.ask(Request(type=Request.CONNECT, connect=wanted))
                return True
        return False


def raw_id(peer: Address) -> bytes:
    if 0 < len(peer.peer_id) <= _MAX_PEER_ID_CHARS:
        with suppress(ValueError):
            return bytes(PeerID.from_base58(peer.peer_id).to_bytes())
    raise UnavailableError("the peer's id is malformed")


async def probe(host: str, port: int) -> tuple[str, int] | None:
    """The IP address and port, if something accepts connections there."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            transport, _ = await loop.create_connection(asyncio.Protocol, host, port)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and is_exhaustion(error):
            raise OwnFaultError(f"we cannot open a socket: {error.strerror}") from error
        return None
    far_end = transport.get_extra_info("peername")
    transport.close()
    return (far_end[0], port) if far_end else None
