"""`Transport` over hivemind, on the caller's event loop."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from protocol.base.interfaces import Address, Gate, Handler, Hotkey, Reach
from protocol.clients.p2p import port_check
from protocol.clients.p2p.caller import Caller
from protocol.clients.p2p.daemon import Daemon
from protocol.clients.p2p.dht import Dht
from protocol.clients.p2p.dialer import Dialer
from protocol.clients.p2p.server import Server
from protocol.clients.p2p.tasks import Tasks
from protocol.clients.p2p.wire import Activity

PROTOCOL = "/swarm-node/call/1"


class HivemindTransport:
    """Made by `open_transport`. A handler is cancelled when its caller hangs up."""

    def __init__(self, hotkey: Hotkey, daemon: Daemon, tasks: Tasks, patience: float) -> None:
        self._daemon = daemon
        self._tasks = tasks
        self._patience = patience
        self._activity = Activity()
        self._dialer = dialer = Dialer(daemon, tasks)
        self._caller = Caller(dialer, self._activity, patience)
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
        return await port_check.origin(self._dialer, peer_id)

    async def check_port(self, peer_id: str, ip: str, port: int) -> Reach:
        return await port_check.check_port(self._tasks, peer_id, ip, port)

    async def _listen(self, protocol: str, gate: Gate, handler: Handler) -> None:
        server = Server(gate, handler, self._tasks, self._activity, self._patience)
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
) -> AsyncIterator[HivemindTransport]:
    """Run a peer for the length of the block.

    `port` 0 takes any free port, and None opens no inbound port. `announce` is the outside host
    and port that lead to it. A stream is given up after `patience` seconds without progress.
    If p2pd dies and cannot be restarted, the block is interrupted with an `OperatorError`.
    """
    daemon = Daemon(identity, host, port, announce)
    await daemon.start()
    tasks = Tasks()
    try:
        async with tasks.supervised():
            transport = HivemindTransport(hotkey, daemon, tasks, patience)
            await transport.start()
            yield transport
    finally:
        await daemon.stop()
