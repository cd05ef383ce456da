"""The baseline: DiLoCo over hivemind's `DecentralizedAverager`, with fp16."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from typing import Any

import numpy as np
import torch
from hivemind import DHT, DecentralizedAverager
from hivemind.averaging.control import AveragingStage
from hivemind.compression import Float16Compression
from torch import Tensor

from benchmarks.round_hosts import FORK, Place, Tell, places, run_together
from benchmarks.round_setup import MINERS, PATIENCE_SECONDS, Setup
from benchmarks.round_trainer import SLICES, SleepingTrainer
from protocol.training.config import InnerConfig
from protocol.training.model.causal_lm import parse_config
from protocol.update.config import UpdateConfig

WARM_UP_ROUNDS = 1
"""Not measured: they open connections and touch memory for the first time."""
_SAMPLE_STRIDE = 997
_FP16_ERROR = 0.01


@dataclass(frozen=True)
class _Played:
    """One peer's round."""

    spans: dict[str, tuple[float, float]]
    sent: np.ndarray
    averaged: np.ndarray


class _Peer:
    """It stops training for the round, works in place in memory, and stores and checks nothing."""

    def __init__(self, setup: Setup, rank: int, dht: DHT, barrier: Barrier) -> None:
        self._trainer = SleepingTrainer(parse_config(setup.model), InnerConfig(), rank)
        self._weights, self._momentum, self._local = torch.zeros(3, setup.parameters)
        self._barrier = barrier
        self._spans: dict[str, tuple[float, float]] = {}
        self.averager = DecentralizedAverager(
            [torch.zeros(setup.parameters)],
            dht,
            start=True,
            prefix="round",
            target_group_size=MINERS,
            min_group_size=MINERS,
            compression=Float16Compression(),
            allow_state_sharing=False,
        )

    def play(self) -> _Played:
        # The group forms while the peers train, so matchmaking is not on the clock.
        self._spans = {}
        step = self.averager.step(wait=False, require_trigger=True, timeout=PATIENCE_SECONDS)
        _train(self._trainer, SLICES)
        while step.stage is not AveragingStage.AWAITING_TRIGGER and not step.done():
            time.sleep(0.05)
        self._time("subtract", self._subtract)
        sent = self._sample()
        self._time("average", lambda: (step.allow_allreduce(), step.result()))
        averaged = self._sample()
        self._time("outer step", partial(self._outer_step, UpdateConfig()))
        return _Played(self._spans, sent, averaged)

    def _time(self, name: str, work: Callable[[], object]) -> None:
        self._barrier.wait()
        began = time.monotonic()
        work()
        self._spans[name] = began, time.monotonic()
        self._barrier.wait()

    def _subtract(self) -> None:
        self._trainer.read_weights(self._local)
        with self.averager.get_tensors() as (shared,):
            torch.sub(self._weights, self._local, out=shared)

    def _outer_step(self, update: UpdateConfig) -> None:
        with self.averager.get_tensors() as (gradient,):
            if momentum := update.outer_momentum:
                torch.add(gradient, self._momentum, alpha=momentum, out=self._momentum)
                gradient.add_(self._momentum, alpha=momentum)
            self._weights.sub_(gradient, alpha=update.outer_rate)
        self._trainer.write_weights(self._weights)

    def _sample(self) -> np.ndarray:
        with self.averager.get_tensors() as (shared,):
            return np.array(shared[::_SAMPLE_STRIDE].numpy())


def measure_averager(setup: Setup, rounds: int) -> list[dict[str, float]]:
    """For each round, the seconds of `subtract`, `average` and `outer step`."""
    barrier: Barrier = FORK.Barrier(MINERS)
    first_peer: SimpleQueue[list[str]] = FORK.SimpleQueue()

    def job(rank: int, place: Place, tell: Tell) -> None:
        torch.set_num_threads(1)
        # Named shared memory, hivemind's default, would outlive the peers.
        torch.multiprocessing.set_sharing_strategy("file_descriptor")
        dht = _join(place, first_peer.get() if rank else [])
        for _ in range(0 if rank else MINERS - 1):
            first_peer.put([str(address) for address in dht.get_visible_maddrs()])
        peer, played = _Peer(setup, rank, dht, barrier), []
        for number in range(WARM_UP_ROUNDS + rounds):
            if number == WARM_UP_ROUNDS:
                place.shape(setup.megabits)
            played.append(peer.play())
        peer.averager.shutdown()
        dht.shutdown()
        tell(played[WARM_UP_ROUNDS:])

    with places(MINERS) as hosts:
        jobs = [(place, partial(job, rank, place)) for rank, place in enumerate(hosts)]
        seen = list(zip(*run_together(jobs, PATIENCE_SECONDS), strict=True))
    if not any(map(_averaged, seen)):
        raise RuntimeError("the baseline did not average its peers' values in any round")
    return [_seconds(peers) | {"incomplete": not _averaged(peers)} for peers in seen]


def _train(trainer: SleepingTrainer, steps: int) -> None:
    page: Tensor = torch.zeros(1, 2, dtype=torch.long)
    for _ in range(steps):
        trainer.step(page, 1.0)


def _join(place: Place, first_peer: list[str]) -> Any:
    return DHT(
        first_peer,
        start=True,
        host_maddrs=[f"/ip4/{place.address}/tcp/0"],
        nat_port_map=False,
        auto_nat=False,
        use_relay=False,
        check_if_identity_free=False,
    )


def _averaged(peers: tuple[_Played, ...]) -> bool:
    """The averager reports success even if it lost values. Such a round's time still counts."""
    mean = np.mean([peer.sent for peer in peers], axis=0)
    error = max(np.abs(peer.averaged - mean).max() for peer in peers)
    return bool(error <= _FP16_ERROR * np.abs(mean).max())


def _seconds(peers: tuple[_Played, ...]) -> dict[str, float]:
    return {
        name: max(peer.spans[name][1] for peer in peers) - min(p.spans[name][0] for p in peers)
        for name in peers[0].spans
    }
