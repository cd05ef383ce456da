"""`Transport` over hivemind, on the caller's event loop."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from hivemind.utils.multiaddr import Multiaddr

from protocol.base.errors import OperatorError, UnavailableError
from protocol.base.interfaces import Address, Gate, Handler, Hotkey, Reach
from protocol.clients.p2p.addresses import endpoint_of
from protocol.clients.p2p.caller import Caller
from protocol.clients.p2p.daemon import DAEMON_ERRORS, Daemon
from protocol.clients.p2p.dht import Dht
from protocol.clients.p2p.dialer import Dialer, probe, raw_id
from protocol.clients.p2p.server import MAX_CALL_STREAMS, MAX_STREAMS, Server
from protocol.clients.p2p.tasks import Tasks
from protocol.clients.p2p.wire import Activity

PROTOCOL = "/swarm-node/call/1"


class HivemindTransport:
    """Made by `open_transport`. A handler is cancelled when its caller hangs up."""

    def __init__(
        self,
        hotkey: Hotkey,
        daemon: Daemon,
        tasks: Tasks,
        patience: float,
        admits: Callable[[str], bool],
    ) -> None:
        self._admits = admits
        self._daemon = daemon
        self._tasks = tasks
        self._patience = patience
        self._activity = Activity()
        self._dialer = dialer = Dialer(daemon, tasks)
        self._caller = Caller(dialer, self._activity, patience, admits)
        self._dht = Dht(hotkey, daemon.address, self._caller, dialer, tasks)

    @property
    def address(self) -> Address:
        return self._daemon.address

    async def start(self) -> None:
        self._tasks.start(self._daemon.keep_running())
        await self._dht.start(self._listen)

    async def serve(self, gate: Gate, handler: Handler) -> None:
        await self._listen(PROTOCOL, gate, handler)

    async def meet(self, peers: Sequence[Address]) -> None:
        await self._dht.meet(peers)

    async def call(self, peer: Address, request: bytes, limit: int) -> bytes:
        return await self._caller.call(peer, PROTOCOL, request, limit)

    async def publish(self, topic: str, value: bytes, seconds: float) -> None:
        await self._dht.publish(topic, value, seconds)

    async def lookup(self, topic: str, hotkeys: Collection[str]) -> Mapping[str, bytes]:
        return await self._dht.lookup(topic, hotkeys)

    async def origin(self, peer_id: str) -> str:
        try:
            async with self._dialer.socket() as socket:
                ends = (await socket.connections()).get(raw_id(Address(peer_id)), ())
        except DAEMON_ERRORS as error:
            raise UnavailableError("our p2pd does not answer") from error
        endpoints = (endpoint_of(str(Multiaddr(end))) for end in ends)
        hosts = {endpoint[0] for endpoint in endpoints if endpoint}
        if len(hosts) != 1:
            raise UnavailableError(f"the peer is connected from {len(hosts)} addresses")
        return hosts.pop()

    async def check_port(self, peer_id: str, ip: str, port: int) -> Reach:
        """Our own p2pd would reuse the connection that the peer has opened to us, and a failed dial
        would start its back-off. So a second daemon, which lives for this one dial, shakes hands.
        """
        if await probe(ip, port) is None:
            return Reach.NOTHING
        with tempfile.TemporaryDirectory() as folder:
            scout = Daemon(Path(folder, "identity"), "127.0.0.1", None, None)
            try:
                await scout.start()
            except OperatorError as error:
                raise UnavailableError("we cannot start a second p2pd") from error
            try:
                shook_hands = await Dialer(scout, self._tasks).dial_at(Address(peer_id), ip, port)
            finally:
                await asyncio.shield(scout.stop())
        return Reach.SAME_PEER if shook_hands else Reach.OTHER

    async def _listen(self, protocol: str, gate: Gate, handler: Handler) -> None:
        most = MAX_CALL_STREAMS if protocol == PROTOCOL else MAX_STREAMS
        server = Server(
            self._admits, gate, handler, self._tasks, self._activity, self._patience, most
        )
        await self._daemon.handle(protocol, server.accept)


@asynccontextmanager
async def open_transport(
    hotkey: Hotkey,
    identity: Path,
    *,
    host: str = "127.0.0.1",
    port: int | None = 0,
    announce: tuple[str, int] | None = None,
    patience: float = 30.0,
    admits: Callable[[str], bool] = lambda peer_id: True,
) -> AsyncIterator[HivemindTransport]:
    """Run a peer for the length of the block.

    `port` 0 takes any free port, and None opens no inbound port. `announce` is the outside host
    and port that lead to it. A stream is given up after `patience` seconds without progress.
    Nothing is asked of a peer id, or answered to one, unless `admits` says so, not even in the DHT.
    If p2pd dies and cannot be restarted, the block is interrupted with an `OperatorError`.
    """
    daemon = Daemon(identity, host, port, announce)
    await daemon.start()
    tasks = Tasks()
    try:
        async with tasks.supervised():
            transport = HivemindTransport(hotkey, daemon, tasks, patience, admits)
            await transport.start()
            yield transport
    finally:
        await daemon.stop()
