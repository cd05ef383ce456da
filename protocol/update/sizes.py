"""The formats' constants, and their lengths in bytes. Importing this does not import torch."""

BITS = (1, 2, 4, 8, 16)
BLOCK = 256
"""Values that share a scale in the dense codec."""
WINDOW = 4096
"""Values among which the sparse codec picks k. Parts are cut between windows."""
GROUP = 64
"""Entries that share their levels in the sparse codec."""
BAND_ROWS = 128
"""Rows of a matrix that the outer step orthogonalises together. Its cost grows with them."""
MAX_BAND_WIDTH = 2**18
"""Longer rows would make a band too large for exact sums, and are left as they are."""

HEADER_BYTES = 8
MIN_PARTS = 8
MAX_PARTS = 1024
PART_VALUES = 2**22
MINER_RESULT_BYTES = 2
"""For each parameter: how much of past rounds' results a miner keeps. That is half the model."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def part_bounds(size: int, parts: int | None) -> list[int]:
    """Where each part starts, and where the last one ends."""
    windows = ceil_div(size, WINDOW)
    count = min(parts or max(MIN_PARTS, ceil_div(size, PART_VALUES)), MAX_PARTS, windows)
    return [min(windows * index // count * WINDOW, size) for index in range(count + 1)]


def dense_bytes(size: int, bits: int) -> int:
    return HEADER_BYTES + ceil_div(size, BLOCK) * (2 + BLOCK * bits // 8)


def max_entries(size: int, k: int) -> int:
    return size // WINDOW * k + min(size % WINDOW, k)


def low_bits(size: int, entries: int) -> int:
    """How many bits of each gap between two entries are written in binary; the rest is unary."""
    return max(((size - entries) // max(entries, 1)).bit_length() - 1, 0)


def sparse_fixed_bytes(size: int, entries: int, bits: int) -> int:
    """Everything in a sparse payload but the unary halves of the gaps."""
    levels_and_codes = ceil_div(entries, GROUP) * (3 + GROUP * bits // 8)
    return HEADER_BYTES + levels_and_codes + low_bits(size, entries) * ceil_div(entries, 8)


def sparse_bytes(size: int, entries: int, bits: int) -> int:
    """The most that exactly so many entries take, wherever they lie."""
    unary = entries + ((size - entries) >> low_bits(size, entries))
    return sparse_fixed_bytes(size, entries, bits) + ceil_div(unary, 8)


def max_sparse_bytes(size: int, entries: int, bits: int) -> int:
    """The most that so many entries or fewer take."""
    # Fewer entries take fewer bits, but may round more rows of low bits up to whole bytes.
    return sparse_bytes(size, entries, bits) + size.bit_length()
