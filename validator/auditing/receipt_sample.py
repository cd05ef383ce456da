"""The rows that were checked of one member, held against chance and against its own best rows.

A miner's weights drift from the validator's, the more so the faster it is and the younger the run.
So honest receipts match at a cosine of 0.1 to 0.95, and no one bar suits them all.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median

from protocol.spec import IncentiveSpec
from protocol.training.config import RECEIPT_QUARTERS
from validator.auditing.receipt_scores import RowScore

SECOND_LOOK = 4
"""A miner in doubt has this many times `receipt_rows` checked."""
FALSE_SHARE = 0.2
"""A row is false if it matches less than this share as well as its miner's best quarter of rows."""
STEADY_TOKENS = 64
"""The cosine of a shorter row, or quarter, scatters more, and is judged only at a higher level."""
TOLERATED, TOLERATED_ROWS = 0.04, 2
"""This share of the rows, or so many, are forgiven. About one honest row in 300 does not match."""
FIRST_STEPS = 4
"""So many of a run's first steps each change the model so much that their rows may match no weights
that a validator has. They are not judged."""
CHANCE = 0.025
"""A median under this is what guessing gives: five standard errors over 0, at 64 rows."""
SHOWN = 0.15
"""A median over this shows that the round's receipts can be checked at all."""


@dataclass(frozen=True)
class Sample:
    config: IncentiveSpec
    drawn: Sequence[RowScore]
    tokens: int
    """Its claim."""
    is_whole: bool
    """It holds the second look's rows, or all that were claimed."""
    is_first_round: bool = False

    @cached_property
    def scores(self) -> Sequence[RowScore]:
        """Those that it is judged by."""
        return [each for each in self.drawn if each.step >= FIRST_STEPS * self.is_first_round]

    @cached_property
    def control(self) -> float:
        """What receipts that were made from other rows would reach."""
        return fmean(each.control for each in self.drawn)

    @cached_property
    def median(self) -> float:
        return median([each.cosine for each in self.scores] or [0]) - self.control

    @cached_property
    def level(self) -> float:
        """The upper quartile, which false rows hardly move."""
        return sorted(each.cosine for each in self.drawn)[len(self.drawn) * 3 // 4]

    @property
    def cosine(self) -> float:
        return fmean(each.cosine for each in self.drawn)

    @property
    def trace(self) -> float:
        return fmean([fmean(each.traces) for each in self.drawn if each.traces] or [0])

    @cached_property
    def is_clear(self) -> bool:
        return self._can_judge(median(each.tokens for each in self.drawn))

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
        rows = len(self.drawn)
        return max(len(self.false) - max(TOLERATED * rows, TOLERATED_ROWS), 0) / rows

    def holds(self) -> bool:
        return self.is_clear and not self.excess

    def shows_work(self) -> bool:
        return self.median > SHOWN

    @property
    def is_odd(self) -> bool:
        return bool(self.false) or self.median < 3 * CHANCE
