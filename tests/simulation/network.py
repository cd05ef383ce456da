"""The transport, in memory, with the failures that the real one shows."""

import asyncio

from protocol.base.errors import (
    InvalidError,
    NotFoundError,
    OwnFaultError,
    RefusedError,
    UnavailableError,
)
from protocol.base.interfaces import Address
from protocol.swarm.requests import Kind, parse_request

DIAL_SECONDS = 5
PATIENCE = 30
"""Seconds of silence after which a call is given up."""
QUIET_SECONDS = 400


async def quiet_poll(changed, condition):
    """Stands in for a sync's `long_poll`, whose "not yet" only makes the caller ask again.

    Those repeats would be most of a simulation's cost. `Exchange` notes the silence in their place.
    """
    if not condition():
        try:
            async with asyncio.timeout(QUIET_SECONDS):
                await changed.wait_for(condition)
        except TimeoutError:
            raise NotFoundError("not yet") from None


class Exchange:
    """A call that waits for its answer."""

    def __init__(self, world, caller, remote, is_quiet):
        self.ended = asyncio.get_running_loop().create_future()
        self._world, self._caller, self._remote, self._is_quiet = world, caller, remote, is_quiet
        self._heard_at = world.now

    def end(self, task):
        if not self.ended.done() and self._world.linked(self._caller, self._remote.node):
            self.ended.set_result(True)
        self._is_quiet = False

    def check_silence(self):
        world, remote = self._world, self._remote
        if self._is_quiet and not remote.process.frozen and world.linked(self._caller, remote.node):
            self._heard_at = world.now
        elif world.now - self._heard_at >= PATIENCE - 6 and not self.ended.done():
            self.ended.set_result(False)  # we look once a block, so on average after `PATIENCE`


class SimTransport:
    """One process's. A restart makes a new one, with no connections."""

    def __init__(self, world, node, process):
        self.world, self.node, self.process = world, node, process
        multiaddrs = (f"/ip4/127.0.0.1/tcp/{node.port}",) if node.inbound else ()
        self.address = Address(node.peer_id, multiaddrs)
        self.connected = set()
        self._link = asyncio.Lock()
        self.gate = self.handler = None

    async def serve(self, gate, handler):
        self.gate, self.handler = gate, handler

    async def meet(self, peers):
        pass

    async def call(self, peer, request, limit):
        world, callee = self.world, self.world.by_peer_id.get(peer.peer_id)
        if request[1:2] == bytes([Kind.OFFER]):
            world.signed[self.node.name, parse_request(request)[0].round].add(request[7:39])
            world.event(self.node, "offering")
        remote = await self._connect(peer, callee)
        await asyncio.sleep(self._latency(callee))
        reply = await self._exchange(remote, request)
        if len(reply) > limit:
            raise InvalidError("the reply is too long")
        await asyncio.sleep(self._latency(callee))
        await self._download(len(reply))
        return self._tamper(callee, request, reply)

    async def _download(self, length):
        """Large replies share the caller's link, one after the other."""
        if length > 4096:
            async with self._link:
                await asyncio.sleep(length / self.node.bytes_a_second)

    async def _connect(self, peer, callee):
        if callee and self.node.has(f"has no socket for {callee.name}"):
            raise OwnFaultError("we cannot open a socket: Too many open files")
        if callee is None or callee.process is None or callee is self.node:
            raise UnavailableError("connection refused")
        if not self.world.linked(self.node, callee):
            await asyncio.sleep(DIAL_SECONDS)
            raise UnavailableError("the dial timed out")
        remote = callee.process.transport
        can_dial = bool(peer.multiaddrs) and peer.multiaddrs == remote.address.multiaddrs
        if remote.handler is None or not (can_dial or remote in self.connected):
            raise UnavailableError("connection refused")
        self.connected.add(remote)
        remote.connected.add(self)
        return remote

    async def _exchange(self, remote, request):
        async def answer():
            if len(request) > remote.gate(self.address.peer_id):
                return None
            return await remote.handler(self.address.peer_id, request)

        if remote.process.dead:
            raise UnavailableError("the connection broke")
        is_quiet = request[1:2] in (bytes([Kind.CONTRIBUTION]), bytes([Kind.RESULT]))
        exchange = Exchange(self.world, self.node, remote, is_quiet)
        task, self.world.exchanges[exchange] = remote.process.spawn(answer()), None
        task.add_done_callback(exchange.end)
        try:
            if not await exchange.ended:
                raise UnavailableError("the reply stopped coming")
        finally:
            del self.world.exchanges[exchange]
            task.cancel()
        if task.cancelled() or remote.process.dead:
            raise UnavailableError("the connection broke")
        if task.exception() or task.result() is None:
            raise RefusedError("the peer would not listen")
        return task.result()

    def _tamper(self, callee, request, reply):
        world, is_part = self.world, request[1] == Kind.CONTRIBUTION
        if reply[:1] == b"\0" and len(reply) > 1:
            world.note_blob(reply[1:])
            if is_part and callee.has(f"withholds from {self.node.name}"):
                raise UnavailableError("the connection broke")
            if is_part:
                asked = parse_request(request)[0]
                world.witness.served.add((self.node, asked.digest, asked.round))
            if callee.has("serves wrong bytes"):
                return reply[:-1] + bytes([reply[-1] ^ 1])
            if callee.has("truncates"):
                return reply[: 1 + len(reply) // 2]
        return reply

    def _latency(self, callee):
        slow = self.node.has("slow") or callee.has("slow")
        return self.world.random.uniform(4, 25) if slow else self.world.random.uniform(0.01, 0.3)

    async def publish(self, topic, value, seconds):
        await asyncio.sleep(self._latency(self.node))
        self.world.note_blob(value)
        self.world.dht.setdefault(topic, {})[self.node.address] = value, self.world.now + seconds

    async def lookup(self, topic, hotkeys):
        world = self.world
        await asyncio.sleep(self._latency(self.node))
        entries = world.dht.get(topic, {})
        return {
            hotkey: entries[hotkey][0]
            for hotkey in hotkeys
            if hotkey in entries
            and entries[hotkey][1] > world.now
            and world.same_side(self.node, world.by_address[hotkey])
        }
