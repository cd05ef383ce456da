"""Taking out of an update what any text would have taught, so that its own rows stand out.

Most of a row's gradient lies in a few directions that all rows share. Dividing each side of a
matrix by the gradients' covariance shrinks those, much as Shampoo's preconditioner does.
"""

import math
from collections.abc import Sequence
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional

from protocol.training.evaluator import Evaluator
from protocol.training.model.causal_lm import parameters
from protocol.training.optimizers import describe

BLOCK = 128
"""Covariances are kept in diagonal blocks of this side: 0.45 GB for a model of 1.1B."""
DAMPING = 0.3
"""Added to each covariance, as a share of its mean variance."""
LENGTH = 0.05
"""Of a whitened update, as a share of the weights' norm: far above what bfloat16 rounds away."""
_LEAST_GRADIENT = 0.1
"""As a share of the median matrix's, so that one that hardly matters cannot take all the length."""


class _Side:
    """The covariance of a matrix's rows, and later its inverse."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._side = size, min(size, BLOCK)
        count = math.ceil(size / self._side)
        self._blocks = torch.zeros(count, self._side, self._side, device=device)

    def add(self, gradient: Tensor) -> None:
        stack = self._stack(gradient)
        self._blocks.baddbmm_(stack, stack.mT)

    def invert(self) -> float:
        """Returns the sum of the gradients' squares."""
        squares = float(self._blocks.diagonal(dim1=1, dim2=2).sum())
        self._blocks.mul_(self._size / (squares or 1)).nan_to_num_(0, 0, 0)
        self._blocks.diagonal(dim1=1, dim2=2).add_(DAMPING)
        self._blocks = torch.linalg.inv_ex(self._blocks).inverse
        return squares

    def divide(self, matrix: Tensor) -> Tensor:
        return torch.bmm(self._blocks, self._stack(matrix)).flatten(0, 1)[: self._size]

    def _stack(self, matrix: Tensor) -> Tensor:
        padded = functional.pad(matrix, (0, 0, 0, -self._size % self._side))
        return padded.reshape(-1, self._side, matrix.shape[1])


class Whitener:
    """For the weights that the evaluator holds now, from a backward pass over each batch.

    Only hidden matrices count. A mark on the output layer can be made with no backward pass.
    """

    def __init__(self, evaluator: Evaluator, batches: Sequence[Tensor]) -> None:
        model = evaluator.network.model
        self._weights = parameters(model)
        matrices = [weight for weight in describe(model) if weight.hidden_matrix]
        self._sides = {
            each.name: [_Side(size, evaluator.device) for size in each.shape] for each in matrices
        }
        with evaluator.gradients(self._sides, self._add):
            for rows in batches:
                evaluator.backward(rows)
        lengths = self._lengths()
        norm = math.hypot(*(float(each.values.norm()) for each in matrices))
        scale = LENGTH * norm / (math.hypot(*lengths.values()) or 1)
        self._wanted = {name: scale * length for name, length in lengths.items()}

    def whiten(self) -> None:
        """The evaluator holds an update in place of weights. Replace it by its whitened form."""
        for name, weight in self._weights.items():
            if name not in self._wanted:
                weight.zero_()
                continue
            rows, columns = self._sides[name]
            unit = weight / weight.abs().max().clamp_min(1e-30)
            white = columns.divide(rows.divide(unit).T).T
            weight.copy_(white / white.norm().clamp_min(1e-12) * self._wanted[name])

    def _add(self, name: str, gradient: Tensor) -> None:
        rows, columns = self._sides[name]
        rows.add(gradient)
        columns.add(gradient.T)

    def _lengths(self) -> dict[str, float]:
        """Inverse to the gradient's RMS, which gives every layer a like say in a row's gain."""
        sizes = {}
        for name, sides in self._sides.items():
            squares = min(side.invert() for side in sides)
            if 0 < squares < math.inf:
                sizes[name] = math.sqrt(squares / self._weights[name].numel())
        least = _LEAST_GRADIENT * median(sizes.values() or [0])
        return {name: 1 / max(size, least) for name, size in sizes.items()}
