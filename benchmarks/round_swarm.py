"""Our side: a devnet, the validators and the miners, each a real node in a process of its own."""

import asyncio
import tempfile
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.round_hosts import FORK, Job, Place, Tell, places, run_together
from benchmarks.round_setup import MINERS, PATIENCE_SECONDS, WARM_UP_ROUNDS, Setup
from benchmarks.round_timeline import Timeline, observe, stages
from benchmarks.round_trainer import SleepingTrainer, steps_a_second
from node.app.roles import build_role
from node.app.runtime import run_node
from node.cli.backends import backend_for
from node.devnet.client import DevnetBackend
from node.devnet.owner import fit_to_devnet, launch_on_devnet
from node.devnet.server import Devnet, Keys, hosting
from node.miner.inner_loop import InnerLoop
from node.miner.loop import Miner, contributor_for
from node.miner.training_thread import BackgroundTrainingThread
from node.owner.launching.corpus import prepare_data
from node.owner.launching.launch import revise
from node.system.home import Home
from node.system.settings import Listening, NodeSettings, RoleName, WalletChoice
from node.system.signals import Stopped, run_until_stopped
from protocol.base.tasks import both
from protocol.peer import Peer, Role
from protocol.spec import Deadlines, IncentiveSpec, PublishSpec, RunSpec
from protocol.state.shard_cache import ShardCache
from protocol.training.config import LocalConfig
from protocol.training.data.pages import PageStream
from protocol.update.config import UpdateConfig

BLOCK_SECONDS = 1.0
DEADLINES = Deadlines(announce=6, collect=12, reduce=32, anchor=4, slot=60)
TRAINING_BLOCKS = 2
"""Between a round's apply and the next boundary. The chain skips the other idle blocks."""
_LEAD_BLOCKS = 48
POLL_SECONDS = 0.05

Progress = tuple[int, float]


class _Swarm:
    """Made before the processes are forked, which then share its event and its counters."""

    def __init__(self, setup: Setup, update: UpdateConfig, folder: Path) -> None:
        self._setup = setup
        self._update = update
        self._folder = folder
        self._rounds = range(1, WARM_UP_ROUNDS + setup.rounds + 1)
        self._launched = FORK.Event()
        self._played = FORK.Array("i", [-1] * (setup.validators + MINERS))
        """Each node's last round; 0 once it is ready."""

    async def conduct(self, hosts: Sequence[Place], tell: Tell) -> None:
        torch.set_num_threads(1)
        home = Home.open(self._folder)
        async with hosting(home, (hosts[0].address, 0), BLOCK_SECONDS) as devnet:
            spec = spec_for(self._setup, self._update, devnet.keys, DEADLINES)
            data = prepare_data(spec, self._folder)
            run = await launch_on_devnet(home, devnet.info, spec, data, lead=_LEAD_BLOCKS)
            devnet.set_run(run.repo)
            for rank in range(self._setup.validators):  # so that rank 0 has the first slot
                choice = WalletChoice(hotkey=f"node-{rank}")
                await DevnetBackend(home, devnet.info).wallet(choice, RoleName.VALIDATOR)
            self._launched.set()
            ledger, nodes = devnet.chain.ledger, len(hosts)
            while min(self._played[:]) < 0 or len(ledger.commitments(ledger.finalized)) < nodes:
                await asyncio.sleep(POLL_SECONDS)
            # Only now, for the first download of the model is no part of a round.
            for place in hosts[-MINERS:]:
                place.shape(self._setup.megabits)
            finalized_at = {}

            async def note_block() -> None:
                finalized_at[ledger.finalized + 1] = time.monotonic()

            devnet.start_clock(note_block)
            for number in self._rounds:
                skip_to(devnet, run.boundary(number) - TRAINING_BLOCKS - 1)
                while min(self._played[:]) < number:
                    await asyncio.sleep(POLL_SECONDS)
            tell([finalized_at[run.boundary(number)] for number in self._rounds])
            await asyncio.Event().wait()

    async def play(self, rank: int, place: Place, tell: Tell) -> None:
        """The first ranks are the validators."""
        is_miner = rank >= self._setup.validators
        built: asyncio.Future[tuple[Peer, SleepingTrainer | None]] = asyncio.Future()

        async def build(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
            if not is_miner:
                built.set_result((peer, None))
                return await build_role(peer, shards, settings)
            torch.set_num_threads(1)
            trainer = SleepingTrainer(
                peer.config, peer.run.spec.inner, rank - self._setup.validators
            )
            inner_loop = InnerLoop(trainer, PageStream(shards.corpus, peer.me))
            built.set_result((peer, trainer))
            return Miner(
                peer, contributor_for(peer, inner_loop, BackgroundTrainingThread()), shards
            )

        async def listen() -> None:
            tell(await self._listen(rank, *await built))

        while not self._launched.is_set():
            await asyncio.sleep(POLL_SECONDS)
        settings = NodeSettings(
            RoleName.MINER if is_miner else RoleName.VALIDATOR,
            self._folder,
            wallet=WalletChoice(hotkey=f"node-{rank}"),
            listening=Listening(host=place.address, port=0),
            local=LocalConfig(device="cpu"),
        )
        await both(run_node(settings, backend_for(settings.role), build), listen())

    async def _listen(
        self, rank: int, peer: Peer, trainer: SleepingTrainer | None
    ) -> list[tuple[Timeline, Progress | None]]:
        while not peer.journal.phase.startswith("wait"):
            await asyncio.sleep(POLL_SECONDS)
        self._played[rank] = 0
        seen = []
        for number in self._rounds:
            timeline = await observe(peer, peer.run.round(number))
            seen.append((timeline, trainer.progress if trainer else None))
            self._played[rank] = number
        return seen


def spec_for(setup: Setup, update: UpdateConfig, keys: Keys, deadlines: Deadlines) -> RunSpec:
    """Audits, held-out loss and checkpoints follow a round, and are off: a trainer that sleeps
    would fail its audits. Screening is as by default."""
    spec = RunSpec(
        version=2,
        name="round",
        model=setup.model,
        update=update,
        deadlines=deadlines,
        blocks_per_round=deadlines.announce + setup.coordinators * deadlines.slot + 1,
        incentives=IncentiveSpec(audits=0),
    )
    publish = PublishSpec(checkpoint_every=16, eval_pages=0)
    fitted = fit_to_devnet(spec, keys, setup.coordinators, BLOCK_SECONDS)
    return revise(fitted, publish=publish.model_dump())


def measure_swarm(setup: Setup, update: UpdateConfig) -> list[dict[str, Any]]:
    """For each round: its stages' seconds, and the miners' mean traffic and steps a second."""
    with (
        tempfile.TemporaryDirectory() as folder,
        places(setup.validators + MINERS, apart=setup.megabits is not None) as hosts,
    ):
        swarm = _Swarm(setup, update, Path(folder))
        jobs: list[tuple[Place, Job]] = [
            (hosts[0], lambda tell: run_job(swarm.conduct(hosts, tell))),
            *((place, partial(_run_node, swarm, rank, place)) for rank, place in enumerate(hosts)),
        ]
        boundaries, validator, *others = run_together(jobs, PATIENCE_SECONDS)
    miners = others[-MINERS:]
    return [
        _round(boundaries[i], validator, miners, i) for i in range(WARM_UP_ROUNDS, len(validator))
    ]


def _round(
    boundary: float,
    validator: Sequence[tuple[Timeline, None]],
    miners: Sequence[Sequence[tuple[Timeline, Progress]]],
    index: int,
) -> dict[str, Any]:
    timelines = [miner[index][0] for miner in miners]
    spans = [(miner[index - 1][1], miner[index][1]) for miner in miners]
    return {
        "stages": stages(boundary, validator[index][0], timelines),
        "bytes": sum(timeline.bytes_moved for timeline in timelines) / MINERS,
        "steps_a_second": sum(steps_a_second(*span) for span in spans) / MINERS,
        "period": sum(last[1] - first[1] for first, last in spans) / MINERS,
    }


def skip_to(devnet: Devnet, block: int) -> None:
    while devnet.chain.ledger.finalized < block:
        devnet.chain.tick()


def _run_node(swarm: _Swarm, rank: int, place: Place, tell: Tell) -> None:
    run_job(swarm.play(rank, place, tell))


def run_job(main: Coroutine[Any, Any, None]) -> None:
    with suppress(Stopped):
        run_until_stopped(main)
