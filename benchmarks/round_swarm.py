"""Our side: a devnet, the validators and the miners, each a real node in a process of its own.

Once syncs flow, whole rounds are measured, each with its manifests, stored state, seal and anchor.
The nodes show their counters in shared memory, and the conductor reads them at both ends.
"""

import asyncio
import math
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from ctypes import Structure, c_double
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.round_hosts import FORK, Job, Place, Tell, places, run_together
from benchmarks.round_setup import MINERS, PATIENCE_SECONDS, Setup
from benchmarks.round_trainer import SleepingTrainer
from node.app.roles import build_role
from node.app.runtime import run_node
from node.backends import backend_for
from node.devnet.client import DevnetBackend
from node.devnet.owner import fit_to_devnet, launch_on_devnet
from node.devnet.server import Devnet, Keys, hosting
from node.miner.contributor import Contributor
from node.miner.inner_loop import InnerLoop
from node.miner.loop import Miner
from node.miner.training_thread import BackgroundTrainingThread
from node.owner.launching.corpus import prepare_data
from node.owner.launching.launch import revise
from node.system.home import Home, TakenError
from node.system.settings import Listening, NodeSettings, RoleName, WalletChoice
from node.system.signals import Stopped, run_until_stopped
from protocol.base.tasks import both
from protocol.peer import Peer, Role
from protocol.run import Run
from protocol.spec import LATEST_VERSION, IncentiveSpec, PublishSpec, RunSpec, fit_deadlines
from protocol.state.shard_cache import ShardCache
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.data.pages import PageStream
from protocol.training.trainer import Trainer

BLOCK_SECONDS = 1.0
WARM_UP_BLOCKS = 10
"""Of syncs before the first boundary. The chain skips the blocks before them."""
SLOWER = 4
OPEN_SYNCS = 2
_LEAD_BLOCKS = 48
_POLL_SECONDS = 0.05


class Gauges(Structure):
    """One node's counters."""

    _fields_ = tuple(
        (name, c_double)
        for name in ("ready", "outer_steps", "merged", "sealed", "training", "stepped_at")
    )
    ready: float
    outer_steps: float
    """Of the run, as far as it has applied them."""
    merged: float
    """The outer steps in which it was merged."""
    sealed: float
    """The last round whose sealed state it holds."""
    training: float
    """Seconds inside its trainer's steps, of which the last ended at `stepped_at`."""
    stepped_at: float


class _TimedLoop(InnerLoop):
    gauges: Gauges

    def step(self) -> bool:
        if not self.steps:
            # On a machine of its own, this thread would not wait for other nodes' work.
            with suppress(PermissionError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), -20)
        return super().step()

    def _train(self, page: Tensor, rate_factor: float) -> None:
        began = time.monotonic()
        super()._train(page, rate_factor)
        self.gauges.stepped_at = time.monotonic()
        self.gauges.training += self.gauges.stepped_at - began


class _Swarm:
    """Made before the processes are forked, which then share its events and its gauges."""

    def __init__(self, setup: Setup, folder: Path, hosts: Sequence[Place]) -> None:
        self._setup, self._folder, self._hosts = setup, folder, hosts
        self._launched, self._measuring, self._killed = (FORK.Event() for _ in range(3))
        self._gauges: list[Gauges] = [FORK.RawValue(Gauges) for _ in hosts]  # type: ignore[misc]
        self._miners = range(setup.validators, len(hosts))
        self._odd = self._miners[-1] if setup.odd_one else None
        self._steady = [e for e in self._miners if e != self._odd or setup.odd_one == "real"]

    def jobs(self) -> list[tuple[Place, Job]]:
        def node(rank: int, start: Callable[[], bool], dies: bool, tell: Tell) -> None:
            tell(None)
            _run(self._play(rank, start, dies))

        kind, jobs = self._setup.odd_one, list[tuple[Place, Job]]()
        jobs.append((self._hosts[0], lambda tell: _run(self._conduct(tell))))
        for rank, place in enumerate(self._hosts):
            start = self._measuring if (rank, kind) == (self._odd, "new") else self._launched
            dies = (rank, kind) == (self._odd, "killed")
            jobs.append((place, partial(node, rank, start.is_set, dies)))
            if dies:
                jobs.append((place, partial(node, rank, self._killed.is_set, False)))
        return jobs

    async def _conduct(self, tell: Tell) -> None:
        torch.set_num_threads(1)
        setup, home = self._setup, Home.open(self._folder)
        async with hosting(home, (self._hosts[0].address, 0), BLOCK_SECONDS) as devnet:
            spec = spec_for(setup, devnet.keys)
            data = prepare_data(spec, self._folder)
            run = await launch_on_devnet(home, devnet.info, spec, data, lead=_LEAD_BLOCKS)
            devnet.set_run(run.repo)
            for rank in range(len(self._hosts)):  # so that rank 0 has the first slot
                choice = WalletChoice(hotkey=f"node-{rank}")
                await DevnetBackend(home, devnet.info).wallet(choice, self._role(rank))
            self._launched.set()
            await self._start(devnet, run)
            tell(await (self._time_return if setup.returns else self._measure)(devnet, run))
            await asyncio.Event().wait()

    async def _start(self, devnet: Devnet, run: Run) -> None:
        setup, ledger = self._setup, devnet.chain.ledger
        present = self._gauges[:-1] if setup.odd_one == "new" else self._gauges
        await _until(lambda: all(each.ready for each in present))
        await _until(lambda: len(ledger.commitments(ledger.finalized)) >= len(present))
        # Only now, for the first download of the model is no part of a round.
        for rank in self._miners:
            slower = SLOWER if (rank, setup.odd_one) == (self._odd, "slow") else 1
            self._hosts[rank].shape(setup.megabits / slower)
        while ledger.finalized < run.boundary(1) - WARM_UP_BLOCKS:
            devnet.chain.tick()
        devnet.start_clock()
        await _until(lambda: ledger.finalized >= run.boundary(1))

    async def _time_return(self, devnet: Devnet, run: Run) -> dict[str, float]:
        ledger, last, began = devnet.chain.ledger, self._gauges[-1], time.monotonic()
        self._measuring.set()
        await _until(lambda: self._setup.odd_one == "new" or self._killed.is_set())
        wanted, end = last.merged + 1, run.boundary(self._setup.rounds + 1)
        await _until(lambda: last.merged >= wanted or ledger.finalized >= end)
        return {"seconds": time.monotonic() - began if last.merged >= wanted else math.inf}

    async def _measure(self, devnet: Devnet, run: Run) -> dict[str, float]:
        setup, ledger, first = self._setup, devnet.chain.ledger, await self._reading()
        await _until(lambda: ledger.finalized >= run.boundary(setup.rounds + 1))
        seconds, steps, merged, training, stepped, up, down = (await self._reading() - first).T
        if any(self._gauges[rank].sealed < setup.rounds for rank in self._steady):
            raise RuntimeError("a round was not sealed in time; run it on a less busy machine")
        capacity = setup.megabits * 1e6 / 8 * seconds
        return {
            "seconds": fmean(seconds / steps),
            "merged": fmean(merged / steps),
            "up": fmean(up / capacity),
            "down": fmean(down / capacity),
            "training": fmean(training / stepped),
            "last one's training": training[-1] / stepped[-1],
            "last one's merged outer steps": self._gauges[-1].merged,
        }

    async def _reading(self) -> np.ndarray:
        """A row for each steady miner, taken as a sync ends, so that no sync is counted in part."""
        steps = self._gauges[0].outer_steps
        await _until(lambda: all(self._gauges[e].outer_steps > steps for e in self._steady))
        rows = [
            (time.monotonic(), e.outer_steps, e.merged, e.training, e.stepped_at)
            for e in map(self._gauges.__getitem__, self._steady)
        ]
        return np.hstack([rows, [self._hosts[rank].carried() for rank in self._steady]])

    async def _play(self, rank: int, start: Callable[[], bool], dies: bool) -> None:
        built: asyncio.Future[Peer] = asyncio.Future()

        async def build(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
            built.set_result(peer)
            if rank not in self._miners:
                return await build_role(peer, shards, settings)
            inner_loop = _TimedLoop(self._trainer(rank, peer), PageStream(shards.corpus, peer.me))
            inner_loop.gauges = self._gauges[rank]
            return Miner(peer, Contributor(peer, inner_loop, BackgroundTrainingThread()), shards)

        async def watch() -> None:
            await both(_show(await built, self._gauges[rank], since), self._die(dies))

        await _until(start)
        since = self._gauges[0].outer_steps
        torch.set_num_threads(1)
        settings = NodeSettings(
            self._role(rank),
            self._folder,
            wallet=WalletChoice(hotkey=f"node-{rank}"),
            listening=Listening(host=self._hosts[rank].address),
            local=LocalConfig(device="cpu"),
            threads=1,
        )

        async def run() -> None:
            """As under a supervisor: a killed process holds its lock for a moment longer."""
            while True:
                with suppress(TakenError):
                    return await run_node(settings, backend_for(settings.role), build)
                await asyncio.sleep(_POLL_SECONDS)

        await both(run(), watch())

    async def _die(self, dies: bool) -> None:
        if dies:
            await _until(self._measuring.is_set)
            self._killed.set()
            os.killpg(0, signal.SIGKILL)

    def _trainer(self, rank: int, peer: Peer) -> Trainer:
        if (rank, self._setup.odd_one) == (self._odd, "real"):
            return Trainer(peer.config, peer.run.spec.inner, LocalConfig(device="cpu"))
        return SleepingTrainer(peer.config, peer.run.spec.inner, self._miners.index(rank))

    def _role(self, rank: int) -> RoleName:
        return RoleName.MINER if rank in self._miners else RoleName.VALIDATOR


async def _show(peer: Peer, gauges: Gauges, since: float) -> None:
    """Only listens. It counts syncs that opened after so many outer steps, since a peer that
    returns applies the earlier ones again."""
    await _until(lambda: peer.log.base and peer.journal.phase != "catching up")
    gauges.ready, fragments, log = 1, len(peer.rule.layout.fragments), peer.log
    counted = log.tip.number
    while True:
        for entry in (each for each in log.entries if each.record.message.number > counted):
            if entry.record.message.syncs > since * fragments + OPEN_SYNCS:
                gauges.merged += (peer.me in entry.members()) / fragments
        if log.base:
            counted, gauges.outer_steps = log.tip.number, log.tip.syncs / fragments
            gauges.sealed = log.base.message.turn
        await log.changed.wait_for(lambda seen=log.entries: log.entries is not seen)  # type: ignore[misc]


def spec_for(setup: Setup, keys: Keys) -> RunSpec:
    """Replay, held-out loss and checkpoints follow a round, and are off: a trainer that sleeps
    would fail its audits. Reducers' sums are sampled as by default."""
    blocks = round(setup.round_seconds / BLOCK_SECONDS)
    spec = RunSpec(
        version=LATEST_VERSION,
        name="round",
        model=setup.model,
        inner=InnerConfig(optimizer="adamw", batch_size=1, sequence_length=32),
        update=setup.update,
        incentives=IncentiveSpec(audits=0, check_rows=0),
    )
    return revise(
        fit_to_devnet(spec, keys, setup.coordinators, BLOCK_SECONDS),
        blocks_per_round=blocks,
        deadlines=fit_deadlines(blocks, setup.coordinators).model_dump(),
        publish=PublishSpec(checkpoint_every=16, eval_pages=0).model_dump(),
    )


def measure_swarm(setup: Setup) -> dict[str, float]:
    """Means over the steady miners: the `seconds` of an outer step, the share of those in which
    one was `merged`, of the link that was busy `up` and `down`, and of the time in `training`.

    Where a miner returns, only the `seconds` until it has been merged in a whole outer step.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        places(setup.validators + MINERS) as hosts,
    ):
        for place in hosts[-MINERS:]:
            place.impair(setup.latency_ms // 2, setup.loss_percent)
        jobs = _Swarm(setup, Path(folder), hosts).jobs()
        found: dict[str, float] = run_together(jobs, PATIENCE_SECONDS)[0]
    return found


async def _until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(_POLL_SECONDS)


def _run(main: Coroutine[Any, Any, None]) -> None:
    with suppress(Stopped):
        run_until_stopped(main)
