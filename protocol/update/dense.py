"""The dense codec: every value, as one of evenly spaced levels between -scale and +scale.

Results are encoded here too, so encoding must give the same bytes on every machine. It uses
only elementwise IEEE operations, maxima, and sums of whole numbers.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from protocol.base.errors import InvalidError
from protocol.update import packing
from protocol.update.packing import Bytes, Floats, Kind
from protocol.update.sizes import BLOCK, HEADER_BYTES, ceil_div, dense_bytes

TOP_LEVEL_IN_RMS = 1.5
"""Where the outer of four even levels loses least on normally distributed values."""


def encode(values: Floats, bits: int) -> bytes:
    middle = 2.0 ** (bits - 1)
    scales, codes = [], []
    with np.errstate(invalid="ignore", over="ignore"):
        for chunk in packing.chunks(len(values)):
            blocks = packing.rows(values[chunk], BLOCK)
            scale = packing.round_scales(_top_levels(blocks, len(values[chunk]), bits))
            steps: Floats = blocks * packing.inverse(scale, middle - 0.5)
            steps += middle
            scales.append(packing.pack_scales(scale))
            codes.append(packing.pack_codes(steps.clip(0, 2**bits - 1, out=steps), bits))
    return b"".join([packing.header(Kind.DENSE, bits, len(values)), *scales, *codes])


def decode_chunks(payload: Bytes, size: int, bits: int) -> Iterator[tuple[slice, Floats]]:
    """Check the whole payload, then give its values a chunk at a time, in fresh arrays."""
    count = packing.read_header(payload, Kind.DENSE, bits)
    if count != size or len(payload) != dense_bytes(size, bits):
        raise InvalidError(
            f"wrong length: {len(payload)} bytes for {count} values, "
            f"but this part takes {dense_bytes(size, bits)} bytes for {size}"
        )
    codes_at = HEADER_BYTES + 2 * ceil_div(size, BLOCK)
    scales = packing.unpack_scales(payload[HEADER_BYTES:codes_at])
    words = np.frombuffer(payload, "<u2" if bits == 16 else np.uint8, offset=codes_at)
    words = words.reshape(len(scales), -1)
    for chunk in packing.chunks(size):
        blocks = slice(chunk.start // BLOCK, ceil_div(chunk.stop, BLOCK))
        values = _levels(bits).take(words[blocks], axis=0, mode="wrap").reshape(-1, BLOCK)
        values *= scales[blocks, None]
        yield chunk, values.reshape(-1)[: chunk.stop - chunk.start]


def _top_levels(blocks: Floats, size: int, bits: int) -> Floats:
    """With many levels nothing is clipped; with few, they go where most values are."""
    magnitudes = np.abs(blocks)
    # Magnitudes sort as their bits do, NaN last, and an integer maximum is the faster one.
    peaks: Floats = magnitudes.view(np.int32).max(axis=1).view(np.float32)
    if bits > 2:
        return peaks
    # 256 squares of whole numbers up to 255 stay below 2**24: float32 adds them exactly.
    magnitudes *= packing.inverse(peaks, 255)
    whole = np.rint(magnitudes, out=magnitudes)
    counts = np.full(len(blocks), BLOCK, np.float32)
    counts[-1] -= blocks.size - size
    if bits == 1:
        typical = np.einsum("ij->i", whole) / counts
    else:
        typical = np.sqrt(np.einsum("ij,ij->i", whole, whole) / counts) * TOP_LEVEL_IN_RMS
    top: Floats = peaks * np.minimum(typical / 255, 1)
    return top


@cache
def _levels(bits: int) -> Floats:
    """For each byte (or 16-bit word), the levels of the codes in it."""
    words = np.arange(2**16, dtype="<u2") if bits == 16 else np.arange(256, dtype=np.uint8)
    codes = packing.unpack_codes(words.tobytes(), bits).astype(np.float32)
    top = np.float32(2**bits - 1)
    levels: Floats = ((2 * codes - top) / top).reshape(len(words), -1)
    return levels
