"""Copies, replays and twins, by the cosines of sketches, which no rescaling changes.

How alike honest contributions are depends on the model, the batch and the round. So a likeness
counts only when it stands far above what miners with about the same claim show.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from validator.entrants import Entrant
from validator.outline import Floats

KEPT_ROUNDS = 4
IDENTICAL = 0.999
OWN_LIMIT = 0.95
"""An honest miner that has just joined can repeat itself at 0.9. Lesser replays fail audits."""
CLOSING = 0.5
"""A copy has closed this share of the gap between the others' likeness and 1."""


class Source(NamedTuple):
    """Something that could be copied."""

    name: str
    sketch: Floats
    hotkey: str | None = None


class Match(NamedTuple):
    cosine: float
    source: Source


class Likeness:
    """Remembers the last rounds' sketches. After a restart it knows only the last result."""

    def __init__(self) -> None:
        self._rounds: dict[int, list[Source]] = {}

    def note(self, round: int, merged: Sequence[Entrant]) -> None:
        self._rounds[round] = [
            Source(f"{e.hotkey[:8]}'s contribution to round {round}", e.outline.sketch, e.hotkey)
            for e in merged
        ]
        for old in sorted(self._rounds)[:-KEPT_ROUNDS]:
            del self._rounds[old]

    def copies(
        self, entrants: Sequence[Entrant], base_round: int, result: Floats | None
    ) -> dict[str, str]:
        # What went into a skipped round rightly comes again.
        self._rounds = {round: each for round, each in self._rounds.items() if round <= base_round}
        earlier = [source for sources in self._rounds.values() for source in sources]
        if result is not None:
            earlier.append(Source(f"the global update of round {base_round}", result))
        fellows = [
            Source(f"{e.hotkey[:8]}'s contribution to this round", e.outline.sketch, e.hotkey)
            for e in entrants
        ]
        # From fresh weights everybody learns the same few things first.
        twins_from = IDENTICAL if base_round == 0 else 0.0
        return (
            _outliers(entrants, _closest(entrants, earlier, own=True), OWN_LIMIT)
            | _outliers(entrants, _closest(entrants, fellows, own=False), twins_from)
            | _outliers(entrants, _closest(entrants, earlier, own=False))
        )


def agreements(entrants: Sequence[Entrant]) -> list[float]:
    """For each of two or more, its median cosine with the others."""
    sketches = [entrant.outline.sketch for entrant in entrants]
    cosines = _cosines(sketches, sketches)
    return [float(np.median(np.delete(row, place))) for place, row in enumerate(cosines)]


def _cosines(rows: Sequence[Floats], columns: Sequence[Floats]) -> Floats:
    """In torch, because numpy's BLAS ignores the node's limit on threads."""
    return (torch.from_numpy(np.stack(rows)) @ torch.from_numpy(np.stack(columns)).T).numpy()


def _closest(entrants: Sequence[Entrant], sources: Sequence[Source], own: bool) -> dict[str, Match]:
    """Momentum makes a miner's own contributions alike, so those are a class of their own."""
    if not (entrants and sources):
        return {}
    cosines = _cosines([e.outline.sketch for e in entrants], [s.sketch for s in sources])
    matches = {}
    for entrant, row in zip(entrants, cosines, strict=True):
        places = [n for n, source in enumerate(sources) if (source.hotkey == entrant.hotkey) == own]
        if places:
            best = places[int(row[places].argmax())]
            matches[entrant.hotkey] = Match(float(row[best]), sources[best])
    return matches


def _outliers(
    entrants: Sequence[Entrant], matches: Mapping[str, Match], least_limit: float = 0.0
) -> dict[str, str]:
    matched, reasons = [entrant for entrant in entrants if entrant.hotkey in matches], {}
    for entrant in matched:
        cosine, source = matches[entrant.hotkey]
        others = [
            matches[other.hotkey].cosine
            for other in matched
            if other.hotkey not in (entrant.hotkey, source.hotkey)
            and 0.5 <= other.steps / entrant.steps <= 2
        ]
        limit = IDENTICAL
        if len(others) >= 2 and entrant.settled:
            # The highest but for those that a third of the miners could have raised together.
            usual = max(sorted(others, reverse=True)[len(others) // 3], 0)
            limit = min(max(usual + CLOSING * (1 - usual), least_limit), IDENTICAL)
        if cosine > limit:
            reasons[entrant.hotkey] = (
                f"it repeats {source.name} (cosine {cosine:.3f}, over the limit of {limit:.3f}); "
                "send this round's training on this hotkey's own pages"
            )
    return reasons
