"""A chain node's JSON-RPC over a websocket on loopback, with the devnet's ledger behind it.

Keys, values, calls and signatures are SCALE bytes, checked against the metadata of a real runtime.
The rules are the ledger's: no runtime runs here.

`subtensor-461.metadata.xz` is that metadata, as `Metadata_metadata_at_version(15)` returns it. It
is `metadata.v15_hex` of `tests/fixtures/golden.json` in the source distribution of bittensor
11.3.0, by RaoFoundation, under the Apache License 2.0:
https://www.apache.org/licenses/LICENSE-2.0
"""

import lzma
from collections import Counter
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from aiohttp import web
from bittensor._transport.codec import RuntimeCodec, strip_option_opaque_metadata

from node.devnet.chain.runtime import Extrinsic, Runtime
from protocol.base.errors import RefusedError
from protocol.base.signing import signature_is_valid
from protocol.clients.chain.websocket import hash_of

METADATA = lzma.decompress((Path(__file__).parent / "subtensor-461.metadata.xz").read_bytes())
VERSION = {"specName": "node-subtensor", "specVersion": 461, "transactionVersion": 1}
DISPATCH_INFO = {"weight": {"ref_time": 1, "proof_size": 1}, "class": "Normal", "pays_fee": "No"}
PALLETS = ("System", "SubtensorModule", "Commitments")


@cache
def codec():
    metadata = strip_option_opaque_metadata(METADATA)
    return RuntimeCodec(metadata, spec_version=461, transaction_version=1, ss58_format=42)


@cache
def storage_entries():
    """By the first 32 bytes of their keys."""
    pallets = (each for each in codec().metadata_ir().pallets if each.name in PALLETS)
    entries = (codec().storage_entry(p.name, item.name) for p in pallets for item in p.storage)
    return {codec().storage_key(entry, [])[:32]: entry for entry in entries}


def to_hex(data):
    return "0x" + data.hex()


def from_hex(text):
    return bytes.fromhex(text.removeprefix("0x"))


class PoolError(Exception):
    pass


class RpcNode:
    """Each extrinsic gets a block of its own, which is finalized at once."""

    def __init__(self, ledger):
        self.ledger, self.runtime = ledger, Runtime(ledger)
        self.requests, self.nonces = Counter(), Counter()
        self.before_submit = lambda: None
        self._blocks = {}
        self.upgraded_in = None
        """The block that brings the next runtime."""
        self.subscribers = {}
        ledger.block_hash = cache(lambda block: hash_of(self._header(block)))

    def _header(self, block):
        return {
            "number": block,
            "parentHash": self.ledger.block_hash(block - 1) if block else to_hex(bytes(32)),
            "stateRoot": to_hex(block.to_bytes(32)),
            "extrinsicsRoot": to_hex(bytes(32)),
            "digest": {"logs": ["0x08"] if block == self.upgraded_in else []},
        }

    async def push_finalized(self):
        header = self.chain_getHeader(self.chain_getFinalizedHead())
        for subscription, socket in list(self.subscribers.items()):
            params = {"subscription": subscription, "result": header}
            await socket.send_json({"method": "chain_finalizedHead", "params": params})

    async def serve(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            call, updates = message.json(), []
            self.requests[call["method"]] += 1
            try:
                if call["method"] == "author_submitAndWatchExtrinsic":
                    updates = ["ready", {"inBlock": self._submit(*call["params"])}]
                    reply = {"result": f"watch {call['id']}"}
                elif call["method"] == "chain_subscribeFinalizedHeads":
                    reply = {"result": f"heads {call['id']}"}
                    self.subscribers[reply["result"]] = socket
                else:
                    reply = {"result": getattr(self, call["method"])(*call["params"])}
            except PoolError as error:
                problem = {"code": 1010, "message": "Invalid Transaction", "data": str(error)}
                reply = {"error": problem}
            await socket.send_json({"jsonrpc": "2.0", "id": call["id"], **reply})
            for update in updates:
                params = {"subscription": reply["result"], "result": update}
                await socket.send_json({"method": "author_extrinsicUpdate", "params": params})
            if call["method"] == "chain_subscribeFinalizedHeads":
                await self.push_finalized()
        return socket

    def chain_unsubscribeFinalizedHeads(self, subscription):
        return self.subscribers.pop(subscription, None) is not None

    def chain_getBlockHash(self, block):
        return self.ledger.block_hash(block) if block <= self.ledger.head else None

    def chain_getHead(self):
        return self.ledger.block_hash(self.ledger.head)

    def chain_getFinalizedHead(self):
        return self.ledger.block_hash(self.ledger.finalized)

    def chain_getHeader(self, at):
        block = self._block(at)
        return self._header(block) | {"number": hex(block)}

    def chain_getBlock(self, at):
        extrinsic, _ = self._blocks[at]
        return {"block": {"header": self.chain_getHeader(at), "extrinsics": [extrinsic]}}

    def state_getRuntimeVersion(self, at):
        return VERSION

    def state_getStorageAt(self, key, at):
        entry = storage_entries()[from_hex(key)[:32]]
        if entry.name == "Events":
            return to_hex(self._blocks[at][1])
        keys = codec().decode_storage_key_params(entry, from_hex(key), fixed=0)
        value = self.runtime.storage(f"{entry.pallet}.{entry.name}", keys, self._block(at))
        return None if value is None else to_hex(codec().encode(entry.value_type, value))

    def state_queryStorageAt(self, keys, at):
        return [{"block": at, "changes": [[key, self.state_getStorageAt(key, at)] for key in keys]}]

    def state_call(self, name, arguments, at):
        if name == "Metadata_metadata_at_version":
            return to_hex(METADATA)
        api, method = name.split("_", 1)
        kind = codec().runtime_api_map[api][method]["output"]
        if method == "query_info":
            value = codec().decode(kind, bytes(64), strict=False)
        else:
            netuid = int.from_bytes(from_hex(arguments), "little")
            known = self.runtime.api(f"{api}.{method}", [netuid], self._block(at))
            blank = codec().decode(kind, b"\1" + bytes(1024), strict=False)
            assert known.keys() <= blank.keys(), "the devnet has a field that the runtime lacks"
            value = blank | known
        return to_hex(codec().encode(kind, value))

    def account_nextIndex(self, address):
        return self.nonces[address]

    def author_unwatchExtrinsic(self, watch):
        return True

    def _block(self, at):
        return self.ledger.head if at is None else self.ledger.block_of(at)

    def _submit(self, data):
        self.before_submit()
        decoded = codec().decode_extrinsic(data)
        hotkey, call = decoded["address"], decoded["call"]
        arguments = {each["name"]: each["value"] for each in call["call_args"]}
        self._check_signature(decoded, arguments)
        if decoded["nonce"] != self.nonces[hotkey]:
            raise PoolError(
                "Transaction is outdated"
                if decoded["nonce"] < self.nonces[hotkey]
                else "Transaction will be valid in the future"
            )
        function = f"{call['call_module']}.{call['call_function']}"
        extrinsic = {"version": 1, "hotkey": hotkey, "born": "", "salt": ""}
        try:
            receipt = self.runtime.dispatch(
                Extrinsic.model_validate(extrinsic | {"call": {"function": function, **arguments}})
            )
        except RefusedError:
            raise PoolError("Invalid signing address") from None
        self.nonces[hotkey] += 1
        self.ledger.advance()
        block_hash = self.chain_getHead()
        self._blocks[block_hash] = (data, events_of(receipt))
        self.ledger.advance(self.ledger.finality_lag)
        return block_hash

    def _check_signature(self, decoded, arguments):
        period, phase = decoded["era"]
        born = self.ledger.head - (self.ledger.head - phase) % period
        call = decoded["call"]
        payload = codec().signature_payload(
            codec().compose_call(call["call_module"], call["call_function"], arguments),
            era={"period": period, "phase": phase},
            nonce=decoded["nonce"],
            tip=decoded["tip"],
            tip_asset_id=None,
            genesis_hash=self.ledger.block_hash(0),
            era_block_hash=self.ledger.block_hash(born),
        )
        [signature] = decoded["signature"].values()
        if not signature_is_valid(decoded["address"], payload, from_hex(signature)):
            raise PoolError("Transaction has a bad signature")


def events_of(receipt):
    """The ledger's refusals are sentences, so all of them come back as one of the runtime's."""
    outcome = {"ExtrinsicSuccess": {"dispatch_info": DISPATCH_INFO}}
    if receipt.error:
        failure = {"dispatch_error": "CannotLookup", "dispatch_info": DISPATCH_INFO}
        outcome = {"ExtrinsicFailed": failure}
    event = {"phase": {"ApplyExtrinsic": 0}, "event": {"System": outcome}, "topics": []}
    return codec().encode(codec().storage_entry("System", "Events").value_type, [event])


@asynccontextmanager
async def rpc_node(ledger):
    node, app = RpcNode(ledger), web.Application()
    app.router.add_get("/", node.serve)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    node.url = f"ws://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield node
    finally:
        await runner.cleanup()
