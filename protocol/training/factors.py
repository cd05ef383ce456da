"""The Kronecker factors of the linear inner step: how they are measured, rooted and applied.

For a matrix with gradient G, the factors are running means of G·Gᵀ (left) and Gᵀ·G (right), where
each G is the gradient of one public row at the public weights. So they are a function of public
things, and every peer measures its own. They need not be bit-identical: the damping keeps their
roots well conditioned, so that bfloat16 and float32 passes give nearly the same step.

Gradients are all that is needed, so any parameter has factors, whatever layer uses it. A tensor of
three dimensions is a stack of experts, each with its own.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from protocol.training.memory import factor_blocks

MEMORY = 0.6
"""The share of a factor that a refresh keeps. With none, a direction that one sample happens to
lack is amplified until the next, and the loss spikes."""
DAMPING = 1e-2
"""Added to a factor's eigenvalues, as a share of their mean."""
VOCABULARY_DAMPING = 1.0
"""A sample lacks most of a vocabulary. So frequent tokens are slowed, and none is sped up."""
REFRESHES = 64
"""In a run, besides the more frequent ones of its start."""
SHORTEST_GAP = 16
"""Steps between two of those. A refresh costs a step or more, so a short run has fewer."""
SAMPLE_TOKENS = 4096
REFRESH_SHARE = 1 / 16
"""The most that measuring costs, beside the training, once a run is under way."""
STEPS_A_PAGE = 3
"""What measuring costs for a page of rows: each has a pass of its own, and then come the roots."""
_FLOOR = 1e-5
"""The least eigenvalue of a block, as a share of its norm: a hundred times float32's rounding."""

Side = Literal["left", "right"]


def refresh_steps(steps: int) -> Iterator[int]:
    """Before which of a run's steps the factors are measured. Gradients change fastest at the
    start, so there the factors are never older than a quarter of the run so far."""
    step, gap = 0, max(round(steps / REFRESHES), SHORTEST_GAP)
    while step < steps:
        yield step
        step += max(min(step // 4, gap), 1)


def refresh_gap(steps: int, batch_size: int, sequence_length: int) -> float:
    """After so many of a run's steps, how many may pass between two measurements. Gradients change
    fastest at the start, so there one comes whenever the run has grown by half, unless they would
    take longer than the steps. Later, they cost a sixteenth of the training at most."""
    cost = STEPS_A_PAGE * sample_rows(batch_size, sequence_length) / batch_size
    return min(max(steps / 2, cost), max(cost / REFRESH_SHARE, REFRESHES))


def sample_rows(batch_size: int, sequence_length: int) -> int:
    """The rows of a refresh: a page, or more if a page is too few tokens to measure on."""
    return max(batch_size, math.ceil(SAMPLE_TOKENS / sequence_length))


class Factor:
    """One side's factor for each of some matrices, as diagonal blocks.

    Values come as `[tensors, copies, experts, rows, columns]`. The copies are samples or miners,
    and share the factor. A refresh is `begin`, any number of `add`s, and `finish`.

    A `lean` one takes a quarter of the room on its device, at the same precision: it stores one
    triangle of each block, which is symmetric, and leaves the running mean on the host.
    """

    def __init__(
        self,
        side: Side,
        shape: tuple[int, int, int, int],
        device: torch.device,
        diagonal_damping: float | None = None,
        *,
        lean: bool = False,
    ) -> None:
        """`shape` has no copies. With `diagonal_damping`, only the diagonal is kept."""
        tensors, experts, rows, columns = shape
        self._is_left = side == "left"
        self._size, other = (rows, columns) if self._is_left else (columns, rows)
        count, width = (self._size, 1) if diagonal_damping else factor_blocks(self._size, other)
        self._damping = diagonal_damping or DAMPING
        self._count, self._width, self._is_packed = count, width, lean and width > 1
        eye = self._packed(torch.eye(width, device=device))
        self.root = eye.expand(tensors, experts, count, *eye.shape).clone()
        """The factor to the power of -1/2. During a refresh it holds the sample's sum instead."""
        self._mean = torch.zeros_like(self.root, device="cpu" if lean else device)

    @property
    def state(self) -> tuple[Tensor, Tensor]:
        return self._mean, self.root

    def apply(self, values: Tensor) -> Tensor:
        """It may overwrite the values."""
        if self._width == 1:
            scales = self.root.flatten(2)[:, None]
            return values.mul_(scales[..., None] if self._is_left else scales[..., None, :])
        root = self._unpacked(self.root)
        if self._is_left:
            mixed = torch.einsum("tebij,tsebjc->tsebic", root, self._blocks(values))
            return mixed.flatten(3, 4)[..., : self._size, :]
        mixed = torch.einsum("tserbi,tebij->tserbj", self._blocks(values), root)
        return mixed.flatten(4)[..., : self._size]

    def begin(self, *, fresh: bool = False) -> None:
        if fresh:
            self._mean.zero_()
        self.root.zero_()

    def add(self, gradients: Tensor) -> None:
        blocks = self._blocks(gradients)
        if self._width == 1:
            self.root += blocks.square().sum((1, 5 if self._is_left else 3))[..., None]
        else:
            formula = "tsebic,tsebjc->tebij" if self._is_left else "tserbi,tserbj->tebij"
            self.root += self._packed(torch.einsum(formula, blocks, blocks))

    def finish(self) -> None:
        """Each sample counts alike, however large the gradients of its time were.

        The damping is a share of all experts' mean. So an expert that few rows reached is damped
        more, and one that none reached has no preconditioner.
        """
        sample, mean = self._unpacked(self.root), self._unpacked(self._mean.to(self.root.device))
        sample /= self._level(sample).mean(1, keepdim=True)
        level = self._level(mean.lerp_(sample.nan_to_num_(0, 0, 0), 1 - MEMORY))
        self._mean.copy_(self._packed(mean))
        damping = (self._damping * level.mean(1, keepdim=True) / level).nan_to_num_(1).clamp_max_(1)
        damped = torch.div(mean, level, out=sample).nan_to_num_(0, 0, 0)
        damped.diagonal(dim1=-2, dim2=-1).add_(damping[..., 0])
        self.root.copy_(damped.rsqrt() if self._width == 1 else self._packed(inverse_root(damped)))

    def _packed(self, blocks: Tensor) -> Tensor:
        if not self._is_packed:
            return blocks
        return blocks.flatten(-2).index_select(-1, _triangle(self._width, blocks.device)[0])

    def _unpacked(self, stored: Tensor) -> Tensor:
        if not self._is_packed:
            return stored
        blocks = stored.index_select(-1, _triangle(self._width, stored.device)[1])
        return torch.unflatten(blocks, -1, (self._width, self._width))

    def _level(self, blocks: Tensor) -> Tensor:
        """Each matrix's mean eigenvalue."""
        return blocks.diagonal(dim1=-2, dim2=-1).sum((-2, -1))[..., None, None, None] / self._size

    def _blocks(self, values: Tensor) -> Tensor:
        count, width = self._count, self._width
        if spare := count * width - self._size:
            values = functional.pad(values, (0, 0, 0, spare) if self._is_left else (0, spare))
        return torch.unflatten(values, 3 if self._is_left else 4, (count, width))


@cache
def _triangle(width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where the lower triangle's values lie in a flat square, and where the square's lie in it."""
    rows, columns = torch.tril_indices(width, width, device=device)
    each = torch.arange(width, device=device)
    lower, left = torch.maximum(each, each[:, None]), torch.minimum(each, each[:, None])
    return rows * width + columns, (lower * (lower + 1) // 2 + left).flatten()


def inverse_root(matrices: Tensor) -> Tensor:
    """Of positive definite matrices, by the coupled Newton-Schulz iteration.

    It takes only products. On a GPU `eigh` handles one matrix at a time and waits for each, and a
    model has thousands. Each turn is stretched as far as the least eigenvalue allows (Chen and
    Chow, 2014), which halves their number.
    """
    norm: Tensor = torch.linalg.matrix_norm(matrices, keepdim=True) * (1 + _FLOOR)
    eye = torch.eye(matrices.shape[-1], device=matrices.device)
    root = (matrices / norm + _FLOOR * eye).flatten(0, -3)
    inverse = eye.expand_as(root)
    least = math.sqrt(_FLOOR / 2)  # The eigenvalues of root·inverse lie from its square to 1.
    while least < 1 - _FLOOR:
        stretch = 0.99 * math.sqrt(3 / (1 + least + least**2)) if least < 0.9 else 1
        turn = torch.baddbmm(eye, inverse, root, beta=1.5 * stretch, alpha=-0.5 * stretch**3)
        root, inverse = root @ turn, turn @ inverse
        least *= 1.5 * stretch - 0.5 * stretch**3 * least**2
    return inverse.view_as(matrices) * norm.rsqrt()
