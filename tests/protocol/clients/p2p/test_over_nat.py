import asyncio
import json
import sys
from contextlib import AsyncExitStack

import pytest

from tests.protocol.clients.p2p.peers import until
from tests.rig.netns import Network, lacking

pytestmark = pytest.mark.soak

PEER = """
import asyncio, dataclasses, json, pathlib, sys
from protocol.base.errors import UnavailableError
from protocol.base.interfaces import Address
from tests.protocol.clients.p2p.peers import Peers, ss58

async def zeros(_, request):
    return bytes(int(request))

async def obey(transport, verb, peer, size):
    address = Address(peer["peer_id"], tuple(peer["multiaddrs"]))
    if verb == "call":
        return len(await transport.call(address, b"%d" % size, size))
    await transport.meet([address])
    return len(await transport.lookup("t", [ss58(number) for number in range(256)]))

async def main(folder, number, options):
    peers = Peers(pathlib.Path(folder), None)
    options = {"host": "0.0.0.0", **json.loads(options)}
    async with peers.running(int(number), zeros, **options) as transport:
        await transport.publish("t", b"here", 600)
        print(json.dumps(dataclasses.asdict(transport.address)), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            try:
                print(await obey(transport, *json.loads(line)), flush=True)
            except UnavailableError:
                print("null", flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


class Remote:
    """A peer in another namespace, which takes orders on its input."""

    async def start(self, stack, host, folder, number, **options):
        command = [
            *host.prefix,
            sys.executable,
            "-c",
            PEER,
            folder,
            str(number),
            json.dumps(options),
        ]
        pipe = asyncio.subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        stack.push_async_callback(self._process.wait)
        stack.callback(self._process.stdin.close)
        self.address = json.loads(await self._process.stdout.readline())
        return self

    async def does(self, verb, peer, expected):
        self._process.stdin.write(json.dumps([verb, peer.address, expected]).encode() + b"\n")
        return json.loads(await self._process.stdout.readline()) == expected


async def test_peers_behind_nat_on_a_poor_link_reach_each_other_and_outlast_a_partition(tmp_path):
    if reason := lacking():
        pytest.skip(reason)
    async with AsyncExitStack() as stack:
        network = stack.enter_context(Network())
        hosts = network.host(), network.host_behind_nat({41000: 4001}), network.host_behind_nat()
        network.delay(hosts[2], 100)
        hosts[2].shape(megabits=20)
        hosts[2].lose(2)
        outside = (hosts[1].outside_address, 41000)
        public, mapped, hidden = await asyncio.gather(
            Remote().start(stack, hosts[0], tmp_path, 0, port=4001, patience=5),
            Remote().start(stack, hosts[1], tmp_path, 1, port=4001, announce=outside),
            Remote().start(stack, hosts[2], tmp_path, 2, port=None),
        )
        assert public.address["multiaddrs"] == [
            f"/ip4/{address}/tcp/4001" for address in (hosts[0].address, "127.0.0.1")
        ]
        assert await public.does("call", mapped, 1_000_000)
        await public.does("meet", mapped, 2)
        await until(lambda: hidden.does("meet", public, 3))
        await until(lambda: mapped.does("call", hidden, 1_000_000))

        network.partition([hosts[0]], [hosts[1], hosts[2]])
        for _ in range(2):
            assert not await public.does("call", mapped, 1)
            assert not await public.does("call", hidden, 1)
        network.heal()
        await until(lambda: public.does("call", mapped, 1))
        await until(lambda: public.does("call", hidden, 1))
