"""A contribution in a few figures, read part by part: its norms, its peaks and a sketch."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from protocol.update.rule import UpdateRule
from validator.evidence import Contribution

Vector = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Outline:
    squares: Vector
    """For each tensor, the sum of its squared values."""
    peaks: Vector
    """For each tensor, its largest magnitude."""

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares.sum())


def outline_of(rule: UpdateRule, contribution: Contribution) -> Outline:
    layout = rule.layout
    squares, peaks = np.zeros((2, len(layout.names)))
    for index in range(layout.parts):
        values = rule.decode(index, contribution.payload(index)).numpy()
        for tensor, span in layout.segments(index):
            squares[tensor] += np.square(values[span]).sum(dtype=np.float64)
            peaks[tensor] = max(peaks[tensor], np.abs(values[span]).max())
    return Outline(squares, peaks)
