"""A swarm in one process whose fragments sync in turn, made of the product's rule and codec.

There is no network. A result is applied some steps after its send, while the miners train on.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.exchange import Exchange, Tensors
from benchmarks.lab import Lab
from benchmarks.stacked import StackedMiners
from protocol.training import factors
from protocol.training.config import InnerConfig
from protocol.training.model.causal_lm import unflatten
from protocol.training.optimizers import Muon
from protocol.training.trainer import Trainer
from protocol.update.config import UpdateConfig
from protocol.update.layout import Span

SLOWDOWN = 4
"""A slow member takes one step while the others take this many."""


@dataclass(frozen=True)
class Step:
    page: Tensor
    rate_factor: float


@dataclass(frozen=True)
class Refresh:
    """The factors' roots from here on, as `InnerOptimizer.roots` lists them."""

    roots: Sequence[Tensor]


@dataclass(frozen=True)
class Send:
    """The miner sends its progress on one fragment."""

    span: Span


@dataclass(frozen=True)
class Apply:
    """The miner moves one fragment to the public weights that a sync gave."""

    span: Span
    weights: Tensor


Event = Step | Refresh | Send | Apply


@dataclass(frozen=True)
class Plan:
    """With no `sync` it is data-parallel training: one model, and a page is its whole batch."""

    inner: InnerConfig
    sync: UpdateConfig | None
    peers: int
    outer_steps: int
    period: int = 1
    """Inner steps between two syncs of one fragment."""
    warmup: float = 0.0
    """A share of the run. The rate also falls in a line to zero, over the whole run."""
    muon_share: float | None = None
    """In place of Nesterov's share of momentum in Muon's direction."""
    slow: int = 0
    """Slow members beside the `peers`. Steps, and so time, are counted by the fast ones."""

    @property
    def steps(self) -> int:
        return self.outer_steps * self.period

    @property
    def rows(self) -> int:
        return (
            self.steps * self.peers + self.steps // SLOWDOWN * self.slow
        ) * self.inner.batch_size

    @property
    def fragments(self) -> int:
        return math.gcd(self.period, self.sync.fragments if self.sync else 1)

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
    """The pages by step and miner, and the public rows by refresh. No row comes twice.

    The fast members get the same pages whoever is added. A slow one keeps a page while it works.
    """
    rows = lab.dealt(0, plan.steps * plan.peers * plan.inner.batch_size)
    pages = rows.unflatten(0, (plan.steps, plan.peers, -1))
    count = len(plan.refreshes)
    sampled, slow_rows = count * plan.sample_rows, plan.rows - len(rows)
    samples, slow = lab.dealt(1, sampled + slow_rows).split([sampled, slow_rows])
    if plan.slow:
        slow = slow.unflatten(0, (-1, plan.slow, plan.inner.batch_size))
        pages = torch.cat([pages, slow.repeat_interleave(SLOWDOWN, 0)], 1)
    samples = samples.unflatten(0, (count, plan.sample_rows))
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


Miners = StackedMiners | Trainers


class Swarm:
    def __init__(self, plan: Plan, miners: Miners, slow: Miners | None = None) -> None:
        self.plan, self._miners, self._slow = plan, miners, slow
        everybody = [miners, slow] if slow else [miners]
        for optimizer in (optimizer for each in everybody for optimizer in each.optimizers):
            for group in optimizer.groups:
                if isinstance(group, Muon) and plan.muon_share:
                    group.momentum_share = plan.muon_share
        members: list[Tensors] = [
            dict(zip(stacks, values, strict=True))
            for each in everybody
            for stacks in each.weights
            for values in zip(*stacks.values(), strict=True)
        ]
        self._first = members[0]
        config = replace(plan.sync or UpdateConfig(), fragments=plan.fragments)
        self.exchange = Exchange(config, members)

    def play(self, pages: Tensor, samples: Tensor) -> Iterator[Event]:
        """Yields the first miner's events, each once it has happened, with live tensors.

        `pages` and `samples` are from `deal`.
        """
        plan, exchange, flying = self.plan, self.exchange, None
        refreshes = dict(zip(plan.refreshes, samples, strict=True))
        for step in range(plan.steps):
            if step in refreshes:
                yield self._refresh(refreshes[step])
            self._miners.step(pages[step, : plan.peers], plan.rate_factor(step))
            if self._slow and (step + 1) % SLOWDOWN == 0:
                self._slow.step(pages[step, plan.peers :], plan.rate_factor(step))
            yield Step(pages[step, 0], plan.rate_factor(step))
            if plan.sync and (step + 1) % plan.delay == 0:
                if flying:
                    exchange.apply(flying)
                    yield Apply(flying, exchange.public[flying.slice])
                flying = exchange.fragments[step // plan.delay % len(exchange.fragments)]
                exchange.send(flying, self._steps(step + 1))
                yield Send(flying)

    def train(self, pages: Tensor, samples: Tensor) -> Tensor:
        """The global weights at the end, as flat weights."""
        for _ in self.play(pages, samples):
            pass
        if self.plan.sync:
            return self.exchange.finish(self._steps(self.plan.steps)).cpu()
        return torch.cat([values.flatten() for values in self._first.values()]).cpu()

    def public(self) -> Tensors:
        shapes = {name: tuple(values.shape) for name, values in self._first.items()}
        return unflatten(self.exchange.public, shapes) if self.plan.sync else self._first

    def _steps(self, of_fast: int) -> list[int]:
        return [of_fast] * self.plan.peers + [of_fast // SLOWDOWN] * self.plan.slow

    def _refresh(self, rows: Tensor) -> Refresh:
        self._miners.refresh_factors(self.public(), rows)
        roots = self._miners.optimizers[0].roots()
        for optimizer in self._slow.optimizers if self._slow else ():
            torch._foreach_copy_(optimizer.roots(), roots)
        return Refresh(roots)
