"""Our chain client against the real runtime: upstream's localnet image, at LOCALNET_URL."""

import asyncio
import os
from types import SimpleNamespace

import bittensor as bt
import pytest
from bittensor import sp_core

from protocol.base.errors import RefusedError, UnavailableError
from protocol.clients.chain import BittensorChain
from protocol.clients.wallet import create_throwaway

URL = os.environ.get("LOCALNET_URL", "")

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not URL, reason="needs LOCALNET_URL")]


async def eventually(attempt):
    """The first answer that is neither a failure nor empty."""
    async with asyncio.timeout(600):
        while True:
            try:
                if result := await attempt():
                    return result
            except UnavailableError as error:
                print(error)
            await asyncio.sleep(1)


async def new_subnet(hotkey):
    """Paid for by Alice, whom a localnet's genesis funds."""
    alice = sp_core.Keypair.create_from_uri("//Alice")
    wallet = SimpleNamespace(coldkey=alice, coldkeypub=alice, hotkey=hotkey)
    async with bt.Client(URL, fallback_endpoints=[], archive_endpoints=[]) as client:
        result = await client.execute(bt.RegisterSubnet(), wallet)
        result.raise_for_failure()
        return result.data["netuid"]


async def test_we_read_and_write_what_the_real_runtime_stores(tmp_path):
    async with BittensorChain(URL, 0, None, cache=tmp_path) as root:
        await eventually(root.finalized_block)
    wallet = create_throwaway(tmp_path, "localnet", "owner")
    me, netuid = wallet.hotkey.ss58_address, await new_subnet(wallet.hotkey)

    async with BittensorChain(URL, netuid, wallet, cache=tmp_path) as chain:
        assert (await chain.rules()).owner == me

        async def commitment():
            return (await chain.commitments(await chain.finalized_block(), [me])).get(me)

        data = bytes(range(256)) + b"and a third field"
        await chain.commit(data)
        written = await eventually(commitment)
        assert written.data == data
        assert [(each.uid, each.hotkey) for each in await chain.neurons(written.block)] == [(0, me)]

    stranger = create_throwaway(tmp_path, "localnet", "stranger")
    async with BittensorChain(URL, netuid, stranger, cache=tmp_path) as chain:
        with pytest.raises(RefusedError, match="not registered"):
            await chain.set_weights({0: 1.0})
