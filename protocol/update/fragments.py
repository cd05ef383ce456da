"""The arithmetic of a sync under the linear rule, from a miner's send to its apply.

A fragment is a group of whole tensors, and fragments sync in turn while training goes on:

1. Each miner sends its `Progress` on the fragment, through `rounding`, and keeps no error.
2. The `mean` of what was sent, rounded again, is the result.
3. Each peer's `OuterStep` moves the fragment's global weights by the result.
4. Each miner applies the new weights, and keeps the progress that it has made since its send.

Steps 2 and 3 give the same bits on any device. Sums are of whole numbers, and each other
multiplication and addition is an operation of its own, which nothing can fuse.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from protocol.update.config import Bits
from protocol.update.packing import MIN_SCALE
from protocol.update.sizes import Shape

Tensors = Mapping[str, Tensor]

_MEAN_GRID = 2**30
_NORM_GRID = 2**14
"""The squares of 2^35 such whole numbers add up within 64 bits."""


@dataclass(frozen=True)
class SyncConfig:
    bits: Bits = 2
    result_bits: Bits = 2
    result_norm: float = 0.5
    """A result is lengthened to this share of a member's norm."""
    outer_momentum: float = 0.3
    lookahead: float = 0.3
    """Miners train this many momenta ahead of the global weights, to make up for the delay."""


def split(shapes: Mapping[str, Shape], count: int) -> list[list[str]]:
    """The tensors' names in that many fragments of nearly equal size; or one each, if fewer."""
    fragments = [list[str]() for _ in range(min(count, len(shapes)))]
    sizes = [0] * len(fragments)
    for name in sorted(shapes, key=lambda name: (-math.prod(shapes[name]), name)):
        smallest = sizes.index(min(sizes))
        fragments[smallest].append(name)
        sizes[smallest] += math.prod(shapes[name])
    return [sorted(names) for names in fragments]


class Progress:
    """A miner's live weights, and for each the reference from which its progress is counted."""

    def __init__(self, weights: Tensors) -> None:
        self._weights = weights
        self._references = {name: values.clone() for name, values in weights.items()}

    def send(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The progress since these tensors' last send, unrounded, with a gradient's sign."""
        progress = {}
        for name in names:
            progress[name] = self._references[name] - self._weights[name]
            self._references[name].copy_(self._weights[name])
        return progress

    def apply(self, public: Tensors) -> None:
        for name, values in public.items():
            self._weights[name].sub_(self._references[name]).add_(values)
            self._references[name].copy_(values)


def mean(sent: Tensor, result_norm: float) -> Tensor:
    """Of the members' values for one tensor, stacked in any order.

    Their noise cancels, so the larger the roster, the shorter its mean and the further that can be
    trusted. Lengthening it to a share of a member's norm is an outer rate that follows the roster.
    """
    whole, unit = _whole(sent, _MEAN_GRID)
    average = whole.sum(0).float().mul_(unit).mul_(1 / len(sent))
    wanted = _norm(sent).mul_(result_norm / math.sqrt(len(sent)))
    return average.mul_((wanted / _norm(average).clamp_min(MIN_SCALE)).clamp_min(1))


class OuterStep:
    """One fragment's global weights, under SGD with Nesterov momentum and a rate of 1."""

    def __init__(self, weights: Tensors, config: SyncConfig) -> None:
        self._config = config
        self.weights = {name: values.clone() for name, values in weights.items()}
        self.momenta = {name: torch.zeros_like(values) for name, values in weights.items()}

    def step(self, results: Tensors) -> None:
        beta = self._config.outer_momentum
        for name, weights in self.weights.items():
            momentum = self.momenta[name].mul_(beta).add_(results[name])
            weights.sub_((momentum * beta).add_(results[name]))

    def public(self) -> dict[str, Tensor]:
        """The weights that miners train from, and at which the factors are measured."""
        ahead = self._config.lookahead
        return {name: values - self.momenta[name] * ahead for name, values in self.weights.items()}


def _norm(values: Tensor) -> Tensor:
    whole, unit = _whole(values, _NORM_GRID)
    return whole.square_().sum().double().sqrt_().float().mul_(unit)


def _whole(values: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """The values as whole multiples of a unit, and that unit."""
    unit = values.abs().max().clamp_min_(MIN_SCALE).mul_(1 / grid)
    return (values / unit).round_().long(), unit
