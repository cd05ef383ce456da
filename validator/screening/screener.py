"""The screening: which contributions are merged, and how far each may move the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from protocol.base.errors import InvalidError
from protocol.base.reasons import Cause, Code
from protocol.spec import RunSpec
from protocol.training.data.pages import Corpus
from protocol.training.evaluator import Evaluator
from protocol.update.rule import UpdateRule
from validator.history import History
from validator.history.standing import barred_for, lately_caught
from validator.measuring.cores import Cores
from validator.measuring.inputs import Base, Contribution
from validator.measuring.row_losses import RowLosses
from validator.measuring.sketch import Floats, RunningSummary, SketchSigns
from validator.screening.duplicates import DuplicateDetector
from validator.screening.intake import Intake
from validator.screening.loss_check import MIN_ROWS, RUINOUS_RISE, TOLERATED_RISE, LossCheck
from validator.screening.merging import TOLERANCE, Accepted, Merger
from validator.screening.norms import Candidate, norm_outliers

MAX_SEARCHES = 2
_ALL_ZERO = Cause(Code.ALL_ZERO, "all of its values are zero; send the update that training gave")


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
        self._signs = SketchSigns(rule.layout, secret)
        self._cores = Cores()
        self._duplicates = DuplicateDetector()

    def prepare(self, round: int, base: Base, entropy: str) -> ScreeningBaseline:
        return ScreeningBaseline(self._loss_check(round, base, entropy), self._result_sketch(base))

    def begin(
        self,
        round: int,
        base: Base,
        contributions: Sequence[Contribution],
        history: History,
        on_reduced: Callable[[int, bytes], object] = lambda index, reduced: None,
    ) -> Intake:
        """For contributions that have yet to arrive. Feed it, and then pass it to `screen`."""
        barred = _barred(contributions, history)
        tolerance = TOLERANCE if self._spec.version >= 2 else 0.0
        return Intake(
            self._rule,
            self._signs,
            self._cores,
            Merger(self._rule, self._cores, tolerance, on_reduced),
            [each for each in contributions if each.hotkey not in barred],
            self._spec.inner.page_tokens,
            after_skip=base.round < round - 1,
        )

    def screen(
        self,
        round: int,
        base: Base,
        contributions: Sequence[Contribution],
        entropy: str,
        history: History,
        baseline: ScreeningBaseline | None = None,
        intake: Intake | None = None,
    ) -> Screening:
        """The roster keeps the order of `contributions`."""
        intake = intake or self.begin(round, base, contributions, history)
        baseline = baseline or self.prepare(round, base, entropy)
        left, rejections = self._sift(round, base, contributions, history, baseline, intake)
        screening = self._merge(intake.merger, left, rejections)
        if baseline.loss_check and screening.accepted:
            screening = self._without_harm(
                intake.merger, base, screening, left, baseline.loss_check
            )
        merged = {member.hotkey for member in screening.accepted}
        self._duplicates.note(round, [each for each in left if each.hotkey in merged])
        return screening

    def review(
        self,
        round: int,
        base: Base,
        contributions: Sequence[Contribution],
        entropy: str,
        history: History,
    ) -> list[Candidate]:
        """Those that we would have accepted, had the slot been ours. Nothing is merged."""
        intake = self.begin(round, base, contributions, history)
        baseline = self.prepare(round, base, entropy)
        left, _ = self._sift(round, base, contributions, history, baseline, intake)
        harmful = baseline.loss_check.culprits(left) if baseline.loss_check and left else {}
        left = [candidate for candidate in left if candidate.hotkey not in harmful]
        self._duplicates.note(round, left)
        return left

    def rise(self, round: int, base: Base, piece: Callable[[int], bytes], entropy: str) -> float:
        """The share by which a state surely raises the loss on fresh rows; 0 if we try none."""
        loss_check = self._loss_check(round, base, entropy)
        return loss_check.rise(piece) if loss_check else 0.0

    def _sift(
        self,
        round: int,
        base: Base,
        contributions: Sequence[Contribution],
        history: History,
        baseline: ScreeningBaseline,
        intake: Intake,
    ) -> tuple[list[Candidate], dict[str, Cause]]:
        """The tests that need no merge: who is left, and why the others are not."""
        rejections = _barred(contributions, history)
        hotkeys = [each.hotkey for each in contributions if each.hotkey not in rejections]
        candidates = intake.finish(hotkeys)
        rejections |= {key: intake.flaws[key] for key in hotkeys if key in intake.flaws}
        rejections |= {each.hotkey: _ALL_ZERO for each in candidates if not each.summary.norm}

        def left() -> list[Candidate]:
            return [candidate for candidate in candidates if candidate.hotkey not in rejections]

        rejections |= norm_outliers(left(), after_skip=base.round < round - 1)
        if baseline.loss_check:
            rejections |= baseline.loss_check.useless(left(), lately_caught(history))
        rejections |= self._duplicates.copies(left(), base.round, baseline.result_sketch)
        return left(), rejections

    def _result_sketch(self, base: Base) -> Floats | None:
        if (result := base.result) is None:
            return None
        rule, parts = self._rule, range(self._rule.layout.parts)
        running = RunningSummary(rule.layout, self._signs)
        try:
            self._cores.map(lambda i: running.add(i, rule.result_stretches(i, result(i))), parts)
        except InvalidError:
            return None
        return running.summary(parts).sketch

    def _loss_check(self, round: int, base: Base, entropy: str) -> LossCheck | None:
        wanted = self._spec.incentives.check_rows
        if wanted < MIN_ROWS:
            return None
        block, pages = round * self._spec.blocks_per_round, -(-wanted // self._corpus.batch_size)
        rows = torch.cat(
            [self._corpus.fresh_page("trial", block, entropy, n) for n in range(pages)]
        )
        return LossCheck(RowLosses(self._rule, self._evaluator, base, rows[:wanted], self._cores))

    def _merge(
        self, merger: Merger, candidates: Sequence[Candidate], rejections: Mapping[str, Cause]
    ) -> Screening:
        if not candidates:
            return Screening((), rejections)
        parts = range(self._rule.layout.parts)
        merger.revise(candidates)
        merger.reduce(merger.due(parts))
        reduced = [merger.reduced[index] for index in parts]
        return Screening(merger.accepted, rejections, tuple(merger.caps), reduced)

    def _without_harm(
        self,
        merger: Merger,
        base: Base,
        whole: Screening,
        candidates: list[Candidate],
        loss_check: LossCheck,
    ) -> Screening:
        """Culprits are blamed only if the merge is much better without them."""

        def rise_of(screening: Screening) -> float:
            return loss_check.rise(lambda i: base.stepped(self._rule, i, screening.reduced[i]))

        rise, screening = rise_of(whole), whole
        for _ in range(MAX_SEARCHES if rise > TOLERATED_RISE else 0):
            if not (culprits := loss_check.culprits(candidates)):
                break
            candidates = [candidate for candidate in candidates if candidate.hotkey not in culprits]
            screening = self._merge(merger, candidates, {**screening.rejections, **culprits})
            if rise_of(screening) < min(rise / 4, RUINOUS_RISE):
                return screening
        return whole if rise < RUINOUS_RISE else replace(whole, accepted=(), caps=(), reduced=())


def _barred(contributions: Sequence[Contribution], history: History) -> dict[str, Cause]:
    return {
        each.hotkey: Cause(
            Code.BARRED, f"it failed an audit, and is left out of {rounds} more sealed round(s)"
        )
        for each in contributions
        if (rounds := barred_for(history, history.miners.get(each.hotkey)))
    }
