"""What a round's receipt scores show: a pure function of them and of the run spec.

A miner's weights drift from the validator's, the more so the faster it is and the younger the run.
So honest receipts match at a cosine of 0.1 to 0.95, and no one bar suits them all. A miner's rows
are held against chance, against its own best rows, and against a shortcut; never against other
miners' rows. Those serve one end only: where hardly anybody's receipts hold, nobody is blamed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median

from protocol.messages import ReceiptCheck
from protocol.messages.report import MAX_NAMED_ROWS
from protocol.spec import IncentiveSpec
from protocol.training.config import RECEIPT_QUARTERS
from validator.auditing.receipt_scores import RowScore

SECOND_LOOK = 4
"""A miner in doubt has this many times `receipt_rows` checked."""
LEAST_ROWS = 8
FALSE_SHARE = 0.2
"""A row is false if it matches less than this share as well as its miner's best quarter of rows."""
STEADY_TOKENS = 64
"""The cosine of a shorter row, or quarter, scatters more, and is judged only at a higher level."""
LEAST_TOKENS = 1500
"""In a sample whose median or mean may count against its miner."""
TOLERATED = 0.04
"""This share of the rows, or one row, is forgiven: about one honest row in 300 does not match."""
FAILING, FAILING_ROWS = 0.1, 6
"""So large a share, and so many rows, make a miner's receipts false."""
CHANCE = 0.025
"""A median under this is what guessing gives: five standard errors over 0, at 64 rows."""
SHOWN = 0.15
"""A median over this shows that the round's receipts can be checked at all."""
SHORTCUT_MARGIN = 0.08
WITNESSES = 0.25
"""The share of the members that must meet a standard before anybody fails by it."""
WITNESS_LEAD = 2.5
"""A miner that claims over this many times as much as the witnesses drifts much further than they.
It is not paid for what does not match, but neither is it barred."""


@dataclass(frozen=True)
class Sample:
    """The rows that were checked of one member."""

    config: IncentiveSpec
    scores: Sequence[RowScore]
    tokens: int
    is_whole: bool
    """It holds the second look's rows, or all that were claimed."""

    @cached_property
    def median(self) -> float:
        """Beyond what receipts that were made from other rows would reach."""
        return median(each.cosine - each.control for each in self.scores)

    @cached_property
    def level(self) -> float:
        """The upper quartile, which false rows hardly move."""
        return sorted(each.cosine for each in self.scores)[len(self.scores) * 3 // 4]

    @cached_property
    def is_clear(self) -> bool:
        return self._can_judge(median(each.tokens for each in self.scores))

    @cached_property
    def false(self) -> list[RowScore]:
        return [
            each
            for each in self.scores
            if (self._can_judge(each.tokens) and each.cosine < FALSE_SHARE * self.level)
            or (self._can_judge(each.tokens / RECEIPT_QUARTERS) and each.weakest < 0)
        ]

    def _can_judge(self, tokens: float) -> bool:
        return self.level >= self.config.receipt_cosine * math.sqrt(max(STEADY_TOKENS / tokens, 1))

    @property
    def excess(self) -> float:
        """The share of its rows that are false, beyond those forgiven."""
        rows = len(self.scores)
        return max(len(self.false) - max(TOLERATED * rows, 1), 0) / rows

    @cached_property
    def depth(self) -> float:
        """How much better it matches the whole model than half of its layers."""
        return fmean(each.cosine - each.shortcut for each in self.scores)

    def holds(self) -> bool:
        return self.is_clear and not self.excess

    def shows_work(self) -> bool:
        return self.median > SHOWN and self.depth > -SHORTCUT_MARGIN / 2

    def could_cost_pay(self, margin: float) -> bool:
        """To somebody whose figures differ from ours by that much."""
        bar = FALSE_SHARE * self.level + margin
        has_false = any(e.cosine < bar or e.weakest < margin for e in self.scores)
        return has_false or self.median < CHANCE + margin or self.depth < margin - SHORTCUT_MARGIN

    @property
    def is_in_doubt(self) -> bool:
        is_odd = self.false or self.median < 3 * CHANCE or self.depth < -SHORTCUT_MARGIN / 2
        return bool(is_odd) and not self.is_whole


def grade_receipts(samples: Mapping[str, Sample]) -> list[ReceiptCheck]:
    return [_grade(hotkey, each, [*samples.values()]) for hotkey, each in samples.items()]


def unchecked(hotkey: str, why: str) -> ReceiptCheck:
    return ReceiptCheck(hotkey=hotkey, outcome="unproven", reason=f"it was not checked: {why}")


def _grade(hotkey: str, sample: Sample, everyone: Sequence[Sample]) -> ReceiptCheck:
    def is_met(standard: Callable[[Sample], bool], lead: float = math.inf) -> bool:
        met = sum(standard(each) for each in everyone if each.tokens * lead >= sample.tokens)
        return met >= WITNESSES * len(everyone)

    rows, tokens = len(sample.scores), sum(each.tokens for each in sample.scores)
    is_final = rows >= LEAST_ROWS and not sample.is_in_doubt
    is_sure = is_final and tokens >= LEAST_TOKENS and is_met(Sample.shows_work)
    false = sample.false if is_final and is_met(Sample.holds) else []
    standard, refutation = Sample.shows_work, None
    if is_sure and sample.median < CHANCE:
        false = [each for each in sample.scores if each.cosine - each.control < SHOWN]
        refutation = f"its receipts for {len(false)} of {rows} rows are no better than guesses"
    elif is_sure and sample.depth < -SHORTCUT_MARGIN:
        refutation = "its receipts match half of the layers better than the whole model"
    elif len(false) >= max(FAILING * rows, FAILING_ROWS):
        standard, refutation = (
            Sample.holds,
            f"its receipts for {len(false)} of {rows} rows are false",
        )

    paid = 0.0
    if refutation is None:
        paid = max(1 - sample.config.false_receipt_cost * sample.excess, 0) if false else 1
        outcome, reason = _unrefuted(sample, len(false))
    elif is_met(standard, WITNESS_LEAD):
        outcome, reason = "false", refutation
    else:
        outcome = "unproven"
        reason = f"{refutation}; it claims far more than most, and may only have drifted"
    return ReceiptCheck.model_validate(
        {
            "hotkey": hotkey,
            "outcome": outcome,
            "reason": reason,
            "rows": rows,
            "cosine": round(fmean(each.cosine for each in sample.scores), 4),
            "shortcut": round(fmean(each.shortcut for each in sample.scores), 4),
            "false": len(false),
            "false_rows": [each.row for each in false[:MAX_NAMED_ROWS]],
            "paid": paid,
        }
    )


def _unrefuted(sample: Sample, false: int) -> tuple[str, str]:
    rows = len(sample.scores)
    if not sample.is_clear:
        return "unproven", "its weights had drifted too far from ours to judge single rows"
    if rows < LEAST_ROWS or sample.is_in_doubt:
        return "unproven", f"only {rows} of its rows were checked"
    if len(sample.false) > false and not sample.holds():
        return "unproven", "some rows do not match, but neither do those of miners like it"
    held = f"its receipts for {rows - false} of {rows} rows hold"
    if sample.depth < SHORTCUT_MARGIN / 2:
        return "unproven", f"{held}, but half of the layers would have given much the same"
    return "proven", held
