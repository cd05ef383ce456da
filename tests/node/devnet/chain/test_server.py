import asyncio
import json

import aiohttp
import bittensor as bt
import pytest

from node.devnet.chain.runtime import SIGNING_PREFIX
from node.devnet.chain.server import MAX_REQUEST_BYTES
from node.devnet.chain.substrate import DevnetSubstrate, register
from node.stores.ledger import Ledger
from protocol.base.errors import RefusedError, UnavailableError
from tests.node.devnet.chain.local_chain import LAG, NETUID, local_chain, until


@pytest.fixture
async def devnet(tmp_path):
    async with local_chain(tmp_path) as chain:
        yield chain


async def post(devnet, path, **body):
    async with aiohttp.request("POST", f"{devnet.url}/{path}", **body) as response:
        return response.status


def submission(devnet, hotkey, signer):
    call = {"function": "Commitments.set_commitment", "netuid": NETUID, "info": {"fields": []}}
    born = devnet.ledger.block_hash(devnet.ledger.head)
    extrinsic = json.dumps(
        {"version": 1, "hotkey": devnet.hotkey(hotkey), "born": born, "salt": "", "call": call}
    )
    signature = devnet.wallet(signer).hotkey.sign(SIGNING_PREFIX + extrinsic.encode())
    return {"extrinsic": extrinsic, "signature": signature.hex(), "wait_for_finalization": False}


async def test_a_held_chain_moves_only_to_finalize_what_is_new(devnet):
    await devnet.join("m")
    chain = await devnet.join("m")
    assert devnet.ledger.head == LAG + 1
    await chain.commit(b"x")
    assert devnet.ledger.head == 2 * (LAG + 1)


async def test_a_running_chain_answers_when_its_blocks_come(devnet):
    running = asyncio.create_task(devnet.server.run(3600))
    joining = asyncio.create_task(devnet.join("m"))
    await until(lambda: devnet.ledger.uid_of(devnet.hotkey("m")) == 0)
    assert devnet.ledger.head == 0
    running.cancel()
    running = asyncio.create_task(devnet.server.run(0.005))
    chain = await joining
    await chain.commit(b"x")
    running.cancel()
    assert Ledger.load(devnet.path.read_bytes()).commitments(devnet.ledger.head)


async def test_stopping_releases_a_caller_that_waits_for_a_block(devnet):
    devnet.ledger.advance(5)
    running = asyncio.create_task(devnet.server.run(3600))
    joining = asyncio.create_task(devnet.join("m"))
    await until(lambda: devnet.ledger.uid_of(devnet.hotkey("m")) == 0)
    await devnet.stop()
    running.cancel()
    with pytest.raises(UnavailableError, match="503"):
        await joining


async def test_only_the_hotkey_can_write_and_each_signature_counts_once(devnet):
    await devnet.join("m")
    assert await post(devnet, "submit", json=submission(devnet, "m", "other")) == 403
    assert not devnet.ledger.commitments(devnet.ledger.head)
    genuine = submission(devnet, "m", "m")
    assert await post(devnet, "submit", json=genuine) == 200
    assert await post(devnet, "submit", json=genuine) == 403
    await devnet.stop()
    await devnet.start(Ledger.load(devnet.path.read_bytes()))
    assert await post(devnet, "submit", json=genuine) == 403


@pytest.mark.parametrize("path", ["read", "submit", "register"])
async def test_malformed_and_oversized_requests_are_refused(devnet, path):
    for data in (b"", b"\xff", b"[]", b'{"hotkey": 1}'):
        assert await post(devnet, path, data=data) == 400
    assert await post(devnet, path, data=bytes(MAX_REQUEST_BYTES + 1)) == 413


@pytest.mark.parametrize("fields", [[{"Raw1": b"x"}] * 4, [{"Raw129": bytes(129)}], [{}]])
async def test_the_server_itself_limits_a_commitments_fields(devnet, fields):
    await devnet.join("m")
    call = bt.calls.Commitments.set_commitment(netuid=NETUID, info={"fields": fields})
    substrate = DevnetSubstrate(devnet.url)
    await substrate.connect()
    result = await substrate.submit(call, devnet.wallet("m").hotkey)
    await substrate.close()
    assert not result.success
    assert "3 raw fields of 128 bytes" in result.message


async def test_registration_needs_an_address_and_an_existing_uid(devnet):
    with pytest.raises(RefusedError, match="hotkey"):
        await register(devnet.url, "nobody", validator=False)
    with pytest.raises(RefusedError, match="no UID -1"):
        await register(devnet.url, devnet.hotkey("m"), validator=False, replace=-1)


async def test_anyone_can_read_the_weights(devnet):
    validator = await devnet.join("v", validator=True)
    await devnet.join("m")
    await validator.set_weights({1: 0.5})
    async with aiohttp.request("GET", f"{devnet.url}/weights") as response:
        assert await response.json() == {"0": {"1": 1.0}}


async def test_the_chain_goes_on_through_a_disk_that_fails_for_a_while(devnet, caplog):
    devnet.path.mkdir()  # nothing can be saved under that name
    ticking = asyncio.create_task(devnet.server.run(0.01))
    await until(lambda: devnet.ledger.head >= 3)
    assert "could not save the devnet's chain" in caplog.text
    devnet.path.rmdir()
    await until(devnet.path.is_file)
    ticking.cancel()
    assert Ledger.load(devnet.path.read_bytes()).head > 3
