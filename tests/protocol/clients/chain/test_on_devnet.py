"""The real bittensor client, against the devnet's server and against broken websockets."""

import asyncio
import gc
from contextlib import asynccontextmanager

import psutil
import pytest
from aiohttp import web

from node.devnet.chain.server import Fault
from node.stores.ledger import KEPT_BLOCKS, Ledger
from protocol.base.errors import NotSentError, OperatorError, RefusedError, UnavailableError
from protocol.base.interfaces import Neuron, Written
from protocol.clients.chain import WEIGHTS_VERSION, BittensorChain, check_network
from tests.node.devnet.chain.local_chain import LAG, RULES, local_chain, until


@pytest.fixture
async def devnet(tmp_path):
    async with local_chain(tmp_path) as chain:
        yield chain


def resources():
    sockets = psutil.Process().net_connections("tcp")
    return {socket.laddr for socket in sockets} | asyncio.all_tasks()


@asynccontextmanager
async def leaking_nothing():
    gc.disable()  # The collector would close what was leaked.
    try:
        before = resources()
        yield
        await until(lambda: resources() <= before)
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["finney", "test", "local", "ws://127.0.0.1:1", "wss://[::1]"])
def test_known_networks_are_accepted(name):
    assert check_network(name) is None


@pytest.mark.parametrize("name", ["", "main", "devnet", "http://a", "ws://", "ws://a:b", "ws://["])
def test_other_networks_are_the_operators_mistake(name):
    with pytest.raises(OperatorError, match="use finney, test, local"):
        check_network(name)


async def test_rules_and_neurons_are_the_ledgers(devnet):
    chain = await devnet.join("v", validator=True)
    await devnet.join("m")
    assert await chain.rules() == RULES
    assert await chain.finalized_block() == devnet.ledger.head - LAG
    assert await chain.neurons(await chain.finalized_block()) == [
        Neuron(0, devnet.hotkey("v"), 0, 10_000.0, True),
        Neuron(1, devnet.hotkey("m"), LAG + 1, 0.0, False, last_update=LAG + 1),
    ]


async def test_a_missing_subnet_or_wallet_is_the_operators_mistake(devnet):
    with pytest.raises(OperatorError, match="no subnet 8"):
        await (await devnet.client(netuid=8)).neurons(0)
    with pytest.raises(OperatorError, match="no subnet 65536"):
        await devnet.client(netuid=65536)
    with pytest.raises(OperatorError, match="--wallet"):
        await (await devnet.client()).commit(b"x")


@pytest.mark.parametrize("data", [b"", b"0x41", b"\xff" * 128, bytes(129), bytes(range(192)) * 2])
async def test_a_commitment_reads_back_byte_for_byte(devnet, data):
    chain = await devnet.join("m")
    await chain.commit(data)
    block = await chain.finalized_block()
    asked = [devnet.hotkey("silent"), devnet.hotkey("m")]
    assert await chain.commitments(block, asked) == {devnet.hotkey("m"): Written(block, data)}


async def test_reads_show_the_block_that_was_asked_for(devnet):
    chain = await devnet.join("old")
    await chain.commit(b"first")
    await chain.commit(b"second")
    second = await chain.finalized_block()
    await devnet.join("new", replace=0)
    now, old = await chain.finalized_block(), devnet.hotkey("old")
    assert (await chain.commitments(second - 1, [old]))[old].data == b"first"
    assert (await chain.commitments(second, [old]))[old] == Written(second, b"second")
    assert await chain.commitments(now, [old]) == {}
    assert (await chain.neurons(second))[0].hotkey == old
    assert (await chain.neurons(now))[0].hotkey == devnet.hotkey("new")


async def test_blocks_to_come_and_pruned_state_are_unavailable(devnet):
    chain = await devnet.client()
    devnet.ledger.advance(KEPT_BLOCKS)
    for read, block in [
        (chain.neurons, 0),
        (chain.block_hash, 999),
        (lambda block: chain.commitments(block, ["any"]), -1),
    ]:
        with pytest.raises(UnavailableError) as raised:
            await read(block)
        assert not isinstance(raised.value, RefusedError)
    assert await chain.block_hash(0) == devnet.ledger.block_hash(0)


async def test_only_finalized_hashes_are_remembered(devnet):
    chain = await devnet.client()
    devnet.ledger.advance(10)
    final = await chain.finalized_block()
    await chain.block_hash(final)
    await chain.block_hash(final + 1)
    devnet.server.inject(Fault.ERROR)
    assert await chain.block_hash(final) == devnet.ledger.block_hash(final)
    with pytest.raises(UnavailableError):
        await chain.block_hash(final + 1)


async def test_odd_commitments_do_not_spoil_the_rest(devnet):
    odd = [
        "ResetBondsFlag",
        {"BigRaw": "abcd"},
        {"Sha256": "0x" + "00" * 32},
        {"TimelockEncrypted": {"encrypted": "0x00", "reveal_round": 1}},
        {"Raw2": "0xzz"},
        {},
        None,
    ]
    fields = {"good": [{"Raw0": []}, {"Raw2": "0x6869"}]}
    fields |= {str(field): [{"Raw1": "0x00"}, field] for field in odd}
    rows = {key: {"block": 3, "info": {"fields": value}} for key, value in fields.items()}
    devnet.server.runtime.storage_batch = lambda *_: [None, *rows.values()]
    read = await (await devnet.client()).commitments(0, ["empty", *rows])
    assert read == {"good": Written(3, b"hi")}


async def test_commitments_need_registration_room_and_quota(devnet):
    with pytest.raises(RefusedError, match="not registered"):
        await (await devnet.client("stranger")).commit(b"x")
    chain = await devnet.join("m")
    with pytest.raises(RefusedError, match="384 bytes"):
        await chain.commit(bytes(385))
    for _ in range(10):
        await chain.commit(b"x")
    with pytest.raises(RefusedError, match=r"quota .* until block 100"):
        await chain.commit(b"x")


async def test_weights_arrive_as_shares(devnet):
    chain = await devnet.join("v", validator=True)
    await devnet.join("a")
    await devnet.join("b")
    await chain.set_weights({2: 3.0, 1: 1.0, 0: 0.0})
    assert devnet.ledger.weights() == {0: pytest.approx({1: 0.25, 2: 0.75}, abs=1e-4)}


@pytest.mark.parametrize("commit_reveal", [False, True])
async def test_weights_are_refused_aloud(tmp_path, commit_reveal):
    async with local_chain(tmp_path, commit_reveal=commit_reveal) as devnet:
        validator = await devnet.join("v", validator=True)
        for chain, weights, reason in [
            (await devnet.client("stranger"), {0: 1.0}, "not registered"),
            (await devnet.join("m"), {0: 1.0}, "no validator permit"),
            (validator, {9: 1.0}, "UID 9 does not exist"),
            (validator, {1: 0.0}, "not all zero"),
            (validator, {1: float("nan")}, "finite"),
        ]:
            with pytest.raises(RefusedError, match=reason):
                await chain.set_weights(weights)
        devnet.server.runtime.weights_version = WEIGHTS_VERSION + 1
        with pytest.raises(RefusedError, match="upgrade"):
            await validator.set_weights({1: 1.0})
        devnet.server.runtime.weights_version = WEIGHTS_VERSION
        await validator.set_weights({1: 1.0})
        with pytest.raises(RefusedError, match="rate limit"):
            await validator.set_weights({1: 1.0})
        devnet.ledger.advance(RULES.weights_rate_limit)
        await validator.set_weights({1: 1.0})
        assert devnet.ledger.weights_set_at(0) == devnet.ledger.finalized
        assert devnet.ledger.weights() == ({} if commit_reveal else {0: {1: 1.0}})


@pytest.mark.parametrize("fault", [Fault.ERROR, Fault.HANG, Fault.THROTTLE])
async def test_a_fault_is_unavailability_and_leaks_nothing(devnet, fault):
    async with leaking_nothing(), await devnet.client("m", timeout=0.05) as chain:
        devnet.server.inject(fault)
        for _ in range(2):
            calls = [chain.finalized_block(), chain.neurons(0), chain.rules(), chain.commit(b"x")]
            errors = await asyncio.gather(*calls, return_exceptions=True)
            assert [type(error) for error in errors] == [UnavailableError] * 3 + [NotSentError]
        devnet.server.inject(None)
        async with asyncio.timeout(20):
            while isinstance(
                (await asyncio.gather(chain.rules(), return_exceptions=True))[0], UnavailableError
            ):
                pass


@pytest.mark.parametrize("fault", [Fault.ERROR, Fault.HANG, Fault.THROTTLE])
async def test_a_fault_ends_a_subscription_and_leaks_nothing(devnet, fault):
    async with leaking_nothing(), await devnet.client(timeout=0.5) as chain:
        devnet.ledger.advance(10)
        assert await chain.next_block() == 10 - LAG
        devnet.server.inject(fault)
        with pytest.raises(UnavailableError):
            await chain.next_block()
        devnet.server.inject(None)
        devnet.server.tick()
        assert await chain.next_block() == 11 - LAG


async def test_after_a_freeze_the_next_block_is_the_latest_and_not_the_backlog(tmp_path):
    async with local_chain(tmp_path, block_seconds=0.02) as devnet:
        chain = await devnet.client()
        await chain.next_block()
        for _ in range(10):
            devnet.server.tick()
            await asyncio.sleep(0.02)
        assert await chain.next_block() == 10 - LAG
        assert await chain.next_block() == 10 - LAG, "a chain that stands still is an answer too"


async def test_the_endpoints_wait_is_passed_on(devnet):
    devnet.server.inject(Fault.THROTTLE)
    with pytest.raises(UnavailableError) as raised:
        await (await devnet.client()).finalized_block()
    assert raised.value.retry_after == 1


async def test_a_lagging_endpoint_never_turns_the_clock_back(devnet):
    chain = await devnet.client()
    devnet.ledger.advance(10)
    devnet.server.inject(Fault.STALE)
    devnet.ledger.advance(10)
    assert await chain.finalized_block() == 10 - LAG
    devnet.server.inject(None)
    assert await chain.finalized_block() == 20 - LAG
    await devnet.stop()
    await devnet.start(Ledger(RULES, netuid=7, finality_lag=15, seed=b"seed"))
    assert await chain.finalized_block() == 20 - LAG
    with pytest.raises(UnavailableError, match="no block"):
        await chain.neurons(20 - LAG)


async def test_a_client_outlives_a_restart_from_disk(devnet):
    chain = await devnet.join("m")
    await chain.commit(b"before")
    block = await chain.finalized_block()
    before = await chain.commitments(block, [devnet.hotkey("m")])
    await devnet.stop()
    with pytest.raises(UnavailableError):
        await chain.finalized_block()
    await devnet.start(Ledger.load(devnet.path.read_bytes()))
    await chain.commit(b"after")
    assert await chain.commitments(block, [devnet.hotkey("m")]) == before
    assert await chain.finalized_block() == block + LAG + 1


@pytest.mark.parametrize("manner", ["silent", "garbled", "not a websocket"])
async def test_a_broken_websocket_is_unavailability_and_leaks_nothing(tmp_path, manner):
    visits = []

    async def endpoint(request):
        visits.append(request.path)
        if manner == "not a websocket":
            return web.Response(status=502)
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            if manner == "garbled":
                await socket.send_json({"jsonrpc": "2.0", "id": message.json()["id"], "result": 1})
        return socket

    app = web.Application()
    app.router.add_get("/", endpoint)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"ws://127.0.0.1:{runner.addresses[0][1]}"
    chain = BittensorChain(url, 1, None, cache=tmp_path, timeout=0.2)
    async with chain, leaking_nothing(), asyncio.timeout(20):
        while len(visits) < 3:
            calls = [chain.finalized_block(), chain.rules()]
            errors = await asyncio.gather(*calls, return_exceptions=True)
            assert {type(error) for error in errors} == {UnavailableError}
    await runner.cleanup()
