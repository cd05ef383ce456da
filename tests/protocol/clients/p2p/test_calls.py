import asyncio
import random

import psutil
import pytest

from protocol.base.errors import InvalidError, RefusedError, UnavailableError
from protocol.base.interfaces import Address
from protocol.clients.p2p.server import MAX_STREAMS_PER_PEER
from protocol.clients.p2p.transport import PROTOCOL
from protocol.clients.p2p.wire import GREETING
from tests.protocol.clients.p2p.peers import peers_in, port_of, until

LARGE = random.Random(0).randbytes(8 << 20)


class Waiting:
    """A handler that never answers b"wait", and counts those that it holds."""

    def __init__(self):
        self.count = 0

    async def __call__(self, _, request):
        if request != b"wait":
            return LARGE if request == b"large" else request
        self.count += 1
        try:
            await asyncio.Future()
        finally:
            self.count -= 1


async def test_replies_of_any_size_arrive_whole_and_the_handler_knows_its_caller(tmp_path):
    async def handler(caller, request):
        return caller.encode() if request == b"who" else request

    async with peers_in(tmp_path) as peers:
        a, b = await peers.start(1), await peers.start(2, handler, lambda _: len(LARGE))
        assert await a.call(b.address, b"who", 100) == a.address.peer_id.encode()
        requests = [b"", LARGE, *(bytes([n]) for n in range(100))]
        assert await asyncio.gather(*(a.call(b.address, r, len(r)) for r in requests)) == requests
        with pytest.raises(InvalidError, match="at most"):
            await a.call(b.address, LARGE, len(LARGE) - 1)


async def test_the_gate_refuses_before_the_handler_sees_anything(tmp_path):
    allowance, handled = 0, []

    async def handler(_, request):
        handled.append(request)
        return b""

    async with peers_in(tmp_path) as peers:
        a, b = await peers.start(1), await peers.start(2, handler, lambda _: allowance)
        with pytest.raises(RefusedError):
            await a.call(b.address, b"", 10)
        allowance = 3
        with pytest.raises(RefusedError):
            await a.call(b.address, b"four", 10)
        await a.call(b.address, b"two", 10)
        async with a._caller._dialer.socket() as stream:
            await stream.open(b.address, PROTOCOL)
            await stream.reader.readexactly(GREETING.size)
            stream.writer.write((4).to_bytes(8, "big") + b"four")
            assert await stream.reader.read() == b""
        assert handled == [b"two"]


async def test_a_short_request_to_a_known_peer_does_not_wait_for_the_greeting(tmp_path):
    async def greet_last(_, reader, writer):
        if not proven.is_set():
            writer.write(GREETING.pack(True, 100))
        framed = await reader.readexactly(8 + 5)
        writer.write((GREETING.pack(True, 100) if proven.is_set() else b"") + framed)
        writer.close()

    proven = asyncio.Event()
    async with peers_in(tmp_path) as peers:
        a, b = await peers.start(1, patience=5), await peers.start(2)
        await b._daemon.handle("/greets-last", greet_last)
        assert await a._caller.call(b.address, "/greets-last", b"first", 5) == b"first"
        proven.set()
        assert await a._caller.call(b.address, "/greets-last", b"again", 5) == b"again"


async def test_calls_that_begin_together_share_a_list_of_connections(tmp_path):
    async with peers_in(tmp_path) as peers:
        a, b = await peers.start(1), await peers.start(2)
        await a.call(b.address, b"", 0)
        before = a._caller._listings
        await asyncio.gather(*(a.call(b.address, b"", 0) for _ in range(30)))
        assert 1 <= a._caller._listings - before < 10


@pytest.mark.soak
async def test_streams_that_send_nothing_are_capped_and_then_dropped(tmp_path):
    async def hold(transport, peer):
        async with transport._caller._dialer.socket() as stream:
            await stream.open(peer, PROTOCOL)
            has_room, _ = GREETING.unpack(await stream.reader.readexactly(GREETING.size))
            await stream.reader.read()
            return has_room

    async with peers_in(tmp_path) as peers:
        a, b = await peers.start(1), await peers.start(2, patience=5)
        await a.call(b.address, b"", 0)
        admitted = await asyncio.gather(
            *(hold(a, b.address) for _ in range(MAX_STREAMS_PER_PEER + 5))
        )
        assert 0 < sum(admitted) <= MAX_STREAMS_PER_PEER
        assert await a.call(b.address, b"again", 5) == b"again"


async def test_a_handlers_bug_is_logged_and_costs_one_call(tmp_path, caplog):
    async def handler(_, request):
        return bytes([10 // len(request)])

    async with peers_in(tmp_path) as peers:
        a, b = await peers.start(1), await peers.start(2, handler)
        with pytest.raises(UnavailableError):
            await a.call(b.address, b"", 1)
        assert await a.call(b.address, b"12345", 1) == b"\2"
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


async def test_cancelled_calls_leak_nothing_on_either_side(tmp_path, caplog):
    waiting = Waiting()
    async with peers_in(tmp_path) as peers:
        a, b = await peers.start(1), await peers.start(2, waiting)
        await a.call(b.address, b"", 0)
        processes = [psutil.Process(), *peers.daemons(1), *peers.daemons(2)]

        def resources():
            return len(asyncio.all_tasks()) + sum(process.num_fds() for process in processes)

        before = resources()
        for turns in range(60):
            calls = [
                asyncio.create_task(a.call(b.address, request, len(LARGE)))
                for request in (b"wait", b"large")
            ]
            await asyncio.sleep(turns / 4000)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
        await until(lambda: not waiting.count and resources() <= before)
    assert not caplog.records


async def test_a_silent_a_frozen_and_a_killed_peer_are_unavailable(tmp_path):
    waiting = Waiting()
    async with peers_in(tmp_path) as peers:
        hasty, patient = await peers.start(1, patience=0.3), await peers.start(2, patience=600)
        b = await peers.start(3, waiting)
        with pytest.raises(UnavailableError, match="silent"):
            await hasty.call(b.address, b"wait", 1)
        await until(lambda: not waiting.count)
        call = asyncio.create_task(patient.call(b.address, b"wait", 1))
        await until(lambda: waiting.count)
        await until(lambda: hasty.call(b.address, b"1", 1))
        daemon = peers.freeze(3)
        with pytest.raises(UnavailableError, match="silent"):
            await hasty.call(b.address, b"", 1)
        daemon.kill()
        with pytest.raises(UnavailableError, match="ended"):
            await call


async def test_an_unusable_address_is_unavailable(tmp_path):
    async with peers_in(tmp_path) as peers:
        a, b, c = [await peers.start(n) for n in range(3)]
        good = b.address
        for address in (
            Address("", good.multiaddrs),
            Address("not base58!", good.multiaddrs),
            Address("1111", good.multiaddrs),
            Address(good.peer_id),
            Address(good.peer_id, ("nonsense", "/ip4/127.0.0.1/tcp/99999", "/unix/tmp/x")),
            Address(good.peer_id, c.address.multiaddrs),
            Address(good.peer_id, (f"/ip6/::ffff:127.0.0.1/tcp/{port_of(c)}",)),
            a.address,
        ):
            with pytest.raises(UnavailableError):
                await a.call(address, b"", 0)
        mixed = Address(good.peer_id, (*c.address.multiaddrs, *good.multiaddrs))
        assert await a.call(mixed, b"1", 1) == b"1"


@pytest.mark.parametrize("same_port", [True, pytest.param(False, marks=pytest.mark.soak)])
async def test_the_first_call_after_a_peers_restart_succeeds(tmp_path, same_port):
    async with peers_in(tmp_path) as peers:
        a = await peers.start(1)
        async with peers.running(2) as b:
            await a.meet([b.address])
            old, port = b.address, port_of(b)
        for _ in range(5):
            with pytest.raises(UnavailableError):
                await a.call(old, b"", 0)
        b = await peers.start(2, port=port if same_port else 0)
        assert b.address.peer_id == old.peer_id
        assert await a.call(b.address, b"1", 1) == b"1"


@pytest.mark.parametrize("called_before", [True, pytest.param(False, marks=pytest.mark.soak)])
async def test_a_half_dead_connection_does_not_hide_a_restarted_peer(tmp_path, called_before):
    async with peers_in(tmp_path) as peers:
        a, former = await peers.start(1), await peers.start(2)
        await (a.call(former.address, b"", 0) if called_before else former.call(a.address, b"", 0))
        peers.freeze(2)
        b = await peers.start(2)
        assert await a.call(b.address, b"1", 1) == b"1"


async def test_a_peer_without_a_port_can_be_called_by_all_even_after_they_restart(tmp_path):
    async with peers_in(tmp_path) as peers:
        hidden, a = await peers.start(1, port=None), await peers.start(2)
        assert hidden.address.multiaddrs == ()
        assert not peers.daemons(1)[0].net_connections("inet")
        async with peers.running(3) as b:
            await b.meet([a.address])
            await hidden.meet([a.address])
            await until(lambda: b.call(hidden.address, b"1", 1))
            port = port_of(b)
        b = await peers.start(3, port=port)
        await until(lambda: b.call(hidden.address, b"1", 1))
