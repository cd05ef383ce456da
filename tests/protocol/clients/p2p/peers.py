"""Real peers on loopback, for this folder's tests."""

import asyncio
import socket
import time
from contextlib import AsyncExitStack, asynccontextmanager

import psutil
from bittensor import sp_core

from protocol.base.errors import UnavailableError
from protocol.clients.p2p import open_transport


def hotkey(number):
    return sp_core.Keypair.create_from_seed(number.to_bytes(32, "big"))


def ss58(number):
    return hotkey(number).ss58_address


async def echo(_, request):
    return request


class Peers:
    """Peer number n always has the same hotkey and identity."""

    def __init__(self, folder, stack):
        self.folder = folder
        self._stack = stack

    @asynccontextmanager
    async def running(self, number, handler=echo, gate=lambda _: 1 << 20, **options):
        async with open_transport(hotkey(number), self.identity(number), **options) as transport:
            await transport.serve(gate, handler)
            yield transport

    async def start(self, number, *args, **options):
        return await self._stack.enter_async_context(self.running(number, *args, **options))

    def identity(self, number):
        return self.folder / f"{number}.key"

    def daemons(self, number):
        """The p2pd processes under this test that have the peer's identity."""
        found = []
        for child in psutil.Process().children(recursive=True):
            if f"-id={self.identity(number)}" in (child.as_dict(["cmdline"])["cmdline"] or ()):
                found.append(child)
        return found

    def freeze(self, number):
        (daemon,) = self.daemons(number)
        daemon.suspend()
        # A signal reaches the threads one by one, and the others go on serving meanwhile.
        while any(psutil.Process(t.id).status() != psutil.STATUS_STOPPED for t in daemon.threads()):
            time.sleep(0.001)
        self._stack.callback(lambda: daemon.is_running() and daemon.resume())
        return daemon


@asynccontextmanager
async def peers_in(folder):
    async with asyncio.timeout(120), AsyncExitStack() as stack:
        yield Peers(folder, stack)


async def until(condition):
    """Poll a plain or async condition; one that is unavailable is not yet true."""
    async with asyncio.timeout(30):
        while True:
            try:
                result = condition()
                if await result if asyncio.iscoroutine(result) else result:
                    return
            except UnavailableError:
                pass
            await asyncio.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def port_of(transport):
    return int(transport.address.multiaddrs[0].rsplit("/", 1)[1])
