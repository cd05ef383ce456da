"""Repeating a stretch of a miner's work from public things, and scoring what it sent.

Under the linear step a contribution depends only on the rows, the rates, the factors, the public
weights after each sync, and the steps at which the miner sent and applied each fragment. A replay
lacks the miner's momentum and its progress since each fragment's last sync, so it starts early with
neither. The progress is replaced within one outer step, and the momentum is forgotten within
`BURN_IN` steps.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from protocol.training.linear_step import MOMENTUM
from protocol.training.trainer import Trainer
from protocol.update.config import Bits
from protocol.update.layout import Span
from protocol.update.rounding import rounded

Tensors = Mapping[str, Tensor]

BURN_IN = math.ceil(math.log(0.01) / math.log(MOMENTUM))
"""Steps after which a hundredth of the momentum that the replay lacked is left."""


class Progress:
    """A miner's live weights, and as flat weights the reference from which its progress counts."""

    def __init__(self, weights: Tensors) -> None:
        self._live: list[tuple[Span, Tensor]] = []
        start = 0
        for name in sorted(weights):
            values = weights[name].view(-1)
            self._live.append((Span(start, start := start + len(values)), values))
        self.reference = torch.cat([values for _, values in self._live])

    def send(self, span: Span) -> Tensor:
        """The progress since that span's last send, unrounded, with a gradient's sign."""
        live, reference = torch.cat(self._views(span)), self.reference[span.slice]
        progress = reference - live
        reference.copy_(live)
        return progress

    def apply(self, span: Span, public: Tensor) -> None:
        """Moves to the span's new public weights, and keeps the progress that is not yet sent."""
        views, reference = self._views(span), self.reference[span.slice]
        moved = torch.cat(views).sub_(reference).add_(public)
        torch._foreach_copy_(views, moved.split([len(view) for view in views]))
        reference.copy_(public)

    def _views(self, span: Span) -> list[Tensor]:
        return [
            values[inside.within(own).slice]
            for own, values in self._live
            if (inside := own.overlap(span))
        ]


@dataclass(frozen=True)
class Step:
    page: Tensor
    rate_factor: float


@dataclass(frozen=True)
class Refresh:
    """The factors' roots from here on, as `InnerOptimizer.roots` lists them; ours will do."""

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


def replay(trainer: Trainer, start: Tensor, events: Iterable[Event]) -> Iterator[Tensor]:
    """For each `Send`, the unrounded contribution. Those of the first `BURN_IN` steps are off,
    unless the run itself began there.

    `start` is the public weights before the first event, which is a `Refresh`. The trainer is only
    room to work in: nothing that it held before has any effect.
    """
    trainer.write_weights(start)
    trainer.reset_optimizer()
    progress = Progress(trainer.weights)
    for event in events:
        match event:
            case Step(page, rate_factor):
                trainer.step(page, rate_factor)
            case Refresh(roots):
                for ours, given in zip(trainer.optimizer.roots(), roots, strict=True):
                    ours.copy_(given)
            case Send(span):
                yield progress.send(span)
            case Apply(span, weights):
                progress.apply(span, weights)


def score(received: Tensors, replayed: Tensors, bits: Bits) -> float:
    """1 less half the squared distance from the replay, rounded alike, in its own lengths.

    For equal lengths that is their cosine, but a wrong length counts too. Nothing scores above the
    honest contribution itself, however it is rounded. `received` may be a sample of the tensors.
    """
    distance = length = 0.0
    for name, values in received.items():
        due = rounded(replayed[name], tuple(values.shape), bits)
        distance += float((values - due).square().sum())
        length += float(due.square().sum())
    return 1 - distance / (2 * length) if length else float(distance == 0)
