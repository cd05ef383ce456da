"""How a model's tensors lie in the flat weights, and how those are cut up.

They are cut in two ways. For storing and hashing, into pieces. For syncing, into fragments, and a
fragment anew for each sync into one part for each reducer. Those cuts fall between the codec's
blocks, so that a row is rounded alike whichever part it lies in.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from protocol.update.sizes import MAX_PIECES, Shape, block_width, piece_bounds

STRETCH_VALUES = 2**22


class Span(NamedTuple):
    """A stretch of the flat weights."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def slice(self) -> slice:
        return slice(self.start, self.stop)

    def overlap(self, other: "Span") -> "Span | None":
        start, stop = max(self.start, other.start), min(self.stop, other.stop)
        return Span(start, stop) if start < stop else None

    def within(self, outer: "Span") -> "Span":
        """Counted from the start of `outer`."""
        return Span(self.start - outer.start, self.stop - outer.start)

    def stretches(self) -> list["Span"]:
        """Itself, in steps that are small enough to copy without a thought."""
        starts = range(self.start, self.stop, STRETCH_VALUES)
        return [Span(start, min(start + STRETCH_VALUES, self.stop)) for start in starts]


class Segment(NamedTuple):
    """What one tensor has of a span."""

    span: Span
    shape: Shape
    """A shape that the codec cuts into the same blocks as it does the whole tensor."""
    is_statistics: bool


class Layout:
    """Flat weights are all tensors, sorted by name, as one float32 vector.

    With `has_statistics`, the last tensor holds running statistics, and has a piece of its own.
    """

    def __init__(
        self,
        shapes: Mapping[str, Shape],
        pieces: int | None = None,
        fragments: int = 1,
        *,
        has_statistics: bool = False,
    ) -> None:
        self.names = tuple(sorted(shapes))
        self._offsets = [0, *accumulate(math.prod(shapes[name]) for name in self.names)]
        self._widths = [block_width(tuple(shapes[name])) for name in self.names]
        self.size = self._offsets[-1]
        if not self.size:
            raise ValueError("the model has no parameters; check its config")
        self.trained = self._offsets[-2] if has_statistics else self.size
        """The values from here on are statistics."""
        bounds = piece_bounds(self.size, pieces)
        if has_statistics:
            bounds = [*piece_bounds(self.trained, min(len(bounds), MAX_PIECES) - 1), self.size]
        self.pieces = tuple(Span(*ends) for ends in pairwise(bounds))
        self.whole = Span(0, self.size)
        self.fragments = tuple(filter(lambda e: e.size, self.cut(self.whole, [1] * fragments)))

    def cut(self, span: Span, shares: Sequence[int]) -> list[Span]:
        """One span for each share, in proportion. Some may be empty."""
        ends = list(accumulate(shares))
        inner = (self._block_at(span.start + span.size * end // ends[-1]) for end in ends[:-1])
        return [Span(*each) for each in pairwise([span.start, *inner, span.stop])]

    def segments(self, span: Span) -> list[Segment]:
        """In order. Together they cover the span."""
        found = []
        for tensor in range(bisect_right(self._offsets, span.start) - 1, len(self.names)):
            if self._offsets[tensor] >= span.stop:
                break
            if inside := span.overlap(Span(*self._offsets[tensor : tensor + 2])):
                rows, rest = divmod(inside.size, width := self._widths[tensor])
                shape = (inside.size, 1) if rest else (rows, width)
                found.append(Segment(inside, shape, inside.start >= self.trained))
        return found

    def _block_at(self, position: int) -> int:
        """The start of the block that holds that value."""
        if position == self.size:
            return position
        tensor = bisect_right(self._offsets, position) - 1
        return position - (position - self._offsets[tensor]) % self._widths[tensor]
