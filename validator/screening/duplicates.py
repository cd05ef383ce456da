"""Copies, replays and twins, by the cosines of sketches, which no rescaling changes.

How alike honest contributions are depends on the model, the batch and the round. So a likeness
counts only when it stands far above what miners with about the same claim show.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from protocol.base.reasons import Cause, Code
from validator.measuring.sketch import Floats
from validator.screening.norms import Candidate

SKETCH_ROUNDS = 4
IDENTICAL = 0.999
OWN_LIMIT = 0.98
"""An honest miner that has just joined can repeat itself at 0.96. Lesser replays fail audits."""
CLOSING = 0.5
"""A copy has closed this share of the gap between the others' likeness and 1. With few others
their likeness is a rough guess, and the share is that much larger."""
LEAST_AMONG_FEW = 0.92
"""Two others say little of how alike an honest pair may be. Among four miners of a small model,
pairs that share no row reach 0.9."""
ALL_ALIKE, NEARLY_IDENTICAL = 0.6, 0.99
"""Where honest miners are that alike, they scatter over most of the gap that is left."""


class Source(NamedTuple):
    """Something that could be copied."""

    name: str
    sketch: Floats
    hotkey: str | None = None


class Match(NamedTuple):
    cosine: float
    source: Source


class DuplicateDetector:
    """Remembers the last rounds' sketches. After a restart it knows only the last result."""

    def __init__(self) -> None:
        self._rounds: dict[int, list[Source]] = {}

    def note(self, round: int, merged: Sequence[Candidate]) -> None:
        self._rounds[round] = [
            Source(f"{e.hotkey[:8]}'s contribution to round {round}", e.summary.sketch, e.hotkey)
            for e in merged
        ]
        for old in sorted(self._rounds)[:-SKETCH_ROUNDS]:
            del self._rounds[old]

    def copies(
        self, candidates: Sequence[Candidate], base_round: int, result: Floats | None
    ) -> dict[str, Cause]:
        # What went into a skipped round rightly comes again.
        self._rounds = {round: each for round, each in self._rounds.items() if round <= base_round}
        earlier = [source for sources in self._rounds.values() for source in sources]
        if result is not None:
            earlier.append(Source(f"the global update of round {base_round}", result))
        fellows = [
            Source(f"{e.hotkey[:8]}'s contribution to this round", e.summary.sketch, e.hotkey)
            for e in candidates
        ]
        # From fresh weights everybody learns the same few things first.
        twins_from = IDENTICAL if base_round == 0 else 0.0
        return (
            _outliers(candidates, _closest(candidates, earlier, own=True), OWN_LIMIT)
            | _outliers(candidates, _closest(candidates, fellows, own=False), twins_from)
            | _outliers(candidates, _closest(candidates, earlier, own=False))
        )


def agreements(candidates: Sequence[Candidate]) -> list[float]:
    """For each of two or more, its median cosine with the others."""
    sketches = [candidate.summary.sketch for candidate in candidates]
    cosines = _cosines(sketches, sketches)
    return [float(np.median(np.delete(row, place))) for place, row in enumerate(cosines)]


def _cosines(rows: Sequence[Floats], columns: Sequence[Floats]) -> Floats:
    """In torch, because numpy's BLAS ignores the node's limit on threads."""
    return (torch.from_numpy(np.stack(rows)) @ torch.from_numpy(np.stack(columns)).T).numpy()


def _closest(
    candidates: Sequence[Candidate], sources: Sequence[Source], own: bool
) -> dict[str, Match]:
    """Momentum makes a miner's own contributions alike, so those are a class of their own."""
    if not (candidates and sources):
        return {}
    cosines = _cosines([e.summary.sketch for e in candidates], [s.sketch for s in sources])
    matches = {}
    for candidate, row in zip(candidates, cosines, strict=True):
        places = [
            n for n, source in enumerate(sources) if (source.hotkey == candidate.hotkey) == own
        ]
        if places:
            best = places[int(row[places].argmax())]
            matches[candidate.hotkey] = Match(float(row[best]), sources[best])
    return matches


def _outliers(
    candidates: Sequence[Candidate], matches: Mapping[str, Match], least_limit: float = 0.0
) -> dict[str, Cause]:
    matched, reasons = [candidate for candidate in candidates if candidate.hotkey in matches], {}
    for candidate in matched:
        cosine, source = matches[candidate.hotkey]
        others = [
            matches[other.hotkey].cosine
            for other in matched
            if other.hotkey not in (candidate.hotkey, source.hotkey)
            and 0.5 <= other.steps / candidate.steps <= 2
        ]
        limit = IDENTICAL
        if len(others) >= 2 and candidate.settled:
            # The highest but for those that a third of the miners could have raised together.
            usual = max(sorted(others, reverse=True)[len(others) // 3], 0)
            closing = CLOSING * (1 + 1 / len(others))
            floor = max(least_limit, NEARLY_IDENTICAL if usual > ALL_ALIKE else 0.0)
            floor = max(floor, LEAST_AMONG_FEW if len(others) == 2 else 0.0)
            limit = min(max(usual + closing * (1 - usual), floor), IDENTICAL)
        if cosine > limit:
            reasons[candidate.hotkey] = Cause(
                Code.DUPLICATE,
                f"it repeats {source.name} (cosine {cosine:.3f}, over the limit of {limit:.3f}); "
                "send this round's training on this hotkey's own pages",
            )
    return reasons
