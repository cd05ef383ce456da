"""The codec: a few bits for each value, with no bias in length.

Values are rounded in blocks. Each becomes an odd level, from 1 - 2^bits to 2^bits - 1, times its
block's scale. The least-error rounding shortens what it rounds, and needs an error buffer to make
up for that. Here the scale is chosen so that the rounded block, projected on the true one, has its
full length. What is left is noise at right angles, which cancels over miners and syncs.

A block lies within one row wherever rows are wide enough. No code stands for zero, so the row of a
token that nobody saw would otherwise move with its neighbours.

The same values give the same bytes on any device: every sum is of whole numbers that its type
holds exactly, and all else is one IEEE operation at a time. Rounding runs on the values' device.
Decoding is a table look-up and one product, on the device that wants the values.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from protocol.update import packing
from protocol.update.config import Bits
from protocol.update.packing import MIN_SCALE, Bytes, Floats
from protocol.update.sizes import Shape, block_width, ceil_div

Doubles = NDArray[np.float64]

_HOST = torch.device("cpu")
_GRID = 255
"""The squares of 256 whole numbers up to this stay below 2^24, so float32 adds them exactly."""
_STEP_IN_RMS = {2: 1.0, 4: 0.335}
"""The distance between even levels that loses least on normally distributed values."""


def chunk_values(device: torch.device) -> int:
    """How many values to work on at a time: what a core's cache holds, or keeps a GPU busy."""
    return 2**17 if device.type == "cpu" else 2**22


class Chunk(NamedTuple):
    """Neighbouring blocks of one width, which are worked on as the rows of a matrix."""

    values: slice
    blocks: slice
    width: int


class Blocks:
    """The blocks of some tensors that lie end to end. A tensor's last block may be narrower."""

    def __init__(self, shapes: Iterable[Shape]) -> None:
        self.counts: list[int] = []
        """How many blocks each tensor has."""
        self._runs: list[tuple[int, int]] = []
        for shape in shapes:
            whole, rest = divmod(math.prod(shape), width := block_width(shape))
            self.counts.append(whole + bool(rest))
            self._append(whole, width)
            self._append(bool(rest), rest)
        self.count = sum(self.counts)
        self.size = sum(count * width for count, width in self._runs)

    def payload_bytes(self, bits: Bits) -> int:
        return 2 * self.count + ceil_div(self.size * bits, 8)

    def chunks(self, device: torch.device = _HOST) -> Iterator[Chunk]:
        value = block = 0
        for count, width in self._runs:
            most = chunk_values(device) // width
            for done in range(0, count, most):
                rows = min(most, count - done)
                yield Chunk(slice(value, value + rows * width), slice(block, block + rows), width)
                value, block = value + rows * width, block + rows

    def norms(self, squares: Doubles) -> list[float]:
        """Each tensor's, from each block's sum of squares. `bincount` adds them in their order."""
        tensors = np.repeat(np.arange(len(self.counts)), self.counts)
        return [math.sqrt(each) for each in np.bincount(tensors, squares, len(self.counts))]

    def spread(self, factors: Iterable[float]) -> Floats:
        """For each block, its tensor's factor."""
        return np.repeat(np.fromiter(factors, np.float32), self.counts)

    def _append(self, count: int, width: int) -> None:
        if count and self._runs and self._runs[-1][1] == width:
            count += self._runs.pop()[0]
        if count:
            self._runs.append((count, width))


class Rounded:
    """A payload of the right length: a scale for each block, and then a code for each value.

    Bad scales raise `InvalidError`. There are no bad codes.
    """

    def __init__(self, payload: Bytes, blocks: Blocks, bits: Bits) -> None:
        self.scales = packing.unpack_scales(payload[: 2 * blocks.count])
        self._codes, self._blocks, self._bits = payload[2 * blocks.count :], blocks, bits

    def decode(self, out: Floats) -> None:
        for chunk in self._blocks.chunks():
            rows = out[chunk.values].reshape(-1, chunk.width)
            np.multiply(self._levels(chunk), self.scales[chunk.blocks, None], out=rows)

    def decoded(self, chunk: Chunk, device: torch.device) -> Tensor:
        """That chunk's values, flat."""
        scales = torch.from_numpy(self.scales[chunk.blocks, None]).to(device)
        if device.type == "cpu":  # numpy's look-up is the quicker one there
            levels = torch.from_numpy(self._levels(chunk))
        else:
            levels = self.levels_on(chunk, device)
        return levels.mul_(scales).view(-1)

    def levels_on(self, chunk: Chunk, device: torch.device) -> Tensor:
        """Only the packed codes go to the device."""
        words, inside = packing.words_of(self._codes, self._bits, chunk.values)
        indices = torch.from_numpy(words.astype("i4" if self._bits == 16 else "u1")).to(device)
        levels = _table(self._bits, device).index_select(0, indices.int())
        return levels.view(-1)[inside].view(-1, chunk.width)

    def add_to(self, total: Floats, factors: Iterable[float]) -> None:
        """Adds the values, those of each tensor times its factor."""
        scales = self.scales * self._blocks.spread(factors)
        for chunk in self._blocks.chunks():
            rows = self._levels(chunk)
            rows *= scales[chunk.blocks, None]
            total[chunk.values] += rows.reshape(-1)

    def norms(self) -> list[float]:
        """Each tensor's, and the same on every machine."""
        squares = np.square(self.scales, dtype=np.float64)
        for chunk in self._blocks.chunks():
            if self._bits == 1:
                squares[chunk.blocks] *= chunk.width
            else:
                rows = self._levels(chunk).astype("f8" if self._bits == 16 else "f4", copy=False)
                squares[chunk.blocks] *= np.vecdot(rows, rows)
        return self._blocks.norms(squares)

    def _levels(self, chunk: Chunk) -> Floats:
        words, inside = packing.words_of(self._codes, self._bits, chunk.values)
        levels: Floats = packing.levels(self._bits).take(words, axis=0, mode="wrap")
        return levels.reshape(-1)[inside].reshape(-1, chunk.width)


@cache
def _table(bits: int, device: torch.device) -> Tensor:
    return torch.from_numpy(packing.levels(bits)).to(device)


def encode(values: Tensor, blocks: Blocks, bits: Bits, device: torch.device | None = None) -> bytes:
    """Of flat values, on their own device or a chunk at a time on that one. Non-finite ones give a
    payload that `Rounded` refuses as non-finite."""
    scales, packed = np.empty(blocks.count, np.float32), []
    room = _room(device := device or values.device, blocks)
    waiting = np.empty(0, np.uint8)
    for chunk in blocks.chunks(device):
        floats, scale = _quantise(values[chunk.values].to(device).view(-1, chunk.width), bits, room)
        scales[chunk.blocks] = scale.cpu().numpy()[:, 0]
        codes = floats.to(torch.int8 if bits < 8 else torch.int32).cpu().numpy().reshape(-1)
        codes = codes.view(np.uint8) if bits < 8 else codes
        codes = np.concatenate([waiting, codes]) if len(waiting) else codes
        whole = len(codes) // 8 * 8
        packed.append(packing.pack_codes(codes[:whole], bits))
        waiting = codes[whole:]
    if len(waiting):
        last = packing.pack_codes(np.concatenate([waiting, np.zeros(8, np.uint8)])[:8], bits)
        packed.append(last[: ceil_div(len(waiting) * bits, 8)])
    return b"".join([packing.pack_scales(scales), *packed])


def rounded(values: Tensor, shape: Shape, bits: Bits) -> Tensor:
    """What a receiver decodes of a tensor of that shape. Non-finite values raise `InvalidError`."""
    blocks, out = Blocks([shape]), np.empty(values.shape, np.float32)
    payload = encode(values.detach().reshape(-1).float(), blocks, bits)
    Rounded(payload, blocks, bits).decode(out.reshape(-1))
    return torch.from_numpy(out).to(values.device)


def norms(values: Tensor, blocks: Blocks) -> list[float]:
    """Of each tensor in flat values: to three digits or so, and the same on every machine."""
    squares, room = np.empty(blocks.count), _room(values.device, blocks)
    for chunk in blocks.chunks(values.device):
        rows = values[chunk.values].view(-1, chunk.width)
        whole, unit = _on_grid(rows, room[0, : rows.numel()].view_as(rows))
        sums = whole.square_().sum(1, keepdim=True)
        squares[chunk.blocks] = unit.double().square_().mul_(sums).cpu().numpy()[:, 0]
    return blocks.norms(squares)


def _room(device: torch.device, blocks: Blocks) -> Tensor:
    """Three chunks to work in. Memory that is used again stays in the cache."""
    return torch.empty(
        3, min(blocks.size, chunk_values(device)), dtype=torch.float32, device=device
    )


def _on_grid(rows: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """The magnitudes as whole multiples of a unit for each row, and those units."""
    unit = torch.abs(rows, out=out).amax(1, keepdim=True).mul_(1 / _GRID).clamp_min_(MIN_SCALE)
    return out.div_(unit).round_(), unit


def _quantise(rows: Tensor, bits: Bits, room: Tensor) -> tuple[Tensor, Tensor]:
    """For each value its code, as a float in `room`; and for each row its scale."""
    whole, codes, spare = room[:, : rows.numel()].view(3, *rows.shape).unbind()
    half, unit = 2 ** (bits - 1), _on_grid(rows, whole)[1]
    squares = torch.mul(whole, whole, out=spare).sum(1, keepdim=True)
    if bits >= 8:
        # So many levels reach the row's peak, and shorten nothing. A hundredth is for bfloat16.
        scales = unit.mul_(1.01 * _GRID / 2**bits).mul_(squares.sign()).bfloat16().float()
        torch.abs(rows, out=codes).div_(scales.clamp_min(MIN_SCALE).mul_(2)).floor_()
        codes.clamp_max_(half - 1)
    else:
        along = whole.sum(1, keepdim=True)
        if bits > 1:
            # torch's root may be off in its last bit, which rounding from float64 hides.
            step = squares.double().mul_(_STEP_IN_RMS[bits] ** 2 / rows.shape[1]).sqrt_().float()
            torch.div(whole, step.clamp_min_(1), out=codes).floor_().clamp_max_(half - 1)
            along.add_(whole.mul_(codes).sum(1, keepdim=True), alpha=2)
        scales = (squares / along.clamp_min_(1)).mul_(unit).bfloat16().float()
    # A zero's sign follows its block's parity, or a weight with no gradient would drift one way.
    signs = torch.lt(rows, squares.remainder_(2).mul_(MIN_SCALE**2), out=spare)
    codes = signs if bits == 1 else codes.add_(signs, alpha=half)
    return codes, scales.masked_fill_(scales < MIN_SCALE, 0)
