"""The screening's work on a round whose parts are still arriving.

Each part is sketched when it arrives. Once a part has come from everybody it is reduced, on the
guess that the norms so far hold for the whole and that no later test will reject anyone. Nothing is
decided here: the `Screener` decides, and the `Merger` then redoes what was guessed wrongly.
"""

from collections.abc import Collection, Container, Iterable, Sequence

from protocol.base.errors import InvalidError
from protocol.base.reasons import Cause
from protocol.update.rule import UpdateRule
from validator.measuring.cores import Cores
from validator.measuring.inputs import Contribution
from validator.measuring.sketch import RunningSummary, SketchSigns
from validator.screening.merging import Merger
from validator.screening.norms import Candidate, norm_outliers

Arrival = tuple[str, int]
"""A hotkey, and the index of its part."""


class Intake:
    """One call at a time. It keeps a sketch for each miner and one result, and no contribution."""

    def __init__(
        self,
        rule: UpdateRule,
        signs: SketchSigns,
        cores: Cores,
        merger: Merger,
        contributions: Sequence[Contribution],
        page_tokens: int,
        *,
        after_skip: bool,
    ) -> None:
        self.merger = merger
        self.flaws: dict[str, Cause] = {}
        """Why each contribution that does not decode does not."""
        self._rule = rule
        self._cores = cores
        self._page_tokens = page_tokens
        self._after_skip = after_skip
        self._contributions = {each.hotkey: each for each in contributions}
        self._summaries = {key: RunningSummary(rule.layout, signs) for key in self._contributions}
        self._guessed_from: tuple[list[str], set[int]] = ([], set())
        self._due: list[int] = []

    def advance(self, arrivals: Iterable[Arrival], lost: Container[str]) -> bool:
        """Read new parts, and reduce a few. `lost` are the miners whose parts will not all come.

        Returns whether there is more to reduce. That is left to the next call, so that the last
        arrival never waits behind much guesswork.
        """
        self._cores.map(self._read, arrivals)
        live = [key for key in self._summaries if key not in lost and key not in self.flaws]
        if not live:
            return False
        arrived = set.intersection(*(self._summaries[key].parts for key in live))
        if arrived and (live, arrived) != self._guessed_from:
            self._guessed_from = live, arrived
            self._due = self._guess(live, arrived)
        batch, self._due = self._due[: self._cores.count], self._due[self._cores.count :]
        self.merger.reduce(batch)
        return bool(self._due)

    def finish(self, hotkeys: Sequence[str]) -> list[Candidate]:
        """Read what is left of these contributions. Returns those that decode."""
        parts = range(self._rule.layout.parts)
        unread = [(key, i) for i in parts for key in hotkeys if i not in self._summaries[key].parts]
        self._cores.map(self._read, unread)
        return [self._candidate(key, parts) for key in hotkeys if key not in self.flaws]

    def _guess(self, live: Sequence[str], arrived: set[int]) -> list[int]:
        candidates = [self._candidate(key, arrived) for key in live]
        candidates = [each for each in candidates if each.summary.norm]
        outliers = norm_outliers(candidates, self._after_skip)
        candidates = [each for each in candidates if each.hotkey not in outliers]
        if not candidates:
            return []
        self.merger.revise(candidates)
        return self.merger.due(arrived)

    def _read(self, arrival: Arrival) -> None:
        hotkey, index = arrival
        if hotkey in self._contributions and hotkey not in self.flaws:
            try:
                payload = self._contributions[hotkey].payload(index)
                self._summaries[hotkey].add(index, self._rule.stretches(index, payload))
            except InvalidError as error:
                self.flaws[hotkey] = error.cause

    def _candidate(self, hotkey: str, parts: Collection[int]) -> Candidate:
        contribution = self._contributions[hotkey]
        steps = contribution.tokens / self._page_tokens
        return Candidate(contribution, self._summaries[hotkey].summary(parts), steps)
