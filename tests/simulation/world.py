"""A whole subnet in one process: the real miner and validator loops, on a virtual clock."""

import asyncio
import contextvars
import copy
import itertools
import random
import shutil
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
from transformers import LlamaConfig

from node.devnet.misbehaving.liars import build_liar
from node.devnet.misbehaving.reducers import REDUCERS
from node.miner.contributor import Contributor
from node.miner.inner_loop import InnerLoop
from node.miner.loop import Miner
from node.owner.data.prepare import prepare
from node.owner.launching.launch import launch
from node.owner.spec_file import validate_spec
from node.stores.ledger import Ledger
from protocol.base.errors import OperatorError
from protocol.base.interfaces import SubnetRules
from protocol.base.signing import digest_of, signature_is_valid
from protocol.base.tasks import Signal
from protocol.messages import Report, anchor_of, envelope, open_signed, parts
from protocol.peer import Clients, Peer, PeerSettings
from protocol.sync import serving
from protocol.training import factors
from protocol.training.config import LocalConfig
from protocol.training.data.pages import PageStream
from protocol.training.evaluator import Evaluator
from protocol.training.model import causal_lm, selection
from protocol.training.trainer import Trainer
from tests.protocol.runs import key
from tests.simulation.network import SimTransport, quiet_poll
from tests.simulation.services import SimChain, SimHub
from tests.simulation.virtual import PROCESS, VirtualLoop
from tests.simulation.witness import Witness, WorkAccount
from validator.auditing.auditor import Auditor
from validator.loop import Validator
from validator.sequencing import sequencer

BLOCK_SECONDS = 12.0
STEP_BLOCKS = 20
SCREENED = {"incentives": {"audits": 1, "check_rows": 8}}
SCREENED_STEP_BLOCKS = 5
"""With these, a round has steps enough for every test of the screening, and audits expect a fit."""
LOCAL = LocalConfig(device="cpu")
SPEC = {
    "version": 3,
    "name": "sim",
    "network": "local",
    "netuid": 1,
    "repo": "owner/sim",
    "start_block": 12,
    "blocks_per_round": 46,
    "deadlines": {"announce": 4, "collect": 4, "reduce": 8, "anchor": 4, "slot": 20},
    "model": {
        "model_type": "llama",
        "vocab_size": 256,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 16,
    },
    "inner": {"batch_size": 2, "sequence_length": 8, "learning_rate": 0.003},
    "update": {"fragments": 2},
    "incentives": {"audits": 1, "check_rows": 0},
    "publish": {"eval_pages": 0, "keep_rounds": 4, "checkpoint_every": 2},
}


def simulate(story, seed=0, *, sample_tokens=8, replays=True, **options):
    """Run `await story(world)` in a new world, and return what it returns.

    The linear step's factors are measured on `sample_tokens`, or a page, with one pass a row.
    Without `replays`, validators settle the claims and draw none.
    """
    torch.set_num_threads(1)
    loop = VirtualLoop(seed)
    memory = Path("/dev/shm")
    with ExitStack() as stack:
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(dir=memory if memory.is_dir() else None)
        )

        async def main():
            world = World(seed, Path(folder), **options)
            for patch in (*_savings(sample_tokens), *world.witness.patches()):
                stack.enter_context(mock.patch.object(*patch))
            if not replays:
                stack.enter_context(mock.patch.object(Auditor, "draw", lambda *_: None))
            await world.open()
            try:
                return await story(world)
            finally:
                await world.close()

        try:
            return loop.run_until_complete(main())
        finally:
            loop.close()


def _savings(sample_tokens):
    """For `mock.patch.object`. They spare work that decides nothing."""
    gap, is_valid = factors.refresh_gap, cache(signature_is_valid)
    return (
        (factors, "SAMPLE_TOKENS", sample_tokens),
        (sequencer, "refresh_gap", lambda *sizes: max(gap(*sizes), 8)),
        (serving, "long_poll", quiet_poll),
        (envelope, "signature_is_valid", is_valid),
        (parts, "signature_is_valid", is_valid),
        (causal_lm, "build_skeleton", _skeleton),
    )


def _skeleton(config, build=causal_lm.build_skeleton, built={}):  # noqa: B006
    """Every node builds several. One of a part of a model depends on a file too."""
    if type(config) is not LlamaConfig or selection.trainable_of(config).has_base:
        return build(config)
    if (key := repr(vars(config))) not in built:
        built[key] = build(config)
    return built[key]


class SimTrainingThread:
    def __init__(self, process):
        self._process = process

    def start(self, tend, step):
        self._tend, self._step = tend, step

    async def between_steps(self, work):
        await asyncio.sleep(0.05)
        return work()

    async def failure(self):
        """A step takes no time, and the thread is free until the next is due."""
        for block in itertools.count():
            await asyncio.sleep(BLOCK_SECONDS)
            self._tend()
            if block % self._process.world.step_blocks == 0:
                self._process.node.steps += self._step()
                self._tend()
            if self._process.account:
                self._process.account.check()

    def stop(self):
        pass


class Process:
    def __init__(self, world, node):
        self.world, self.node = world, node
        self.frozen = self.dead = False
        self.parked, self.tasks, self._room = [], [], 64
        self.sent = {}
        """By plan, the step at which we cut our contribution."""
        self.transport = SimTransport(world, node, self)
        self.peer = self.role = self.account = None

    def spawn(self, coroutine):
        context = contextvars.copy_context()
        context.run(PROCESS.set, self)
        task = asyncio.get_running_loop().create_task(coroutine, context=context)
        task.add_done_callback(self._ended, context=contextvars.Context())
        return task

    def adopt(self, task):
        """So that a kill ends it, even if it is shielded."""
        self.tasks.append(task)
        if len(self.tasks) > self._room:
            self.tasks = [each for each in self.tasks if not each.done()]
            self._room = 2 * len(self.tasks) + 64

    def _ended(self, task):
        if not task.cancelled() and task.exception():
            self.world.crashes.append(task.exception())
            self.world.ticked.notify()

    async def main(self):
        world, node = self.world, self.node
        clients = Clients(node.hotkey, SimChain(world, node), SimHub(world, node), self.transport)
        settings = PeerSettings(node.folder, f"sim/{node.name}", data_cache_bytes=world.cache_bytes)
        self.peer = peer = Peer(copy.copy(world.run), world.ledger.rules, clients, settings)
        world.observe(node, peer)
        try:
            shards = await peer.open()
            world.event(node, "opened")
            self.role = node.build(self, shards)
            node.successor = await peer.play(self.role)
        except OperatorError as error:
            node.error = error
        self.dead, node.process = True, None


def build_validator(process, shards, lie=None):
    peer = process.peer
    return (partial(build_liar, lie) if lie else Validator)(
        peer, Evaluator(peer.config, LOCAL), shards
    )


def build_miner(process, shards, miner=Miner, contributor=Contributor):
    peer = process.peer
    trainer = Trainer(peer.config, peer.run.spec.inner, LOCAL)
    inner_loop = InnerLoop(trainer, PageStream(shards.corpus, peer.me, ahead=0))
    built = contributor(peer, inner_loop, SimTrainingThread(process))
    if contributor is Contributor:
        process.account = WorkAccount(process, built)
    return miner(peer, built, shards)


class Node:
    """A machine. What is on its disk outlives its processes."""

    def __init__(self, world, name, build, inbound):
        self.world, self.name, self.build, self.inbound = world, name, build, inbound
        self.hotkey = key(name)
        self.address = self.hotkey.ss58_address
        self.peer_id = self.address[:40]
        self.port = 1000 + len(world.nodes)
        self.folder = world.folder / name
        self.bytes_a_second = 1e6
        self.hub_bytes_a_second = 1e9
        self.faults = Counter()
        self.process = self.error = self.successor = None
        self.steps = self.chain_requests = self.hub_requests = self.last_due = 0

    @property
    def peer(self):
        return self.process.peer

    @property
    def role(self):
        return self.process.role

    def has(self, *faults):
        return any(map(self.faults.get, faults))

    def start(self):
        if self.process is None:
            self.process = Process(self.world, self)
            self.process.spawn(self.process.main())

    def kill(self):
        """As by SIGKILL: the role is not closed, so nothing more is saved."""
        if process := self.process:
            self.thaw()
            process.dead, self.process = True, None
            for task in list(process.tasks):
                task.cancel()

    def freeze(self):
        if self.process:
            self.process.frozen = True

    def thaw(self):
        if self.process:
            asyncio.get_running_loop().thaw(self.process)

    def wipe(self):
        shutil.rmtree(self.folder, ignore_errors=True)


class World:
    def __init__(
        self,
        seed,
        folder,
        *,
        validators=2,
        miners=4,
        spec=None,
        permits=8,
        uids=256,
        rules=None,
        shard_tokens=2**26,
        cache_bytes=2**33,
        coordinators=2,
        liars=None,
        reducers=None,
        step_blocks=STEP_BLOCKS,
        data=None,
    ):
        """`liars` gives, by a validator's place, its kind of lie, and `reducers` by a miner's.
        `data` makes the corpus."""
        self._make_data = data
        self.step_blocks, liars = step_blocks, liars or {}
        self._shard_tokens, self.cache_bytes = shard_tokens, cache_bytes
        self.folder, self.random = folder, random.Random(f"network {seed}")
        self.owner = key("owner")
        usual = SubnetRules(self.owner.ss58_address, BLOCK_SECONDS, 360, 4000, 40, 5000, False)
        rules, self.refused = replace(usual, **rules or {}), []
        self.ledger = Ledger(
            rules, netuid=1, finality_lag=2, max_uids=uids, seed=str(seed).encode()
        )
        self.nodes, self.by_address, self.by_peer_id = {}, {}, {}
        self.repos, self.dht, self.blobs, self.mempool = {}, {}, {}, []
        self.ticked, self.cut, self.apart = Signal(), Counter(), Counter()
        self.trace, self.crashes, self.applied = [], [], []
        self.signed, self.witness, self.exchanges = defaultdict(set), Witness(self), {}
        self.seals, self.triggers = {}, defaultdict(list)
        self.validators = [
            self.add(f"v{i}", build_validator, stake=1e4 * (i < permits)) for i in range(validators)
        ]
        for place, kind in liars.items():
            self.validators[place].build = partial(build_validator, lie=kind)
        self.liars = [self.validators[place] for place in liars]
        self.honest_validators = [node for node in self.validators if node not in self.liars]
        self.coordinators = self.validators[:coordinators]
        self.miners = [self.add(f"m{i}") for i in range(miners)]
        for place, kind in (reducers or {}).items():
            self.miners[place].build = partial(build_miner, miner=REDUCERS[kind])
            self.liars.append(self.miners[place])
        coordinators = [node.address for node in self.coordinators]
        self._spec = validate_spec(SPEC | {"coordinators": coordinators} | (spec or {}), "the spec")

    def add(self, name, build=build_miner, *, inbound=True, stake=0.0, replace=None):
        node = Node(self, name, build, inbound)
        self.nodes[name] = self.by_address[node.address] = self.by_peer_id[node.peer_id] = node
        node.uid = self.ledger.register(
            node.address, stake=stake, permit=stake > 0, replace=replace
        )
        return node

    async def open(self):
        text, data = self.folder / "text.txt", self.folder / "data"
        text.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(1500)))
        prepare([str(text)], data, shard_tokens=self._shard_tokens)
        self.data = data = self._make_data(self._spec, self.folder) if self._make_data else data
        chain, hub = SimChain(self, self.validators[0]), SimHub(self, None)
        self.run = await launch(self._spec, data, self.owner, hub, chain, self.folder, lead=0)
        self.ledger.advance(3)
        self._ticking = asyncio.create_task(self._tick())

    async def close(self):
        for node in self.nodes.values():
            node.kill()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _tick(self):
        while True:
            await asyncio.sleep(BLOCK_SECONDS)
            due = [send for block, send in self.mempool if block <= self.ledger.head]
            self.mempool[:] = [entry for entry in self.mempool if entry[0] > self.ledger.head]
            for send in due:
                send()
            self.ledger.advance()
            for exchange in list(self.exchanges):
                exchange.check_silence()
            self.ticked.notify()

    @property
    def now(self):
        return asyncio.get_running_loop().time()

    @property
    def block(self):
        return self.ledger.finalized

    def swap_hotkey(self, node, name):
        """The machine stops, and has that name's hotkey when it is started again."""
        node.kill()
        node.wipe()
        self.ledger.swap_hotkey(node.address, key(name).ss58_address)
        node.hotkey, node.address = key(name), key(name).ss58_address
        self.by_address[node.address] = node

    def start_all(self):
        for node in self.nodes.values():
            node.start()

    async def reach(self, block):
        await self.ticked.wait_for(lambda: self.crashes or self.block >= block)
        if self.crashes:
            raise self.crashes[0]

    async def finish_round(self, number):
        """Wait until just before the next boundary."""
        await self.reach(self.run.boundary(number + 1) - 1)

    def same_side(self, one, other):
        return bool(self.apart.get(one.name)) == bool(self.apart.get(other.name))

    def linked(self, one, other):
        return self.same_side(one, other) and not self.cut.get(frozenset((one.name, other.name)))

    def when(self, node, round, event, action):
        """Call `action` as the node comes to that step of that round: a phase of its journal,
        "sending", "reducing", "record N" (the Nth that it signs), "offering" or "anchoring"."""
        self.triggers[node.name, round, event].append(action)

    def event(self, node, name):
        round = self.run.round_at(self.block)
        self.trace.append((round, node.name, name, self.now))
        self.trigger(node, name)

    def trigger(self, node, name):
        for action in self.triggers.pop((node.name, self.run.round_at(self.block), name), ()):
            asyncio.get_running_loop().call_soon(action, context=contextvars.Context())

    def note_blob(self, blob):
        self.blobs[digest_of(blob)] = blob

    def observe(self, node, peer):
        """Listen in on the peer; nothing that it does is changed."""
        enter, move_to = peer.journal.enter, peer.state.move_to

        def entering(phase):
            enter(phase)
            self.event(node, phase)

        def moving(recent):
            move_to(recent)
            head = recent[0]
            self.seals |= {seal.ref.digest: seal for seal in recent}
            self.applied.append((node, anchor_of(head), self._state_on_disk(node, head.message)))
            self.event(node, f"applied {head.ref.digest}")

        peer.journal.enter, peer.state.move_to = entering, moving
        self.witness.watch(node, peer)

    def _state_on_disk(self, node, seal):
        files = [node.folder / "blobs" / digest for digest in seal.pieces]
        pieces = [file.read_bytes() if file.exists() else b"" for file in files]
        for piece in pieces:
            self.note_blob(piece)
        return [digest_of(piece) for piece in pieces]

    def report(self, round, validator=None):
        """As published: by the coordinator, or in a validator's own repo."""
        repo = self.repos.get(f"sim/{validator.name}" if validator else self.run.repo)
        blob = repo and repo.commits[repo.head].get(f"rounds/{round}/verdicts.json")
        return open_signed(Report, blob, self.run.id).message if blob else None

    def verdicts(self, round, validator=None):
        report = self.report(round, validator)
        assert report is not None, f"round {round} has no published verdicts"
        return {self.by_address[each.hotkey].name: each for each in report.verdicts}

    def statuses(self, round, validator=None):
        return {name: each.status.value for name, each in self.verdicts(round, validator).items()}

    def seal(self, round):
        """The seal that peers applied for a round, or None."""
        return next((s.message for s in self.seals.values() if s.message.round == round), None)
