"""Sealing by itself: no chain, Hub or swarm, only miners' blobs in a dictionary."""

import pytest
import torch

from node.devnet.misbehaving.cheats import encode
from protocol.base.interfaces import Neuron
from protocol.base.reasons import Code
from protocol.base.signing import digest_of
from protocol.messages import BlobRef, Manifest, Seal, Signer, sign
from protocol.messages.parts import wrap_part
from protocol.messages.reduction import reduce_part
from protocol.run import Run
from protocol.spec.signed import dump_spec
from protocol.state.blobs import BlobStore
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.state.journal import Journal
from protocol.swarm.fetching import Fetcher
from protocol.training.config import MAX_RECEIPTS_BYTES, RECEIPT_BYTES
from tests.protocol.runs import address, key, spec_of
from tests.validator.miniature import TINY, Bench
from validator.history import History
from validator.measuring.worker import ModelWorker
from validator.sealing.builder import SealBuilder

CLOSE = 154


class Desk:
    """A coordinator at round 1's close. It is its own source of blocks and of miners' answers."""

    def __init__(self, folder):
        self.bench = bench = Bench(check_rows=0)
        store = BlobStore(folder / "blobs")
        text = dump_spec(spec_of(version=2, model=TINY, inner=vars(bench.spec.inner)))
        first = {"round": 0, "block": 0, "previous": None, "pieces": map(store.put, bench.pieces)}
        genesis = Seal(version=2, run=digest_of(text), hotkey=address("owner"), **first)
        self.run = Run(text, sign(genesis, key("owner")).blob)
        self.state = GlobalState(bench.rule, store, folder / "head.json")
        self.state.move_to([self.run.genesis])
        self.clock, self.served, self.manifests = Clock(self, 0.01), {}, {}
        self.builder = SealBuilder(
            self.run,
            Signer(key("first"), self.run.id),
            self.state,
            self.clock,
            Journal(folder / "journal.json", self.clock),
            Fetcher(self, store, self.clock, 2),
            ModelWorker(self.state, *bench.parts[2:]),
            bench.screener,
            lambda hotkey: 100.0,
        )

    async def finalized_block(self):
        return CLOSE

    async def block_hash(self, block):
        return f"hash of {block}"

    async def ask(self, hotkey, request, limit):
        return self.served[request.digest]

    def announce(self, name, update, **changes):
        payloads = enumerate(encode(self.bench.rule, update))
        parts = [wrap_part(self.run.id, 1, address(name), *each) for each in payloads]
        self.served |= {digest_of(part): part for part in parts}
        receipts = bytes(10 * self.run.spec.inner.receipts_bytes)
        self.served[digest_of(receipts)] = receipts
        fields = {
            "receipts": BlobRef.of(receipts),
            "base": self.run.genesis.message.state_digest,
            "tokens": 10 * self.run.spec.inner.page_tokens,
            "inner_step": 10,
            "block_list": (100,),
            "page_counts": (10,),
            "parts": tuple(map(BlobRef.of, parts)),
        }
        manifest = Manifest(run=self.run.id, hotkey=address(name), round=1, **fields | changes)
        self.manifests[address(name)] = sign(manifest, key(name))
        return manifest

    async def seal(self, gone=()):
        await self.clock.read()
        neurons = {
            each: Neuron(0, each, 0, 0.0, False) for each in self.manifests if each not in gone
        }
        return await self.builder.build(self.run.round(1), self.manifests, neurons, History())


@pytest.fixture
async def desk(tmp_path):
    return Desk(tmp_path)


async def test_a_seal_names_the_sums_and_the_state_that_anyone_would_compute(desk):
    for name in "abc":
        desk.announce(name, desk.bench.noise())
    seal, rule, store = await desk.seal(), desk.state.rule, desk.state.store
    assert seal.members == set(map(address, "abc"))
    manifests = [desk.manifests[member.hotkey].message for member in seal.roster]
    for index, piece in enumerate(desk.bench.pieces):
        reduced = reduce_part(rule, seal, manifests, index, desk.served.get)
        assert store.get(seal.pieces[index]) == rule.step(index, piece, reduced)


async def test_each_fault_costs_its_own_miner_and_gets_its_code(desk):
    noise = desk.bench.noise
    desk.announce("honest", noise())
    desk.announce("stale", noise(), base="0" * 64)
    desk.announce("boastful", noise(), tokens=10**6)
    desk.announce("diverged", noise() * torch.nan)
    desk.served[desk.announce("two-faced", noise()).parts[0].digest] = b"other bytes"
    seal = await desk.seal()
    assert seal.members == {address("honest")}
    assert {each.hotkey: (each.code, each.screened_out) for each in seal.rejections} == {
        address("stale"): (Code.STALE_BASE, False),
        address("boastful"): (Code.MALFORMED, False),
        address("two-faced"): (Code.WRONG_BYTES, False),
        address("diverged"): (Code.DIVERGED, True),
    }


async def test_there_is_no_seal_when_nothing_is_fit_to_merge(desk, caplog):
    desk.announce("idle", desk.bench.noise() * 0)
    desk.announce("stale", desk.bench.noise(), base="0" * 64)
    assert await desk.seal() is None
    (line,) = (each for each in caplog.messages if "nothing is fit to merge" in each)
    assert f"{address('idle')[:8]}: all of its values are zero" in line
    assert f"{address('stale')[:8]}: it trained from state 000000000000" in line


async def test_no_seal_has_a_reason_when_every_miner_has_lost_its_uid(desk, caplog):
    desk.announce("gone", desk.bench.noise())
    assert await desk.seal(gone=[address("gone")]) is None
    assert "nothing is fit to merge (no registered miner has announced)" in caplog.text


async def test_a_miner_that_is_deregistered_after_it_announced_leaves_the_seal_valid(desk):
    for name in "ab":
        desk.announce(name, desk.bench.noise())
    seal = await desk.seal(gone=[address("b")])
    assert (seal.members, seal.unseated) == ({address("a")}, ())


async def test_a_claim_needs_a_receipt_for_each_row_and_must_serve_them(desk):
    bench, length = desk.bench, desk.announce("honest", desk.bench.noise()).receipts.length
    desk.announce("none", bench.noise(), receipts=None)
    desk.announce("few", bench.noise(), receipts=BlobRef.of(bytes(length - RECEIPT_BYTES)))
    desk.announce("other", bench.noise(), receipts=BlobRef(digest="1" * 64, length=length))
    desk.served["1" * 64] = bytes(length)
    desk.announce("short", bench.noise(), receipts=BlobRef(digest=digest_of(b"1"), length=length))
    desk.served[digest_of(b"1")] = b"1"
    steps = MAX_RECEIPTS_BYTES // bench.spec.inner.receipts_bytes + 1
    huge = {"inner_step": steps, "page_counts": (steps,)}
    desk.announce("huge", bench.noise(), tokens=steps * bench.spec.inner.page_tokens, **huge)
    seal = await desk.seal()
    assert seal.members == {address("honest")}
    words = {
        "short": "another length",
        "none": "0 bytes",
        "few": "calls for",
        "other": "did not serve",
        "huge": "may have",
    }
    for name, text in words.items():
        assert text in seal.rejection_of(address(name)).reason
