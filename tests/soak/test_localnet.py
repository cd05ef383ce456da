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
ALICE = sp_core.Keypair.create_from_uri("//Alice")
STAKE_RAO = 100 * 10**9

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not URL, reason="needs LOCALNET_URL")]


async def eventually(attempt, accept=bool):
    """The image makes four blocks a second, so a write's era of 8 blocks can end on its way."""
    async with asyncio.timeout(600):
        while True:
            try:
                if accept(result := await attempt()):
                    return result
            except UnavailableError as error:
                print(error)
            await asyncio.sleep(1)


def before_the_subnet():
    admin = bt.calls.AdminUtils
    return [
        admin.sudo_set_network_rate_limit(rate_limit=0),
        admin.sudo_set_tx_rate_limit(tx_rate_limit=0),
        admin.sudo_set_admin_freeze_window(window=0),
        admin.sudo_set_start_call_delay(delay=0),
    ]


def subnet_settings(netuid):
    """Without commit-reveal, whose reveal needs the public drand beacon."""
    admin = bt.calls.AdminUtils
    return [
        admin.sudo_set_commit_reveal_weights_enabled(netuid=netuid, enabled=False),
        admin.sudo_set_weights_set_rate_limit(netuid=netuid, weights_set_rate_limit=0),
        admin.sudo_set_min_allowed_weights(netuid=netuid, min_allowed_weights=1),
        admin.sudo_set_network_registration_allowed(netuid=netuid, registration_allowed=True),
    ]


def opening(netuid, validator, miner):
    """The stake earns the validator its permit at the next epoch."""
    subtensor = bt.calls.SubtensorModule
    return [
        subtensor.burned_register(netuid=netuid, hotkey=miner),
        subtensor.start_call(netuid=netuid),
        subtensor.add_stake(hotkey=validator, netuid=netuid, amount_staked=STAKE_RAO),
    ]


async def new_subnet(client, owner, miner):
    """Made and paid for by Alice, whom a localnet's genesis funds and makes root."""
    assert await client.query(bt.storage.Sudo.Key) == ALICE.ss58_address, "this is no localnet"
    wallet = SimpleNamespace(coldkey=ALICE, coldkeypub=ALICE, hotkey=owner)

    async def submit(calls, as_root=False):
        for call in calls:
            sent = bt.calls.Sudo.sudo(call=await client.compose(call)) if as_root else call
            (await client.submit_call(sent, wallet)).raise_for_failure()

    await submit(before_the_subnet(), as_root=True)
    await submit([bt.calls.SubtensorModule.register_network(hotkey=owner.ss58_address)])
    netuid = max(subnet.netuid for subnet in await client.subnets.all())
    await submit(subnet_settings(netuid), as_root=True)
    await submit(opening(netuid, owner.ss58_address, miner))
    return netuid


async def test_we_read_and_write_what_the_real_runtime_stores(tmp_path):
    async with BittensorChain(URL, 0, None, cache=tmp_path) as root:
        await eventually(root.finalized_block)
    wallet, other = (create_throwaway(tmp_path, "localnet", name) for name in ("owner", "miner"))
    me, miner = wallet.hotkey.ss58_address, other.hotkey.ss58_address

    async with bt.Client(URL, fallback_endpoints=[], archive_endpoints=[]) as client:
        netuid = await new_subnet(client, wallet.hotkey, miner)
        async with BittensorChain(URL, netuid, wallet, cache=tmp_path) as chain:

            async def neurons():
                return await chain.neurons(await chain.finalized_block())

            async def commitments():
                return await chain.commitments(await chain.finalized_block(), [miner, me])

            rules = await chain.rules()
            assert (rules.owner, rules.min_allowed_weights, rules.commit_reveal) == (me, 1, False)

            data = bytes(range(256)) + b"and a third field"
            await eventually(lambda: chain.commit(data), accept=lambda _: True)
            written = await eventually(commitments)
            assert {hotkey: each.data for hotkey, each in written.items()} == {me: data}

            before = await eventually(neurons, accept=lambda found: found[0].permit)
            assert [(n.hotkey, n.owns_subnet) for n in before] == [(me, True), (miner, False)]
            await eventually(lambda: chain.set_weights({1: 1.0}), accept=lambda _: True)
            await eventually(neurons, lambda found: found[0].last_update > before[0].last_update)
        assert await client.query(bt.storage.SubtensorModule.Weights, [netuid, 0]) == [(1, 0xFFFF)]

    stranger = create_throwaway(tmp_path, "localnet", "stranger")
    async with BittensorChain(URL, netuid, stranger, cache=tmp_path) as chain:
        with pytest.raises(RefusedError, match="not registered"):
            await chain.set_weights({0: 1.0})
