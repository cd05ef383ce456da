"""What the byte formats are made of: the header, bfloat16 scales and packed codes.

Bits are handled in numpy, which reads a payload in place and costs little on small arrays.
"""

import struct
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from protocol.base.errors import InvalidError
from protocol.base.reasons import Code

Bytes = bytes | memoryview
Floats = NDArray[np.float32]

VERSION = 1
HEADER = struct.Struct("<BBHI")
"""Version, kind, bits for each value, count."""

MAX_VALUE = 2.0**16
"""No scale is larger, so that float32 sums of squares cannot overflow."""
MIN_SCALE = 2.0**-60
"""Anything smaller is sent as zero, so that decoded values are never subnormal."""


class Kind(IntEnum):
    """1 and 2 were the codecs of earlier protocols."""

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
    """The low `bits` of each code, the first lowest in its byte. They must fill whole bytes."""
    if bits == 16:
        return codes.astype("<u2").tobytes()
    octets = codes.astype(np.uint8, copy=False)
    if bits == 1:
        return np.packbits(octets, bitorder="little").tobytes()
    while bits < 8:
        pairs = octets.view("<u2")
        octets = (pairs | (pairs >> (8 - bits))).astype(np.uint8)
        bits *= 2
    return octets.tobytes()


def words_of(data: Bytes, bits: int, codes: slice) -> tuple[NDArray[Any], slice]:
    """The words that hold those codes, and where the codes lie among all that are in them."""
    words, per_word = np.frombuffer(data, "<u2" if bits == 16 else np.uint8), max(8 // bits, 1)
    first, skipped = divmod(codes.start, per_word)
    inside = slice(skipped, skipped + codes.stop - codes.start)
    return words[first : -(-codes.stop // per_word)], inside


@cache
def levels(bits: int) -> Floats:
    """For each byte, or word of 16 bits, the levels of the codes in it.

    A code's highest bit is its sign, and the others count the odd numbers from 1.
    """
    word, half = max(bits, 8), 2 ** (bits - 1)
    codes = (np.arange(2**word)[:, None] >> np.arange(0, word, bits)) % 2**bits
    table: Floats = np.where(codes < half, 2 * codes + 1, 2 * (half - codes) - 1).astype("f4")
    return table
