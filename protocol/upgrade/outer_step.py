"""The outer step of versions 1 and 2, which takes an old checkpoint through the rounds after it.

It must give the bits that the old peers got, so no operation here may be fused or reordered. The
caller checks each result against its seal before, and each piece after.
"""

import math
import struct
from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from protocol.spec.signed import Document
from protocol.update.layout import Span
from protocol.update.sizes import Shape, ceil_div

_HEADER = struct.Struct("<BBHI")
_DENSE, _BLOCK, _GROUP = 1, 256, 64
_BAND_ROWS, _WIDEST = 128, 2**18
_PEAK, _GRID = 2**14, 2.0**24


def step(
    update: Document,
    shapes: list[Shape],
    span: Span,
    state: tuple[Tensor, Tensor | None],
    result: bytes,
) -> None:
    """In place. `state` has that piece's weights and momentum, and `shapes` all tensors by name."""
    (weights, momentum), (_, kind, bits, count) = state, _HEADER.unpack_from(result)
    data = result[_HEADER.size :]
    if bits == 32:  # running statistics, whose mean replaces them
        weights.copy_(torch.from_numpy(np.frombuffer(data, "<f4").copy()))
        return
    values = _dense(data, bits, count) if kind == _DENSE else _sparse(data, bits, count, span.size)
    gradient = torch.from_numpy(values)
    if momentum is not None:
        gradient.add_(
            momentum.mul_(update["outer_momentum"]).add_(gradient) * update["outer_momentum"]
        )
    for band, width in _bands(shapes, span) if update.get("orthogonalise") else ():
        gradient[band] = _orthogonalise(gradient[band].view(-1, width)).reshape(-1)
    weights.sub_(gradient.mul_(update["outer_rate"]))


def _dense(data: bytes, bits: int, count: int) -> NDArray[np.float32]:
    blocks, top = ceil_div(count, _BLOCK), np.float32(2**bits - 1)
    levels = (2 * _codes(data[2 * blocks :], bits).astype(np.float32) - top) / top
    values: NDArray[np.float32] = levels.reshape(blocks, _BLOCK) * _scales(data[: 2 * blocks])
    return values.reshape(-1)[:count]


def _sparse(data: bytes, bits: int, count: int, size: int) -> NDArray[np.float32]:
    """Groups of entries that share their levels, and then the Rice-coded gaps between them."""
    spread, groups = np.zeros(size, np.float32), ceil_div(count, _GROUP)
    if not count:
        return spread
    gaps_at = groups * (3 + _GROUP * bits // 8)
    floor = np.frombuffer(data[2 * groups : 3 * groups], np.uint8)[:, None] / np.float32(255)
    codes = _codes(data[3 * groups : gaps_at], bits).reshape(groups, _GROUP)
    levels = (codes >> 1) / np.float32(max(2 ** (bits - 1) - 1, 1)) * (1 - floor) + floor
    values = levels * _scales(data[: 2 * groups]) * (1 - 2 * (codes & 1).astype(np.float32))
    low, plane = max(((size - count) // count).bit_length() - 1, 0), 8 * ceil_div(count, 8)
    stream = np.unpackbits(np.frombuffer(data[gaps_at:], np.uint8), bitorder="little")
    planes = stream[: low * plane].reshape(low, plane)[:, :count].astype(np.int64)
    remainders, order = (planes << np.arange(low)[:, None]).sum(axis=0), np.arange(count)
    indices = ((np.flatnonzero(stream[low * plane :]) - order) << low) + remainders.cumsum() + order
    spread[indices] = values.reshape(-1)[:count]
    return spread


def _scales(data: bytes) -> NDArray[np.float32]:
    return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)[:, None]


def _codes(data: bytes, bits: int) -> NDArray[np.uint16]:
    if bits == 16:
        return np.frombuffer(data, "<u2")
    shifts = np.arange(0, 8, bits, dtype=np.uint16)
    codes: NDArray[np.uint16] = (np.frombuffer(data, np.uint8)[:, None] >> shifts) & (2**bits - 1)
    return codes.reshape(-1)


def _bands(shapes: list[Shape], piece: Span) -> Iterator[tuple[slice, int]]:
    """The whole rows that each matrix has in the piece, in even bands, with their width."""
    offsets = pairwise([0, *accumulate(map(math.prod, shapes))])
    for shape, (first, last) in zip(shapes, offsets, strict=True):
        inside = piece.overlap(Span(first, last))
        if inside and len(shape) > 1 and 1 < (width := shape[-1]) <= _WIDEST:
            start = inside.start + (first - inside.start) % width
            rows = max(inside.stop - start, 0) // width
            count = ceil_div(rows, _BAND_ROWS)
            cuts = (
                start - piece.start + rows * n // (count or 1) * width for n in range(count + 1)
            )
            yield from ((slice(*ends), width) for ends in pairwise(cuts))


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz on a grid, on which float64 adds exactly in any order."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    x, unit = _whole(matrix)
    if unit < 2.0**-60:
        return matrix
    gram = x @ x.T
    squares = float(gram.trace())
    _on_grid(gram.mul_(1 / squares)).diagonal().add_(len(gram) / _GRID)
    product = torch.eye(len(gram), dtype=gram.dtype)
    for _ in range(5):
        factor = (gram @ gram).mul_(2.0315).add_(gram * -4.7750)
        factor.diagonal().add_(3.4445)
        product = _on_grid((_on_grid(factor) @ product).mul_(0.25))
        gram = _on_grid(_on_grid(factor @ gram) @ factor)
    even = (product @ x).float().add_(0.0)
    whole, even_unit = _whole(even.view(-1))
    norm = math.sqrt(sum(int(chunk @ chunk) for chunk in whole.split(2**16))) * even_unit
    return even.mul_(math.sqrt(squares) / norm).mul_(unit)


def _whole(values: Tensor) -> tuple[Tensor, float]:
    unit = float(values.abs().max()) / _PEAK
    return values.double().mul_(1 / (unit or 1)).round_(), unit


def _on_grid(matrix: Tensor) -> Tensor:
    return matrix.mul_(_GRID).round_().mul_(1 / _GRID)
