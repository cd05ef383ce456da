"""The limits of our own machine, with a full subnet calling."""

import asyncio
import resource
import socket
import time
from contextlib import AsyncExitStack, contextmanager

import pytest
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure

from protocol.base.errors import OwnFaultError
from protocol.clients.p2p.transport import PROTOCOL
from protocol.clients.p2p.wire import GREETING
from tests.protocol.clients.p2p.peers import peers_in, port_of, until

SUBNET = 256


@contextmanager
def open_files(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


async def test_a_peer_raises_the_usual_limit_of_open_files(tmp_path):
    async with peers_in(tmp_path) as peers:
        with open_files(1024):
            await peers.start(1)
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert soft == hard


async def test_running_out_of_files_is_our_own_fault_at_every_step_of_a_call(tmp_path):
    async with peers_in(tmp_path) as peers:
        a, b = await peers.start(1), await peers.start(2)
        with socket.socket() as first, socket.socket() as second:
            free = first.fileno(), second.fileno()
        for limit in free:  # None for the socket to p2pd, and then none for the probe.
            with open_files(limit), pytest.raises(OwnFaultError, match="open files"):
                await a.call(b.address, b"1", 1)
        assert await a.call(b.address, b"1", 1) == b"1"


async def test_the_death_of_our_daemon_is_our_own_fault(tmp_path):
    async with peers_in(tmp_path) as peers:
        a, portless = await peers.start(1), await peers.start(2, port=None)
        await portless.call(a.address, b"1", 1)
        (daemon,) = peers.daemons(1)
        daemon.kill()
        await until(lambda: not daemon.is_running())
        with pytest.raises(OwnFaultError):
            await a.call(portless.address, b"1", 1)
        third = await peers.start(3)
        await until(lambda: third.call(a.address, b"1", 1))
        with pytest.raises(OwnFaultError, match="restarted"):
            await a.call(portless.address, b"1", 1)


async def test_a_full_subnets_calls_wait_while_our_loop_is_held(tmp_path):
    async with peers_in(tmp_path) as peers, AsyncExitStack() as stack:
        a, b = await peers.start(1), await peers.start(2)
        await a.call(b.address, b"1", 1)
        streams = [await stack.enter_async_context(a._dialer.socket()) for _ in range(SUBNET)]
        opening = asyncio.gather(*(stream.open(b.address, PROTOCOL) for stream in streams))
        await asyncio.sleep(0)  # The requests are written, and the two daemons go on alone.
        time.sleep(1)
        await opening
        greetings = [await stream.reader.read(GREETING.size) for stream in streams]
    assert sum(map(bool, greetings)) == SUBNET


async def test_the_daemon_takes_more_connections_than_a_subnet_has_peers(tmp_path):
    """libp2p's default limits would close most of these without a greeting."""
    async with peers_in(tmp_path) as peers:
        port = port_of(await peers.start(1))
        links = [await asyncio.open_connection("127.0.0.1", port) for _ in range(2 * SUBNET)]
        greetings = [await reader.read(100) for reader, _ in links]
        for _, writer in links:
            writer.close()
    assert all(b"/multistream/" in each for each in greetings)


async def test_the_daemon_is_no_relay(tmp_path):
    async with peers_in(tmp_path) as peers:
        a, b = await peers.start(1), await peers.start(2)
        await a.call(b.address, b"1", 1)
        async with a._dialer.socket() as stream:
            with pytest.raises(ControlFailure, match="not supported"):
                await stream.open(b.address, "/libp2p/circuit/relay/0.2.0/hop")
