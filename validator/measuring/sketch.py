"""Updates in a few figures, read part by part: a norm, each tensor's peak, and a sketch."""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from protocol.update.layout import Layout
from protocol.update.packing import rows
from protocol.update.rule import Stretch, tensor_spans
from validator.measuring.sampling import draw

SKETCH_SIZE = 2**14
"""Two sketches' cosine is that of their updates, to within about 1 / sqrt(SKETCH_SIZE)."""

Floats = npt.NDArray[np.float32]
Signs = npt.NDArray[np.int8]


@dataclass(frozen=True)
class UpdateSummary:
    norm: float
    peaks: Floats
    """For each tensor, its largest magnitude."""
    sketch: Floats
    """Of length 1, unless the update is zero."""


class SketchSigns:
    """A sketch adds up values under random signs. Whoever knew the signs could change a sketch at
    will with a tiny change to the update, so they follow from a secret.

    Each part takes its signs from a secret place in one table, so that parts may come in any order.
    """

    def __init__(self, layout: Layout, secret: str) -> None:
        lengths = [layout.length(index) for index in range(layout.parts)]
        longest = max(lengths)
        # The top bit of each random byte, which is ten times as fast as asking for integers.
        source = np.random.default_rng(draw("sketch", secret)).bit_generator
        table: Signs = (~source.random_raw(longest // 4 + 1).view(np.int8) >> 7) | 1
        self.of_part = [
            table[draw("sketch", secret, index) % longest :][:length]
            for index, length in enumerate(lengths)
        ]


class RunningSummary:
    """One update's, fed its parts in any order and from any thread."""

    def __init__(self, layout: Layout, signs: SketchSigns) -> None:
        self.parts: set[int] = set()
        """Those added so far."""
        self._layout = layout
        self._signs = signs
        self._squares = [0.0] * layout.parts
        self._peaks = np.zeros(len(layout.names), np.float32)
        self._sketch = np.zeros(min(layout.size, SKETCH_SIZE))
        self._adding = threading.Lock()

    def add(self, index: int, stretches: Iterable[Stretch]) -> None:
        """A stretch at a time: that fits a core's cache, and a sparse one has no zeros to add."""
        start, width = self._layout.span(index).start, len(self._sketch)
        segments, signs = self._layout.segments(index), self._signs.of_part[index]
        ends = [segment.span.stop for segment in segments]
        squares, peaks, sketch = 0.0, np.zeros_like(self._peaks), np.zeros(width)
        for where, values in stretches:
            squares += float(np.einsum("i,i", values, values))
            magnitudes = np.abs(values)
            for place, span in tensor_spans(where, len(values), ends):
                tensor = segments[place].tensor
                peaks[tensor] = max(peaks[tensor], magnitudes[span].max())
            signed = values * signs[where]
            if isinstance(where, slice):
                sketch += np.roll(rows(signed, width).sum(axis=0), start + where.start)
            else:
                sketch += np.bincount((start + where) % width, signed, width)
        with self._adding:
            self._squares[index] = squares
            self._peaks = np.maximum(self._peaks, peaks)
            self._sketch += sketch
            self.parts.add(index)

    def summary(self, parts: Iterable[int]) -> UpdateSummary:
        """With the norm of just these parts, so that updates half read can be compared."""
        norm = math.sqrt(math.fsum(self._squares[index] for index in parts))
        unit = self._sketch / (math.sqrt(np.square(self._sketch).sum()) or 1)
        return UpdateSummary(norm, self._peaks, unit.astype(np.float32))
