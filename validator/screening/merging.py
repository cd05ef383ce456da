"""Merging a round's contributions, and keeping every reduced part for as long as it stays right."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from protocol.update.rule import UpdateRule, WeightedPayload
from validator.measuring.cores import Cores
from validator.screening.norms import Candidate, RoundMedians, caps

TOLERANCE = 0.05
"""Under version 2, a seal's clips and caps may differ from the screening's by this share."""


class Accepted(NamedTuple):
    hotkey: str
    weight: float
    clip: float


class Merger:
    """A reduced part depends on the roster, its weights and clips, and the caps of the part's
    tensors. `revise` sets these, and forgets only the parts whose inputs it changed.

    `on_reduced` is called with each part's index and bytes, on the thread that reduced it.
    """

    def __init__(
        self,
        rule: UpdateRule,
        cores: Cores,
        tolerance: float,
        on_reduced: Callable[[int, bytes], object],
    ) -> None:
        layout = rule.layout
        self.accepted: tuple[Accepted, ...] = ()
        self.caps = [0.0] * len(layout.names)
        self.reduced: dict[int, bytes] = {}
        self._rule = rule
        self._cores = cores
        self._tolerance = tolerance
        self._on_reduced = on_reduced
        self._candidates: Sequence[Candidate] = ()
        self._parts_of: list[set[int]] = [set() for _ in layout.names]
        for index in range(layout.parts):
            for segment in layout.segments(index):
                self._parts_of[segment.tensor].add(index)

    def revise(self, candidates: Sequence[Candidate]) -> None:
        medians = RoundMedians.among(candidates)
        accepted = tuple(Accepted(e.hotkey, medians.weight(e), medians.clip(e)) for e in candidates)
        if not (self.reduced and self._is_near(accepted)):
            self.accepted, self._candidates, self.reduced = accepted, candidates, {}
        for tensor, cap in enumerate(caps(candidates)):
            affected = self._parts_of[tensor] & self.reduced.keys()
            if not (affected and math.isclose(self.caps[tensor], cap, rel_tol=self._tolerance)):
                self.caps[tensor] = cap
                for index in affected:
                    del self.reduced[index]

    def due(self, arrived: Collection[int]) -> list[int]:
        """The parts to reduce, of those that have arrived from everybody. A part waits for the
        others that share its tensors, since a cap is known only once its whole tensor is."""
        waiting = (parts for parts in self._parts_of if not parts.issubset(arrived))
        return sorted(set(arrived).difference(self.reduced, *waiting))

    def reduce(self, indices: Iterable[int]) -> None:
        self.reduced.update(self._cores.map(self._reduce, indices))

    def _reduce(self, index: int) -> tuple[int, bytes]:
        shares = (
            WeightedPayload(candidate.contribution.payload(index), member.weight, member.clip)
            for candidate, member in zip(self._candidates, self.accepted, strict=True)
        )
        reduced = self._rule.reduce(index, shares, self.caps)
        self._on_reduced(index, reduced)
        return index, reduced

    def _is_near(self, accepted: Sequence[Accepted]) -> bool:
        return len(accepted) == len(self.accepted) and all(
            (old.hotkey, old.weight) == (new.hotkey, new.weight)
            and math.isclose(old.clip, new.clip, rel_tol=self._tolerance)
            for old, new in zip(self.accepted, accepted, strict=True)
        )
