"""How a model's tensors lie in the flat weights, and where these are cut into parts."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

from protocol.update.sizes import BAND_ROWS, MAX_BAND_WIDTH, ceil_div, part_bounds


class Segment(NamedTuple):
    """The stretch of one tensor that lies in one part."""

    tensor: int
    """The tensor's place in `Layout.names`."""
    span: slice
    """Where it lies, counted from the start of the part."""


class Band(NamedTuple):
    """Whole rows of one matrix; or, with no `width`, values that make up no such rows."""

    span: slice
    """Where it lies, counted from the start of the part."""
    width: int | None


class Layout:
    """Flat weights are all tensors, sorted by name, as one float32 vector."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], parts: int | None = None) -> None:
        self.names = tuple(sorted(shapes))
        self.widths = tuple(_width(shapes[name]) for name in self.names)
        """The length of each tensor's rows, if it is a matrix."""
        self._offsets = [0, *accumulate(math.prod(shapes[name]) for name in self.names)]
        self.size = self._offsets[-1]
        if not self.size:
            raise ValueError("the model has no parameters; check its config")
        self._bounds = part_bounds(self.size, parts)
        self.parts = len(self._bounds) - 1

    def span(self, index: int) -> slice:
        """Where a part lies in the flat weights."""
        if not 0 <= index < self.parts:
            raise IndexError(f"there is no part {index} among {self.parts}")
        return slice(self._bounds[index], self._bounds[index + 1])

    def length(self, index: int) -> int:
        """How many values a part has."""
        span: slice[int, int, None] = self.span(index)
        return span.stop - span.start

    def segments(self, index: int) -> list[Segment]:
        """The tensors within a part, in order. Together they cover it."""
        part = self.span(index)
        found = []
        for tensor in range(bisect_right(self._offsets, part.start) - 1, len(self.names)):
            start = max(self._offsets[tensor], part.start)
            stop = min(self._offsets[tensor + 1], part.stop)
            if start >= part.stop:
                break
            if stop > start:
                found.append(Segment(tensor, slice(start - part.start, stop - part.start)))
        return found

    def bands(self, index: int) -> list[Band]:
        """A part cut into even bands of at most `BAND_ROWS` rows, and what lies between them."""
        found, part_start = [], self.span(index).start
        for tensor, span in self.segments(index):
            start = stop = span.stop
            cuts = []
            if width := self.widths[tensor]:
                start = min(
                    span.start + (self._offsets[tensor] - part_start - span.start) % width, stop
                )
                rows = (stop - start) // width
                count = ceil_div(rows, BAND_ROWS)
                cuts = [start + rows * n // max(count, 1) * width for n in range(count + 1)]
                stop = cuts[-1]
            found += [
                Band(slice(span.start, start), None),
                *(Band(slice(*ends), width) for ends in pairwise(cuts)),
                Band(slice(stop, span.stop), None),
            ]
        return [band for band in found if band.span.stop > band.span.start]


def _width(shape: tuple[int, ...]) -> int | None:
    return shape[-1] if len(shape) > 1 and 1 < shape[-1] <= MAX_BAND_WIDTH else None
