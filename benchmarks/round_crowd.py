"""Many miners and one coordinator with a shaped link: how soon the seal follows the last byte.

The coordinator is the real node. The miners are stand-ins that share one process: each has its own
hotkey and libp2p daemon, and announces and serves a real contribution. They take no outer step.
"""

import asyncio
import random
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import torch
from bittensor import sp_core

from benchmarks.round_hosts import FORK, Job, Place, Tell, places, run_together
from benchmarks.round_setup import CROWD, PATIENCE_SECONDS, WARM_UP_ROUNDS, Setup
from benchmarks.round_swarm import BLOCK_SECONDS, POLL_SECONDS, run_job, skip_to, spec_for
from benchmarks.round_timeline import observe
from benchmarks.round_trainer import SHARED, SLICES, STEP_SIZE
from node.app.roles import build_role
from node.app.runtime import run_node
from node.cli.backends import backend_for
from node.devnet.client import DevnetBackend
from node.devnet.owner import launch_on_devnet
from node.devnet.server import Devnet, hosting
from node.owner.launching.corpus import prepare_data
from node.system.home import Home
from node.system.settings import Listening, NodeSettings, RoleName, WalletChoice
from protocol.base.tasks import all_of, both
from protocol.clients.p2p.transport import open_transport
from protocol.dealing import hand_at
from protocol.messages import BlobRef, Manifest, Seal
from protocol.messages.parts import wrap_part
from protocol.peer import Clients, Peer, PeerSettings, Role
from protocol.run import Run
from protocol.spec import Deadlines
from protocol.state.archive import open_seal
from protocol.state.shard_cache import ShardCache
from protocol.swarm.follower import HELD
from protocol.swarm.requests import Kind, Request
from protocol.training.config import LocalConfig
from protocol.training.data.stretches import taken
from protocol.update.config import UpdateConfig

DEADLINES = Deadlines(announce=8, collect=200, reduce=32, anchor=4, slot=260)
_LEAD_BLOCKS = 48
_OFFSETS = 2**20


class _StandIn:
    def __init__(self, peer: Peer, uid: int) -> None:
        self.peer = peer
        self._uid = uid
        self.head: Seal = peer.run.genesis.message
        self._coordinator = peer.run.spec.coordinators[0]
        self._manifest = ""
        peer.rpc.on(Kind.OFFER, self._take_offer)

    def contribute(self, number: int, noise: torch.Tensor) -> None:
        """Noise of its own and noise that all share, as the sleeping trainer's."""
        peer, run, rule = self.peer, self.peer.run, self.peer.rule
        own, shared = random.Random(f"{peer.me} {number}"), random.Random(number)
        peer.store.sweep()
        refs = []
        for index in range(rule.layout.parts):
            ours, common = (
                noise[each.randrange(_OFFSETS) :][: rule.layout.length(index)]
                for each in (own, shared)
            )
            payload = rule.encode(index, ours.add(common, alpha=SHARED))
            refs.append(BlobRef.of(part := wrap_part(run.id, number, peer.me, index, payload)))
            peer.store.put(part)
        block = run.boundary(number - 1)
        hand = hand_at(run, self.head.table, self._uid, block, CROWD)
        manifest = Manifest(
            run=run.id,
            hotkey=peer.me,
            round=number,
            base=self.head.state_digest,
            tokens=SLICES * run.spec.inner.page_tokens,
            inner_step=SLICES,
            block_list=(block,),
            page_counts=(SLICES,),
            parts=tuple(refs),
            uid=self._uid,
            rows=(taken(hand, SLICES * run.spec.inner.batch_size),),
        )
        self._manifest = peer.store.put(peer.signer.sign(manifest).blob)

    async def greet(self) -> None:
        await self.peer.clock.read()
        await self.peer.view.read()
        self.peer.discovery.sign_record()
        await self.peer.rpc.ask(self._coordinator, Request(Kind.HELLO), 0)

    async def announce(self, number: int) -> None:
        await self.peer.rpc.ask(
            self._coordinator, Request(Kind.ANNOUNCE, self._manifest, number), 0
        )

    async def _take_offer(self, caller: str, request: Request) -> bytes:
        asked = Request(Kind.BLOB, request.digest)
        blob = await self.peer.fetcher.download(caller, asked, Seal.LIMIT)
        self.head = open_seal(self.peer.run, blob, request.round).message
        return HELD


class _Crowd:
    """Made before the processes are forked, which then share its event and its counter."""

    def __init__(self, setup: Setup, update: UpdateConfig, folder: Path) -> None:
        self._setup = setup
        self._update = update
        self._folder = folder
        self._rounds = range(1, WARM_UP_ROUNDS + setup.rounds + 1)
        self._launched = FORK.Event()
        self._played = FORK.Value("i", -1)
        """The coordinator's last round; 0 once it is ready."""

    async def conduct(self, here: Place, coordinator: Place, tell: Tell) -> None:
        """The devnet and the stand-ins, whose link is not shaped."""
        torch.set_num_threads(1)
        home = Home.open(self._folder)
        keys = [sp_core.Keypair.create_from_seed(bytes([n + 1]) * 32) for n in range(CROWD)]
        async with AsyncExitStack() as stack:
            devnet = await stack.enter_async_context(
                hosting(home, (here.address, 0), BLOCK_SECONDS)
            )
            ledger = devnet.chain.ledger
            uids = [ledger.register(key.ss58_address, stake=0.0, permit=False) for key in keys]
            spec = spec_for(self._setup, self._update, devnet.keys, DEADLINES)
            data = prepare_data(spec, self._folder)
            run = await launch_on_devnet(home, devnet.info, spec, data, lead=_LEAD_BLOCKS)
            devnet.set_run(run.repo)
            self._launched.set()
            backend = DevnetBackend(home, devnet.info)
            chain = await stack.enter_async_context(backend.chain(run.network, run.netuid, None))
            miners = []
            for key, uid in zip(keys, uids, strict=True):
                folder = self._folder / key.ss58_address
                folder.mkdir()
                opening = open_transport(key, folder / "identity.key", host=here.address)
                clients = Clients(
                    key, chain, backend.hub(None), await stack.enter_async_context(opening)
                )
                settings = PeerSettings(folder, None, bandwidth=0)
                miners.append(_StandIn(Peer(run, ledger.rules, clients, settings), uid))
                await miners[-1].peer.rpc.serve()
            await self._play(devnet, run, miners, coordinator)
            tell(None)
            await asyncio.Event().wait()

    async def _play(self, devnet: Devnet, run: Run, miners: list[_StandIn], place: Place) -> None:
        ledger, longest = devnet.chain.ledger, miners[0].peer.rule.layout.length(0)
        noise = STEP_SIZE * torch.randn(2 * longest + _OFFSETS)
        while self._played.value < 0 or run.spec.coordinators[0] not in ledger.commitments(
            ledger.finalized
        ):
            await asyncio.sleep(POLL_SECONDS)
        devnet.start_clock()
        for number in self._rounds:
            if number == WARM_UP_ROUNDS + 1:
                place.shape(self._setup.megabits)
            for miner in miners:
                await asyncio.to_thread(miner.contribute, number, noise)
            skip_to(devnet, run.boundary(number) - 4)
            for miner in miners:
                await miner.greet()
            while ledger.finalized < run.boundary(number):
                await asyncio.sleep(POLL_SECONDS)
            await all_of(*(miner.announce(number) for miner in miners))
            while self._played.value < number:
                await asyncio.sleep(POLL_SECONDS)

    async def coordinate(self, place: Place, tell: Tell) -> None:
        built: asyncio.Future[Peer] = asyncio.Future()

        async def build(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
            built.set_result(peer)
            return await build_role(peer, shards, settings)

        async def listen() -> None:
            peer, seen = await built, []
            while not peer.journal.phase.startswith("wait"):
                await asyncio.sleep(POLL_SECONDS)
            self._played.value = 0
            for number in self._rounds:
                timeline = await observe(peer, peer.run.round(number))
                if timeline.members != CROWD:
                    raise RuntimeError(
                        f"round {number} merged {timeline.members} of {CROWD} miners"
                    )
                at = timeline.at
                seen.append(
                    {
                        "collect": at["screen"] - at["collect"],
                        "seal": at["all-reduce"] - at["screen"],
                    }
                )
                self._played.value = number
            tell(seen[WARM_UP_ROUNDS:])

        while not self._launched.is_set():
            await asyncio.sleep(POLL_SECONDS)
        settings = NodeSettings(
            RoleName.VALIDATOR,
            self._folder,
            wallet=WalletChoice(hotkey="coordinator"),
            listening=Listening(host=place.address, port=0),
            local=LocalConfig(device="cpu"),
        )
        await both(run_node(settings, backend_for(settings.role), build), listen())


def measure_crowd(setup: Setup, update: UpdateConfig) -> list[dict[str, float]]:
    """For each round, the seconds to `collect`, and from the last byte to the signed `seal`."""
    with tempfile.TemporaryDirectory() as folder, places(2, apart=True) as (others, coordinator):
        crowd = _Crowd(setup, update, Path(folder))
        jobs: list[tuple[Place, Job]] = [
            (others, lambda tell: run_job(crowd.conduct(others, coordinator, tell))),
            (coordinator, lambda tell: run_job(crowd.coordinate(coordinator, tell))),
        ]
        rounds: list[dict[str, float]] = run_together(jobs, PATIENCE_SECONDS)[1]
    return rounds
