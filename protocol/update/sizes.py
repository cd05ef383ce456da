"""The formats' constants, and their lengths in bytes. Importing this does not import torch."""

import math
from functools import lru_cache

Shape = tuple[int, ...]

BITS = (1, 2, 4, 8, 16)
BLOCK = 256
"""The most values that share a scale."""
MIN_BLOCK = 32
"""Rows that only narrower blocks would fit share their blocks."""
HEADER_BYTES = 8

PIECE_GRID = 4096
MIN_PIECES = 8
MAX_PIECES = 1024
PIECE_VALUES = 2**22

MAX_FRAGMENTS = 64
MIN_PART_VALUES = 512
"""A smaller part would be shorter than its signature and its request."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@lru_cache(4096)
def block_width(shape: Shape) -> int:
    """The widest block that a tensor's rows are a multiple of, if there is one."""
    size, row = math.prod(shape), math.prod(shape[-1:])
    fitting = (width for width in range(BLOCK, MIN_BLOCK - 1, -1) if row % width == 0)
    return next(fitting, min(BLOCK, max(size, 1)))


def piece_bounds(size: int, pieces: int | None) -> list[int]:
    """Where each piece of the stored state starts, and where the last one ends."""
    cells = ceil_div(size, PIECE_GRID)
    count = min(pieces or max(MIN_PIECES, ceil_div(size, PIECE_VALUES)), MAX_PIECES, cells)
    return [min(cells * index // count * PIECE_GRID, size) for index in range(count + 1)]
