"""Updates in a few figures, read part by part: a norm, each tensor's peak, and a sketch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import numpy.typing as npt
from torch import Tensor

from protocol.errors import InvalidError
from protocol.messages import as_reason
from protocol.update.layout import Layout
from validator.draws import draw

SKETCH_SIZE = 2**14
"""Two sketches' cosine is that of their updates, to within about 1 / sqrt(SKETCH_SIZE)."""

Floats = npt.NDArray[np.float32]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Outline:
    norm: float
    peaks: Floats
    """For each tensor, its largest magnitude."""
    sketch: Floats
    """Of length 1, unless the update is zero."""


def outlines_of(
    layout: Layout, updates: Mapping[Key, Callable[[int], Tensor]], secret: str
) -> tuple[dict[Key, Outline], dict[Key, str]]:
    """The outlines of the updates that decode, and why each of the others does not.

    A sketch adds up values under random signs. Whoever knew the signs could change a sketch at
    will with a tiny change to the update, so they follow from a secret.
    """
    sums = {key: _Sums(layout) for key in updates}
    flaws = {}
    for index in range(layout.parts):
        generator = np.random.default_rng(draw("sketch", secret, index))
        signs = generator.integers(2, size=layout.length(index), dtype=np.int8) * 2 - 1
        for key in list(sums):
            try:
                values = updates[key](index).numpy()
            except InvalidError as error:
                flaws[key] = as_reason(error)
                del sums[key]
            else:
                sums[key].add(index, values, signs)
    return {key: each.outline() for key, each in sums.items()}, flaws


class _Sums:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._squares = 0.0
        self._peaks = np.zeros(len(layout.names), np.float32)
        self._sketch = np.zeros(min(layout.size, SKETCH_SIZE))

    def add(self, index: int, values: Floats, signs: npt.NDArray[np.int8]) -> None:
        self._squares += float(np.square(values, dtype=np.float64).sum())
        for tensor, span in self._layout.segments(index):
            self._peaks[tensor] = max(self._peaks[tensor], np.abs(values[span]).max())
        width = len(self._sketch)
        lead = self._layout.span(index).start % width
        folded = np.zeros(math.ceil((lead + len(values)) / width) * width, np.float32)
        np.multiply(values, signs, out=folded[lead : lead + len(values)])
        self._sketch += folded.reshape(-1, width).sum(axis=0)

    def outline(self) -> Outline:
        unit = self._sketch / (np.linalg.norm(self._sketch) or 1)
        return Outline(math.sqrt(self._squares), self._peaks, unit.astype(np.float32))
