"""What the byte formats share: the header, bfloat16 scales and packed codes.

Bits are handled in numpy, which reads a payload in place and costs little on small arrays.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from protocol.base.errors import InvalidError
from protocol.base.reasons import Code

Bytes = bytes | memoryview
Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

VERSION = 1
HEADER = struct.Struct("<BBHI")
"""Version, kind, bits for each value, count."""

MAX_VALUE = 2.0**16
"""No decoded value is larger, so that float32 sums of squares cannot overflow."""
MIN_SCALE = 2.0**-60
"""Anything smaller is sent as zero, so that decoded values are never subnormal."""
CHUNK = 2**16
"""Values worked on at a time: a few such arrays fit in a core's cache."""


class Kind(IntEnum):
    DENSE = 1
    SPARSE = 2
    PIECE = 3
    ROWS = 4


def header(kind: Kind, bits: int, count: int) -> bytes:
    return HEADER.pack(VERSION, kind, bits, count)


def read_header(data: Bytes, kind: Kind, bits: int) -> int:
    """Check that `data` is of the expected format, and return its count."""
    if len(data) < HEADER.size:
        raise InvalidError(f"wrong length: {len(data)} bytes do not hold a header")
    version, found_kind, found_bits, count = HEADER.unpack_from(data)
    if version != VERSION:
        raise InvalidError(f"format version {version}, but this node reads version {VERSION}")
    if (found_kind, found_bits) != (kind, bits):
        raise InvalidError(f"wrong format: expected {kind.name.lower()} at {bits} bits a value")
    return int(count)


def chunks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK))


def rows(values: Floats, width: int) -> Floats:
    """`values` as rows of `width`, the last one filled up with zeros."""
    if missing := -len(values) % width:
        values = np.concatenate([values, np.zeros(missing, np.float32)])
    return values.reshape(-1, width)


def inverse(scales: Floats, numerator: float) -> Floats:
    """`numerator / scales` as a column, kept finite where a scale is zero."""
    column: Floats = np.divide(numerator, np.maximum(scales, MIN_SCALE)[:, None], dtype=np.float32)
    return column


def round_scales(scales: Floats) -> Floats:
    """Round up to bfloat16. A non-finite scale becomes infinity, which no decoder accepts."""
    scales = np.where(scales < MIN_SCALE, np.float32(0), np.fmin(scales, np.float32(np.inf)))
    rounded: Floats = ((scales.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
    return rounded


def pack_scales(scales: Floats) -> bytes:
    return (scales.view(np.uint32) >> 16).astype("<u2").tobytes()


def unpack_scales(data: Bytes) -> Floats:
    scales: Floats = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if not np.isfinite(scales).all():
        raise InvalidError("non-finite values: a scale is NaN or infinite", Code.DIVERGED)
    if (scales > MAX_VALUE).any():
        raise InvalidError(f"values are too large: a scale is over {MAX_VALUE:.0f}", Code.DIVERGED)
    if ((scales < MIN_SCALE) & (scales.view(np.uint32) != 0)).any():
        raise InvalidError("bad scale: it is negative, or too small to be anything but zero")
    return scales


def pack_codes(codes: NDArray[Any], bits: int) -> bytes:
    """Whole numbers below `2**bits`, the first in the lowest bits of a byte."""
    if bits == 16:
        return codes.astype("<u2").tobytes()
    octets = codes.astype(np.uint8).reshape(-1)
    if bits == 1:
        return np.packbits(octets, bitorder="little").tobytes()
    while bits < 8:
        pairs = octets.view("<u2")
        octets = (pairs | (pairs >> (8 - bits))).astype(np.uint8)
        bits *= 2
    return octets.tobytes()


def unpack_codes(data: Bytes, bits: int) -> NDArray[np.uint16]:
    if bits == 16:
        return np.frombuffer(data, "<u2")
    shifts = np.arange(0, 8, bits, dtype=np.uint16)
    codes: NDArray[np.uint16] = (np.frombuffer(data, np.uint8)[:, None] >> shifts) & (2**bits - 1)
    return codes.reshape(-1)
