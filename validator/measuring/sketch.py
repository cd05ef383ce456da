"""Updates in a few figures, read part by part: a norm, each tensor's peak, and a sketch."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from protocol.base.errors import InvalidError
from protocol.base.reasons import Cause
from protocol.update.layout import Layout
from protocol.update.packing import rows
from protocol.update.rule import Stretch, tensor_spans
from validator.measuring.sampling import draw

SKETCH_SIZE = 2**14
"""Two sketches' cosine is that of their updates, to within about 1 / sqrt(SKETCH_SIZE)."""

Floats = npt.NDArray[np.float32]
Signs = npt.NDArray[np.int8]
Key = TypeVar("Key")


@dataclass(frozen=True)
class UpdateSummary:
    norm: float
    peaks: Floats
    """For each tensor, its largest magnitude."""
    sketch: Floats
    """Of length 1, unless the update is zero."""


def summarize(
    layout: Layout, updates: Mapping[Key, Callable[[int], Iterable[Stretch]]], secret: str
) -> tuple[dict[Key, UpdateSummary], dict[Key, Cause]]:
    """The summaries of the updates that decode, and why each of the others does not.

    A sketch adds up values under random signs. Whoever knew the signs could change a sketch at
    will with a tiny change to the update, so they follow from a secret.
    """
    sums = {key: _Sums(layout) for key in updates}
    flaws = {}
    for index in range(layout.parts):
        signs = _signs(draw("sketch", secret, index), layout.length(index))
        for key in list(sums):
            try:
                sums[key].add(index, updates[key](index), signs)
            except InvalidError as error:
                flaws[key] = error.cause
                del sums[key]
    return {key: each.summary() for key, each in sums.items()}, flaws


def _signs(seed: int, count: int) -> Signs:
    """The top bit of each random byte, which is ten times as fast as asking for integers."""
    words = np.random.default_rng(seed).bit_generator.random_raw(math.ceil(count / 8))
    signs: Signs = (~words.view(np.int8)[:count] >> 7) | 1
    return signs


class _Sums:
    """Fed a stretch at a time: that fits a core's cache, and a sparse one has no zeros to add."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._squares = 0.0
        self._peaks = np.zeros(len(layout.names), np.float32)
        self._sketch = np.zeros(min(layout.size, SKETCH_SIZE))

    def add(self, index: int, stretches: Iterable[Stretch], signs: Signs) -> None:
        start, width = self._layout.span(index).start, len(self._sketch)
        segments = self._layout.segments(index)
        ends = [segment.span.stop for segment in segments]
        for where, values in stretches:
            self._squares += float(np.einsum("i,i", values, values))
            magnitudes = np.abs(values)
            for place, span in tensor_spans(where, len(values), ends):
                tensor = segments[place].tensor
                self._peaks[tensor] = max(self._peaks[tensor], magnitudes[span].max())
            signed = values * signs[where]
            if isinstance(where, slice):
                self._sketch += np.roll(rows(signed, width).sum(axis=0), start + where.start)
            else:
                self._sketch += np.bincount((start + where) % width, signed, width)

    def summary(self) -> UpdateSummary:
        unit = self._sketch / (math.sqrt(np.square(self._sketch).sum()) or 1)
        return UpdateSummary(math.sqrt(self._squares), self._peaks, unit.astype(np.float32))
