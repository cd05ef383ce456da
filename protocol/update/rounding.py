"""The linear rule's codec: a few bits for each value of a tensor, with no bias in length.

The least-error rounding shortens what it rounds, and needs an error buffer to make up for that.
Here each block's scale is chosen so that the rounded block, projected on the true one, has its full
length. What is left is noise at right angles, which cancels over miners and syncs.

A block lies within one row wherever rows are wide enough. No code stands for zero, so the row of a
token that nobody saw would otherwise move with its neighbours.

The same values give the same bytes on any device: every sum is of whole numbers below 2^24, and
all else is one IEEE operation at a time.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from protocol.base.errors import InvalidError
from protocol.update import packing
from protocol.update.config import Bits
from protocol.update.packing import MIN_SCALE, Bytes, Kind
from protocol.update.sizes import BLOCK, HEADER_BYTES, ceil_div

Shape = tuple[int, ...]

_NARROWEST = 32
_GRID = 255
_STEP_IN_RMS = {1: 1.0, 2: 1.0, 4: 0.335}
"""The distance between even levels that loses least on normally distributed values."""


def rounded(values: Tensor, shape: Shape, bits: Bits, *, unbiased: bool = True) -> Tensor:
    """What a receiver decodes. `values` is one tensor of that shape, or a stack of them.

    For a sender that does keep its error, `unbiased=False` gives the scales with the least.
    """
    levels, scales = _quantise(values, shape, bits, unbiased)
    return _values(levels, scales, shape).view(values.shape)


def encode(values: Tensor, bits: Bits) -> bytes:
    """Non-finite values give a payload that `decode` refuses as non-finite."""
    levels, scales = _quantise(values, tuple(values.shape), bits, unbiased=True)
    codes = levels.add_(2**bits - 1).mul_(0.5).nan_to_num_().to(torch.uint8).flatten()
    codes = functional.pad(codes, (0, -len(codes) % 8))
    head = packing.header(Kind.ROWS, bits, values.numel())
    body = packing.pack_codes(codes.cpu().numpy(), bits)
    return head + packing.pack_scales(scales.flatten().cpu().numpy()) + body


def read_scales(payload: Bytes, shape: Shape, bits: Bits) -> Tensor:
    """Bad bytes raise `InvalidError`. If these pass, so does the whole payload."""
    count, length = packing.read_header(payload, Kind.ROWS, bits), payload_bytes(shape, bits)
    if (count, len(payload)) != (math.prod(shape), length):
        raise InvalidError(
            f"wrong length: {len(payload)} bytes for {count} values, but a tensor of shape "
            f"{shape} takes {length}"
        )
    stop = HEADER_BYTES + 2 * _blocks(shape)[0]
    return torch.from_numpy(packing.unpack_scales(payload[HEADER_BYTES:stop]))


def decode(payload: Bytes, shape: Shape, bits: Bits, device: torch.device | str = "cpu") -> Tensor:
    """Bad bytes raise `InvalidError`."""
    scales, (blocks, width) = read_scales(payload, shape, bits).to(device), _blocks(shape)
    codes_at = HEADER_BYTES + 2 * blocks
    octets = torch.tensor(np.frombuffer(payload, np.uint8, offset=codes_at), device=device)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=device)
    codes = (octets[:, None] >> shifts).flatten()[: blocks * width] & (2**bits - 1)
    levels = codes.float().mul_(2).sub_(2**bits - 1).view(1, blocks, width)
    return _values(levels, scales[:, None], shape).view(shape)


def payload_bytes(shape: Shape, bits: Bits) -> int:
    blocks, width = _blocks(shape)
    return HEADER_BYTES + 2 * blocks + ceil_div(blocks * width, 8) * bits


def block_width(shape: Shape) -> int:
    return _blocks(shape)[1] if math.prod(shape) else 0


@cache
def _blocks(shape: Shape) -> tuple[int, int]:
    """How many blocks a tensor has, and their width. Only the last can be padded."""
    size, row = math.prod(shape), math.prod(shape[-1:])
    fitting = (width for width in range(BLOCK, _NARROWEST - 1, -1) if row % width == 0)
    width = next(fitting, min(BLOCK, size))
    return ceil_div(size, width), width


def _quantise(values: Tensor, shape: Shape, bits: Bits, unbiased: bool) -> tuple[Tensor, Tensor]:
    """For each value an odd level, from 1 - 2^bits to 2^bits - 1; and for each block a scale."""
    (blocks, width), size = _blocks(shape), math.prod(shape)
    x = values.reshape(-1, size)
    if spare := blocks * width - size:
        x = functional.pad(x, (0, spare))
    x = x.view(-1, blocks, width)
    magnitudes = x.abs()
    unit = magnitudes.amax(2, keepdim=True).mul_(1 / _GRID)
    whole = magnitudes.div_(unit.clamp_min(MIN_SCALE)).round_()
    squares = whole.square().sum(2, keepdim=True)
    mean_square = squares * (1 / width)
    if spare:
        mean_square[:, -1] *= width / (width - spare)
    # torch's root may be off in its last bit, which rounding from float64 hides.
    step = mean_square.double().sqrt_().float().mul_(_STEP_IN_RMS[bits]).clamp_min_(1)
    levels = (whole / step).floor_().mul_(2).add_(1).clamp_max_(2**bits - 1)
    along = (whole * levels).sum(2, keepdim=True)
    fit = squares / along.clamp_min(1) if unbiased else along / levels.square().sum(2, keepdim=True)
    scales = fit.mul_(unit).bfloat16().float()
    # A zero's sign follows its block's parity, or a weight with no gradient would drift one way.
    is_negative = torch.where(x == 0, squares % 2 == 1, x < 0)
    return levels.where(~is_negative, -levels), scales.masked_fill_(scales < MIN_SCALE, 0)


def _values(levels: Tensor, scales: Tensor, shape: Shape) -> Tensor:
    return levels.mul_(scales).flatten(1)[:, : math.prod(shape)].contiguous()
