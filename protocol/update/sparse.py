"""The sparse codec: a few entries, as Rice-coded gaps, signs and evenly spaced magnitudes.

Results are encoded here too, so encoding must give the same bytes on every machine. It uses
only elementwise IEEE operations, maxima, and sums of whole numbers.
"""

import numpy as np

from protocol.base.errors import InvalidError
from protocol.update import packing, sizes
from protocol.update.packing import Bytes, Floats, Indices, Kind
from protocol.update.sizes import GROUP, HEADER_BYTES, WINDOW, ceil_div

_PLACES = np.arange(WINDOW, dtype=np.int32)


def largest(values: Floats, k: int) -> Indices:
    """Where the k largest magnitudes of each window are, in order. Zeros are left out."""
    found = []
    for chunk in packing.chunks(len(values)):
        # A key is a magnitude whose last 12 bits are replaced by its place. So there are no
        # ties, NaN sorts last, and a plain partition does the work of a slower argpartition.
        keys = packing.rows(values[chunk], WINDOW).view(np.int32) & (2**31 - WINDOW)
        keys |= _PLACES
        keys.partition(WINDOW - k, axis=1)
        places = np.sort(keys[:, WINDOW - k :] & (WINDOW - 1), axis=1)
        found.append((places + np.arange(chunk.start, chunk.stop, WINDOW)[:, None]).reshape(-1))
    indices = np.concatenate(found)
    indices = indices[indices < len(values)]
    nonzero: Indices = indices[values[indices] != 0]
    return nonzero


def encode(indices: Indices, values: Floats, size: int, bits: int) -> bytes:
    """The entries `values` at the ascending `indices` of a part with `size` values."""
    head = packing.header(Kind.SPARSE, bits, len(indices))
    if not len(indices):
        return head
    with np.errstate(invalid="ignore", over="ignore"):
        return b"".join([head, *_encode_values(values, bits), *_encode_indices(indices, size)])


def decode(payload: Bytes, size: int, bits: int, k: int = WINDOW) -> tuple[Indices, Floats]:
    """The ascending indices and the values of the entries: at most k in any window."""
    count = packing.read_header(payload, Kind.SPARSE, bits)
    if count > sizes.max_entries(size, k):
        raise InvalidError(f"{count} entries, but this part takes {sizes.max_entries(size, k)}")
    least = sizes.sparse_fixed_bytes(size, count, bits) + ceil_div(count, 8)
    most = sizes.sparse_bytes(size, count, bits) if count else least
    if not least <= len(payload) <= most:
        raise InvalidError(
            f"wrong length: {len(payload)} bytes, but {count} entries take {least} to {most}"
        )
    if not count:
        return np.empty(0, np.int64), np.empty(0, np.float32)
    data = memoryview(payload)[HEADER_BYTES:]
    groups = ceil_div(count, GROUP)
    gaps_at = groups * (3 + GROUP * bits // 8)
    values = _decode_values(data[:gaps_at], groups, bits)[:count]
    indices = _decode_indices(data[gaps_at:], count, size)
    if (indices[k:] // WINDOW == indices[:-k] // WINDOW).any():
        raise InvalidError(f"bad index: more than {k} entries among {WINDOW} values")
    return indices, values


def _encode_values(values: Floats, bits: int) -> list[bytes]:
    groups = packing.rows(values, GROUP)
    magnitudes = np.abs(groups)
    low, high = _level_range(magnitudes, len(values), bits)
    high = packing.round_scales(high)
    floor = np.floor(low * packing.inverse(high, 255)[:, 0]).clip(0, 255)
    last = 2 ** (bits - 1) - 1
    steps = magnitudes * packing.inverse(high, 255) - floor[:, None]
    steps *= (last / np.maximum(255 - floor, 1))[:, None]
    codes = np.rint(steps).clip(0, last) * 2 + np.signbit(groups)
    return [
        packing.pack_scales(high),
        floor.astype(np.uint8).tobytes(),
        packing.pack_codes(codes, bits),
    ]


def _level_range(magnitudes: Floats, count: int, bits: int) -> tuple[Floats, Floats]:
    """Each group's lowest and highest level. Two levels are the means of its two halves."""
    real = np.arange(magnitudes.size).reshape(magnitudes.shape) < count
    peaks = magnitudes.max(axis=1)
    if bits > 2:
        return magnitudes.min(axis=1, where=real, initial=np.inf), peaks
    # 64 whole numbers up to 2**16 stay below 2**24: float32 adds them exactly.
    whole = np.rint(magnitudes * packing.inverse(peaks, 2**16))

    def mean(among: np.ndarray) -> Floats:
        members = np.maximum(among.sum(axis=1), 1).astype(np.float32)
        means: Floats = np.einsum("ij->i", whole * among) / members
        return means

    low = high = mean(real)
    if bits == 2:
        for _ in range(2):
            middle = ((low + high) / 2)[:, None]
            low, high = mean(real & (whole <= middle)), mean(whole >= middle)
    return peaks * (low / 2**16), peaks * (high / 2**16)


def _decode_values(data: memoryview, groups: int, bits: int) -> Floats:
    high = packing.unpack_scales(data[: 2 * groups])[:, None]
    floor = np.frombuffer(data[2 * groups : 3 * groups], np.uint8)[:, None] / np.float32(255)
    codes = packing.unpack_codes(data[3 * groups :], bits).reshape(groups, GROUP)
    values: Floats = (codes >> 1) / np.float32(max(2 ** (bits - 1) - 1, 1))
    values *= 1 - floor
    values += floor
    values *= high
    values *= 1 - 2 * (codes & 1).astype(np.float32)
    return values.reshape(-1)


def _encode_indices(indices: Indices, size: int) -> list[bytes]:
    gaps = (np.diff(indices, prepend=-1) - 1).astype(np.int32)
    low = sizes.low_bits(size, len(indices))
    ones = np.cumsum((gaps >> low) + 1) - 1
    unary = np.zeros(ones[-1] + 1, np.bool_)
    unary[ones] = True
    planes = [(gaps & (1 << bit)) != 0 for bit in range(low)]
    return [np.packbits(plane, bitorder="little").tobytes() for plane in (*planes, unary)]


def _decode_indices(data: memoryview, count: int, size: int) -> Indices:
    low, plane = sizes.low_bits(size, count), ceil_div(count, 8)
    stream = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
    ones = np.flatnonzero(stream[low * plane * 8 :].view(np.bool_))
    if len(ones) != count or not data[-1]:
        raise InvalidError(f"bad index: the payload does not end after {count} indices")
    remainders = np.zeros(count, np.int32)
    for bit in range(low):
        remainders |= stream[bit * plane * 8 :][:count].astype(np.int32) << bit
    order = np.arange(count)
    indices: Indices = ((ones - order) << low) + np.cumsum(remainders) + order
    if indices[-1] >= size:
        raise InvalidError(f"bad index: {indices[-1]} lies beyond the part's {size} values")
    return indices
