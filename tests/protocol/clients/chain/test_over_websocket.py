"""Our reads and writes through the client's own websocket, codec and signing."""

import json
from contextlib import asynccontextmanager
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

import pytest

from protocol.base.errors import NotSentError, RefusedError
from protocol.base.interfaces import Written
from protocol.clients.chain import BittensorChain
from protocol.clients.chain.websocket import hash_of
from protocol.clients.wallet import address_of, create_throwaway
from tests.node.devnet.chain.local_chain import NETUID, new_ledger
from tests.protocol.clients.chain.rpc_node import codec, rpc_node

MINERS = [address_of(bytes([n]) * 32) for n in (1, 2)]


@asynccontextmanager
async def subnet(folder, **rules):
    wallet = create_throwaway(folder, "test", "validator")
    me, ledger = wallet.hotkey.ss58_address, new_ledger(**rules)
    ledger.register(me, stake=1234.5, permit=True)
    for hotkey in (*MINERS, ledger.rules.owner):
        ledger.register(hotkey)
    ledger.advance(10)
    async with (
        rpc_node(ledger) as node,
        BittensorChain(node.url, NETUID, wallet, cache=folder) as chain,
    ):
        yield node, chain, me


async def test_rules_and_neurons_read_back(tmp_path):
    rules = {"reveal_period": 3, "activity_cutoff": 700, "min_allowed_weights": 2}
    async with subnet(tmp_path, null_consensus=True, **rules) as (node, chain, _):
        # This runtime has no choice of consensus yet.
        assert await chain.rules() == replace(node.ledger.rules, null_consensus=False)
        block = await chain.finalized_block()
        assert block == node.ledger.finalized
        assert await chain.block_hash(block) == node.ledger.block_hash(block)
        assert await chain.neurons(block) == list(node.ledger.neurons(block))


@pytest.mark.parametrize("data", [b"0x41", b"text", bytes(range(256)) + bytes(128)])
async def test_a_commitment_reads_back_byte_for_byte(tmp_path, data):
    async with subnet(tmp_path) as (_, chain, me):
        await chain.commit(data)
        block = await chain.finalized_block()
        assert await chain.commitments(block, [*MINERS, me]) == {me: Written(block, data)}


async def test_a_whole_subnets_commitments_cost_one_request(tmp_path):
    hotkeys = [address_of(n.to_bytes(32)) for n in range(1, 250)]
    async with subnet(tmp_path) as (node, chain, _):
        for hotkey in hotkeys:
            node.ledger.register(hotkey)
            node.ledger.submit_commitment(hotkey, hotkey.encode())
        node.ledger.advance(3)
        block = await chain.finalized_block()
        await chain.neurons(block)
        node.requests.clear()
        written = await chain.commitments(block, hotkeys)
        assert [written[hotkey].data.decode() for hotkey in hotkeys] == hotkeys
        assert node.requests == {"state_queryStorageAt": 1}


async def test_a_write_that_fails_in_its_block_is_refused(tmp_path):
    async with subnet(tmp_path, commitment_quota=100) as (_, chain, _):
        await chain.commit(b"first")
        with pytest.raises(RefusedError):
            await chain.commit(b"over the quota")


@pytest.mark.parametrize("commit_reveal", [False, True])
async def test_weights_are_signed_and_encoded_as_the_runtime_declares(tmp_path, commit_reveal):
    async with subnet(tmp_path, commit_reveal=commit_reveal) as (node, chain, _):
        await chain.set_weights({1: 1.0, 2: 3.0})
        shares = {} if commit_reveal else {0: pytest.approx({1: 0.25, 2: 0.75}, abs=1e-4)}
        assert node.ledger.weights() == shares
        [validator, *_] = await chain.neurons(block := await chain.finalized_block())
        assert validator.last_update == block
        with pytest.raises(RefusedError, match="rate limit"):
            await chain.set_weights({1: 1.0})


async def test_a_write_gets_in_after_another_program_signed_with_the_hotkey(tmp_path):
    async with subnet(tmp_path) as (node, chain, me):
        await chain.commit(b"first")
        node.nonces[me] += 1
        await chain.commit(b"second")
        assert node.ledger.commitments(node.ledger.head)[me].data == b"second"


async def test_a_write_that_loses_the_race_for_its_nonce_is_known_not_to_have_happened(tmp_path):
    async with subnet(tmp_path) as (node, chain, me):
        node.before_submit = lambda: node.nonces.update([me])
        with pytest.raises(NotSentError):
            await chain.commit(b"anchor")
        assert not node.ledger.commitments(node.ledger.head)


def test_a_real_blocks_hash_follows_from_its_header():
    """Polkadot's block 1. Substrate chains share the header's form."""
    header = json.loads((Path(__file__).parent / "polkadot-header.json").read_text())
    assert hash_of(header) == "0xc0096358534ec8d21d01d34b836eed476a1c343f8724fa2153dc0725ad797a90"


@pytest.mark.parametrize("number", [63, 64, 2**14 - 1, 2**14, 8_700_000, 2**30 - 1, 2**30])
def test_a_headers_number_is_hashed_as_the_clients_codec_writes_it(number):
    zero = "00" * 32
    header = dict.fromkeys(("parentHash", "stateRoot", "extrinsicsRoot"), zero)
    encoded = bytes(32) + codec().encode_compact(number) + bytes(65)
    expected = "0x" + blake2b(encoded, digest_size=32).hexdigest()
    assert hash_of(header | {"number": number, "digest": {"logs": []}}) == expected


async def finalize(node, chain, blocks=1):
    node.ledger.advance(blocks)
    await node.push_finalized()
    assert await chain.next_block() == node.ledger.finalized
    return node.ledger.finalized


async def test_the_busiest_validator_asks_less_than_once_in_five_seconds(tmp_path):
    """It reads at every block, anchors in the shortest rounds, and sets weights when it may."""
    rules = {"commit_reveal": True, "commitment_quota": 3100}
    async with subnet(tmp_path, **rules) as (node, chain, me):
        node.ledger.advance(20)
        await chain.next_block()
        node.requests.clear()
        for count in range(100):
            block = await finalize(node, chain)
            assert await chain.block_hash(block) == node.ledger.block_hash(block)
            await chain.commitments(block, [me])
            if count % 10 == 0:
                await chain.neurons(block)
            if count % 24 == 0:
                await chain.commit(b"anchor")
        await chain.set_weights({1: 1.0})
        assert node.requests.total() < 0.2 * 12 * 100, node.requests


async def test_a_blocks_runtime_is_asked_for_only_after_an_upgrade_or_a_gap(tmp_path):
    async with subnet(tmp_path) as (node, chain, me):
        node.upgraded_in, asked = node.ledger.head + 1, []
        await chain.commitments(await chain.next_block(), [me])
        for blocks in (1, 1, 1, 1, 1, 2, 1):
            node.requests.clear()
            await chain.commitments(block := await finalize(node, chain, blocks), [me])
            if node.requests["state_getRuntimeVersion"]:
                asked.append(block)
        assert asked == [node.upgraded_in + 1, node.upgraded_in + 4]


async def test_a_subscription_that_dies_with_its_connection_is_renewed(tmp_path):
    async with subnet(tmp_path) as (node, chain, _):
        await chain.next_block()
        await node.subscribers.popitem()[1].close(code=1011)
        node.ledger.advance(5)
        assert await chain.next_block() == node.ledger.finalized
