"""A round's readable contributions, and the tests that need only their sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from protocol.base.reasons import Cause, Code
from protocol.validity import merge_weight
from validator.measuring.inputs import Contribution
from validator.measuring.sketch import UpdateSummary

SETTLED_STEPS = 8
"""With fewer steps a contribution is mostly the last round's momentum, and is not compared."""
LEAD = 1.5
"""How far beyond the median a norm or a single value may go."""
TOO_LARGE = 10
TOO_SMALL = 0.22
"""A sparse miner whose error feedback starts empty has a third of the usual norm."""
MARGIN = 3
"""A voter objects to a rejection only if the norm is this many times within either limit."""


@dataclass(frozen=True)
class Candidate:
    contribution: Contribution
    summary: UpdateSummary
    steps: float
    """Claimed."""

    @property
    def hotkey(self) -> str:
        return self.contribution.hotkey

    @property
    def settled(self) -> bool:
        return self.steps >= SETTLED_STEPS


@dataclass(frozen=True)
class RoundMedians:
    """The medians of a round."""

    steps: float
    norm: float

    @classmethod
    def among(cls, candidates: Sequence[Candidate]) -> "RoundMedians":
        return cls(median(e.steps for e in candidates), median(e.summary.norm for e in candidates))

    def weight(self, candidate: Candidate) -> float:
        return merge_weight(candidate.steps, self.steps)

    def clip(self, candidate: Candidate) -> float:
        """A small claim gets a small norm: the sparse mean gives a lone sender its full say."""
        limit = LEAD * self.norm * math.sqrt(min(candidate.steps / self.steps, 1))
        return min(limit / candidate.summary.norm, 1.0)


def can_compare(candidates: Sequence[Candidate]) -> bool:
    return len(candidates) >= 3 and RoundMedians.among(candidates).steps >= SETTLED_STEPS


def norm_outliers(candidates: Sequence[Candidate], after_skip: bool) -> dict[str, Cause]:
    """Those whose norm no honest miner with their claim would have.

    After a skipped round most contributions hold two rounds' work, so none counts as small.
    """
    if not can_compare(candidates):
        return {}
    medians, reasons = RoundMedians.among(candidates), {}
    for candidate in candidates:
        size, claim = candidate.summary.norm / medians.norm, candidate.steps / medians.steps
        found = f"its norm is {size:.3g} times the median, for {claim:.3g} times the median claim"
        if size > TOO_LARGE * max(claim, 1):
            reasons[candidate.hotkey] = Cause(
                Code.NORM_OUTLIER, f"{found}; send the update unscaled, at the run's rate"
            )
        elif size < TOO_SMALL * min(claim, 1) and candidate.settled and not after_skip:
            reasons[candidate.hotkey] = Cause(
                Code.NORM_OUTLIER, f"{found}; claim only the steps that were taken"
            )
    return reasons


def caps(candidates: Sequence[Candidate]) -> tuple[float, ...]:
    """A tensor that most sparse contributions leave out gets the cap of the median tensor."""
    peaks = np.median([candidate.summary.peaks for candidate in candidates], axis=0)
    floor = np.median(peaks[peaks > 0]) if peaks.any() else 0.0
    return tuple(float(cap) for cap in LEAD * np.where(peaks > 0, peaks, floor))


def is_plainly_usual(candidate: Candidate, others: Sequence[Candidate]) -> bool:
    """Whether its norm is so near theirs that no other sample of the round could make it odd."""
    medians = RoundMedians.among(others)
    size, claim = candidate.summary.norm / medians.norm, candidate.steps / medians.steps
    return MARGIN * TOO_SMALL * min(claim, 1) <= size <= TOO_LARGE / MARGIN * max(claim, 1)
