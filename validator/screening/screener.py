"""The screening: which contributions are merged, and how far each may move the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from protocol.base.reasons import Cause, Code
from protocol.spec import RunSpec
from protocol.training.data.pages import Corpus
from protocol.training.evaluator import Evaluator
from protocol.update.rule import Stretch, UpdateRule, WeightedPayload
from validator.history import History
from validator.history.standing import barred_for, lately_caught
from validator.measuring.inputs import Base, Contribution
from validator.measuring.row_losses import RowLosses
from validator.measuring.sketch import Floats, summarize
from validator.screening.duplicates import DuplicateDetector
from validator.screening.loss_check import MIN_ROWS, RUINOUS_RISE, TOLERATED_RISE, LossCheck
from validator.screening.norms import Candidate, RoundMedians, caps, norm_outliers

MAX_SEARCHES = 2


class Accepted(NamedTuple):
    hotkey: str
    weight: float
    clip: float


@dataclass(frozen=True)
class Screening:
    accepted: tuple[Accepted, ...]
    """In roster order. With nobody, the round is skipped."""
    rejections: Mapping[str, Cause]
    caps: tuple[float, ...] = ()
    reduced: Sequence[bytes] = ()


class ScreeningBaseline(NamedTuple):
    """What needs no contribution, and so can be done while they are still arriving."""

    loss_check: LossCheck | None
    result_sketch: Floats | None


class Screener:
    """Keep one for the run, since it remembers what could be replayed. One call at a time."""

    def __init__(
        self,
        spec: RunSpec,
        rule: UpdateRule,
        evaluator: Evaluator,
        corpus: Corpus,
        *,
        secret: str = "",
    ) -> None:
        self._spec = spec
        self._rule = rule
        self._evaluator = evaluator
        self._corpus = corpus
        self._secret = secret
        self._duplicates = DuplicateDetector()

    def prepare(self, round: int, base: Base, entropy: str) -> ScreeningBaseline:
        return ScreeningBaseline(self._loss_check(round, base, entropy), self._result_sketch(base))

    def screen(
        self,
        round: int,
        base: Base,
        contributions: Sequence[Contribution],
        entropy: str,
        history: History,
        baseline: ScreeningBaseline | None = None,
    ) -> Screening:
        """The roster keeps the order of `contributions`."""
        rejections = _barred(contributions, history)
        candidates, flaws = self._read([c for c in contributions if c.hotkey not in rejections])
        rejections |= flaws

        def left() -> list[Candidate]:
            return [candidate for candidate in candidates if candidate.hotkey not in rejections]

        loss_check, result_sketch = baseline or self.prepare(round, base, entropy)
        rejections |= norm_outliers(left(), after_skip=base.round < round - 1)
        if loss_check:
            rejections |= loss_check.useless(left(), lately_caught(history))
        rejections |= self._duplicates.copies(left(), base.round, result_sketch)
        screening = self._merge(left(), rejections)
        if loss_check and screening.accepted:
            screening = self._without_harm(screening, left(), loss_check)
        merged = {member.hotkey for member in screening.accepted}
        self._duplicates.note(
            round, [candidate for candidate in candidates if candidate.hotkey in merged]
        )
        return screening

    def _read(
        self, contributions: Sequence[Contribution]
    ) -> tuple[list[Candidate], dict[str, Cause]]:
        updates = {c.hotkey: partial(_read, self._rule.stretches, c.payload) for c in contributions}
        summaries, flaws = summarize(self._rule.layout, updates, self._secret)
        flaws |= {
            hotkey: Cause(
                Code.ALL_ZERO, "all of its values are zero; send the update that training gave"
            )
            for hotkey, summary in summaries.items()
            if not summary.norm
        }
        candidates = [
            Candidate(each, summaries[each.hotkey], each.tokens / self._spec.inner.page_tokens)
            for each in contributions
            if each.hotkey not in flaws
        ]
        return candidates, flaws

    def _result_sketch(self, base: Base) -> Floats | None:
        if base.result is None:
            return None
        updates = {base.round: partial(_read, self._rule.result_stretches, base.result)}
        summaries, _ = summarize(self._rule.layout, updates, self._secret)
        return summaries[base.round].sketch if summaries else None

    def _loss_check(self, round: int, base: Base, entropy: str) -> LossCheck | None:
        wanted = self._spec.incentives.check_rows
        if wanted < MIN_ROWS:
            return None
        block, pages = round * self._spec.blocks_per_round, -(-wanted // self._corpus.batch_size)
        rows = torch.cat([self._corpus.page("trial", block, entropy, n) for n in range(pages)])
        return LossCheck(RowLosses(self._rule, self._evaluator, base, rows[:wanted]))

    def _merge(self, candidates: Sequence[Candidate], rejections: Mapping[str, Cause]) -> Screening:
        if not candidates:
            return Screening((), rejections)
        medians, limits = RoundMedians.among(candidates), caps(candidates)
        accepted = tuple(Accepted(e.hotkey, medians.weight(e), medians.clip(e)) for e in candidates)

        def reduce(index: int) -> bytes:
            shares = (
                WeightedPayload(candidate.contribution.payload(index), member.weight, member.clip)
                for candidate, member in zip(candidates, accepted, strict=True)
            )
            return self._rule.reduce(index, shares, limits)

        reduced = [reduce(index) for index in range(self._rule.layout.parts)]
        return Screening(accepted, rejections, limits, reduced)

    def _without_harm(
        self, whole: Screening, candidates: list[Candidate], loss_check: LossCheck
    ) -> Screening:
        """Culprits are blamed only if the merge is much better without them."""
        rise, screening = loss_check.rise(whole.reduced), whole
        for _ in range(MAX_SEARCHES if rise > TOLERATED_RISE else 0):
            if not (culprits := loss_check.culprits(candidates)):
                break
            candidates = [candidate for candidate in candidates if candidate.hotkey not in culprits]
            screening = self._merge(candidates, {**screening.rejections, **culprits})
            if loss_check.rise(screening.reduced) < min(rise / 4, RUINOUS_RISE):
                return screening
        return whole if rise < RUINOUS_RISE else replace(whole, accepted=(), caps=(), reduced=())


def _read(
    decode: Callable[[int, bytes | memoryview], Iterable[Stretch]],
    payload: Callable[[int], bytes | memoryview],
    index: int,
) -> Iterable[Stretch]:
    return decode(index, payload(index))


def _barred(contributions: Sequence[Contribution], history: History) -> dict[str, Cause]:
    return {
        each.hotkey: Cause(
            Code.BARRED, f"it failed an audit, and is left out of {rounds} more sealed round(s)"
        )
        for each in contributions
        if (rounds := barred_for(history, history.miners.get(each.hotkey)))
    }
