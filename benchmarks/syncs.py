"""A swarm in one process whose fragments sync in turn, made of the product's rule and codec.

There is no network. A result is applied some steps after its send, while the miners train on.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.lab import Lab
from benchmarks.stacked import Graphed, StackedMiners
from protocol.replay import Apply, Event, Refresh, Send, Step
from protocol.training import factors
from protocol.training.config import InnerConfig
from protocol.training.optimizers import Muon
from protocol.training.trainer import Trainer
from protocol.update.fragments import OuterStep, Progress, SyncConfig, Tensors, mean, split
from protocol.update.rounding import payload_bytes, rounded


@dataclass(frozen=True)
class Plan:
    """With no `sync` it is data-parallel training: one model, and a page is its whole batch."""

    inner: InnerConfig
    sync: SyncConfig | None
    peers: int
    outer_steps: int
    period: int = 1
    """Inner steps between two syncs of one fragment."""
    warmup: float = 0.0
    """A share of the run. The rate also falls in a line to zero, over the whole run."""
    muon_share: float | None = None
    """In place of Nesterov's share of momentum in Muon's direction."""

    @property
    def steps(self) -> int:
        return self.outer_steps * self.period

    @property
    def rows(self) -> int:
        return self.steps * self.peers * self.inner.batch_size

    @property
    def fragments(self) -> int:
        return math.gcd(self.period, 4)

    @property
    def delay(self) -> int:
        """The link is always busy: a result comes when the next fragment is sent."""
        return self.period // self.fragments

    @property
    def refreshes(self) -> list[int]:
        return list(factors.refresh_steps(self.steps)) if self.inner.optimizer == "kron" else []

    @property
    def sample_rows(self) -> int:
        return factors.sample_rows(self.inner.batch_size, self.inner.sequence_length)

    def rate_factor(self, step: int) -> float:
        return (1 - step / self.steps) * min((step + 1) / max(self.warmup * self.steps, 1), 1)


def deal(lab: Lab, plan: Plan, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """The pages by step and miner, and the public rows by refresh. No row comes twice."""
    pages = lab.dealt(0, plan.rows).unflatten(0, (plan.steps, plan.peers, -1))
    count = len(plan.refreshes)
    samples = lab.dealt(1, count * plan.sample_rows).unflatten(0, (count, plan.sample_rows))
    return pages.to(device), samples.to(device)


class Trainers:
    """Miners with a product's `Trainer` each. The first measures the factors for all."""

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = trainers
        self.optimizers = [trainer.optimizer for trainer in trainers]
        self.weights = [{k: v[None] for k, v in trainer.weights.items()} for trainer in trainers]

    def step(self, pages: Tensor, rate_factor: float) -> None:
        for trainer, page in zip(self.trainers, pages, strict=True):
            trainer.step(page, rate_factor)

    def refresh_factors(self, public: Tensors, rows: Tensor) -> None:
        roots = measure_factors(self.trainers[0], public, rows)
        for optimizer in self.optimizers[1:]:
            torch._foreach_copy_(optimizer.roots(), roots)


def measure_factors(trainer: Trainer, public: Tensors, rows: Tensor) -> list[Tensor]:
    """The trainer's live roots, after a refresh at those weights. It gets its own weights back."""
    live = list(trainer.weights.values())
    own = [values.clone() for values in live]
    torch._foreach_copy_(live, [public[name] for name in trainer.weights])
    trainer.refresh_factors(rows)
    torch._foreach_copy_(live, own)
    return trainer.optimizer.roots()


class Swarm:
    """Muon's and AdamW's miners keep what rounding loses, in an error buffer."""

    def __init__(self, plan: Plan, miners: StackedMiners | Trainers) -> None:
        self.plan, self._miners = plan, miners
        for group in (group for each in miners.optimizers for group in each.groups):
            if isinstance(group, Muon) and plan.muon_share:
                group.momentum_share = plan.muon_share
        self._first = {name: stack[0] for name, stack in miners.weights[0].items()}
        self._shapes = {name: tuple(values.shape) for name, values in self._first.items()}
        self._sync = plan.sync or SyncConfig()
        self._names = split(self._shapes, plan.fragments) if plan.sync else []
        self._outer = [
            OuterStep({name: self._first[name] for name in names}, self._sync)
            for names in self._names
        ]
        self._public = {k: v for outer in self._outer for k, v in outer.public().items()}
        self._progress = [Progress(weights) for weights in miners.weights]
        self._results = {name: torch.zeros_like(values) for name, values in self._first.items()}
        self.first_progress = {name: values.clone() for name, values in self._results.items()}
        """What the first miner last sent of each tensor, before rounding."""
        self._errors = {
            name: values.new_zeros(plan.peers, *values.shape)
            for name, values in self._first.items()
            if plan.inner.optimizer != "kron"
        }

    def play(self, pages: Tensor, samples: Tensor) -> Iterator[Event]:
        """Yields the first miner's events, each once it has happened, with live tensors.

        `pages` and `samples` are from `deal`.
        """
        plan, device = self.plan, next(iter(self._first.values())).device
        fragments = range(len(self._names))
        sends = [Graphed(partial(self._send, number), device) for number in fragments]
        applies = [Graphed(partial(self._apply, number), device) for number in fragments]
        refreshes = dict(zip(plan.refreshes, samples, strict=True))
        flying: int | None = None
        for step in range(plan.steps):
            if step in refreshes:
                self._miners.refresh_factors(self.public(), refreshes[step])
                yield Refresh(self._miners.optimizers[0].roots())
            self._miners.step(pages[step], plan.rate_factor(step))
            yield Step(pages[step, 0], plan.rate_factor(step))
            if flying is not None and (step + 1) % plan.delay == 0:
                applies[flying]()
                yield Apply({name: self._public[name] for name in self._names[flying]})
            if self._names and (step + 1) % plan.delay == 0:
                flying = step // plan.delay % len(self._names)
                sends[flying]()
                yield Send(self._names[flying])
        for number in fragments:  # What is still in the miners' weights.
            if number != flying:
                sends[number]()
            applies[number]()

    def train(self, pages: Tensor, samples: Tensor) -> Tensor:
        """The global weights at the end, as flat weights."""
        for _ in self.play(pages, samples):
            pass
        named = self._first | {k: v for outer in self._outer for k, v in outer.weights.items()}
        return torch.cat([values.flatten() for values in named.values()]).cpu()

    def public(self) -> Tensors:
        return self._public or self._first

    def bytes_moved(self) -> int:
        """By one peer in the whole run: its contributions, and the results."""
        widths = (self._sync.bits, self._sync.result_bits)
        each = sum(payload_bytes(shape, bits) for shape in self._shapes.values() for bits in widths)
        return each * self.plan.outer_steps

    def _send(self, number: int) -> None:
        config, made = self._sync, [each.send(self._names[number]) for each in self._progress]
        for name in self._names[number]:
            progress, shape = torch.cat([each[name] for each in made]), self._shapes[name]
            self.first_progress[name].copy_(progress[0])
            if name in self._errors:
                sent = rounded(
                    self._errors[name].add_(progress), shape, config.bits, unbiased=False
                )
                self._errors[name].sub_(sent)
            else:
                sent = rounded(progress, shape, config.bits)
            self._results[name].copy_(
                rounded(mean(sent, config.result_norm), shape, config.result_bits)
            )

    def _apply(self, number: int) -> None:
        self._outer[number].step(self._results)
        public = self._outer[number].public()
        for name, values in public.items():
            self._public[name].copy_(values)
        for progress in self._progress:
            progress.apply(public)
