"""Norms and orthogonalisation that give the same bits on every machine and device.

A sum of floats depends on its order, which each BLAS chooses for itself. So every operand here is
first rounded to a grid on which all products and partial sums fit float64's 53 bits. Then nothing
is rounded within a sum, and its order cannot matter.
"""

import math

import torch
from torch import Tensor

from protocol.update import packing

PEAK = 2**14
"""Values become whole numbers up to this, so that 2^25 squares add up exactly."""
GRID = 2.0**24
"""Small matrices hold multiples of 1 / GRID. Their rows and columns are so short that no partial
sum of a product exceeds 32 (by Cauchy-Schwarz), and 32 * GRID^2 is 2^53."""

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def norm(values: Tensor) -> float:
    """The Euclidean norm of a vector, to about four digits."""
    whole, unit = _whole(values)
    squares = sum(int(chunk @ chunk) for chunk in whole.split(packing.CHUNK))
    return math.sqrt(squares) * unit


def orthogonalise(matrix: Tensor) -> Tensor:
    """A matrix of the same norm and singular vectors, whose singular values are nearly even.

    This is Muon's Newton-Schulz iteration. It runs on the Gram matrix of the short side, so that
    the long side is multiplied only twice.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x, unit = _whole(matrix)
    if unit < packing.MIN_SCALE:
        return matrix
    a, b, c = _NEWTON_SCHULZ
    gram = x @ x.T
    squares = float(gram.trace())
    _on_grid(gram.mul_(1 / squares))
    # Rounding can leave an eigenvalue below zero, which the iteration would blow up.
    gram.diagonal().add_(len(gram) / GRID)
    # A factor's eigenvalues are below 4, so a quarter of each keeps their product below 1.
    product = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for _ in range(_ITERATIONS):
        factor = (gram @ gram).mul_(c).add_(gram * b)
        factor.diagonal().add_(a)
        _on_grid(factor)
        product = _on_grid((factor @ product).mul_(0.25))
        gram = _on_grid(_on_grid(factor @ gram) @ factor)
    # The sign of a zero sum does depend on the order. Adding zero makes it positive.
    even = (product @ x).float().add_(0.0)
    return even.mul_(math.sqrt(squares) / norm(even.view(-1))).mul_(unit)


def _whole(values: Tensor) -> tuple[Tensor, float]:
    """The values as whole multiples of a unit, in float64, and that unit."""
    unit = float(values.abs().max()) / PEAK
    return values.double().mul_(1 / (unit or 1)).round_(), unit


def _on_grid(matrix: Tensor) -> Tensor:
    return matrix.mul_(GRID).round_().mul_(1 / GRID)
