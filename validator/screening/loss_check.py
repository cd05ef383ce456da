"""The screening's tests on fresh rows: of contributions that stand apart, and of the merge."""

import math
from collections.abc import Callable, Container, Sequence
from statistics import median, median_high

from torch import Tensor

from protocol.base.reasons import Cause, Code
from validator.measuring.row_losses import RowLosses
from validator.measuring.sketch import SKETCH_SIZE
from validator.screening.duplicates import agreements
from validator.screening.norms import Candidate, RoundMedians, can_compare

MIN_ROWS = 8
MIN_AGREEMENT = 4 / math.sqrt(SKETCH_SIZE)
USEFUL = 0.25
"""The share of the usual agreement, and of the usual gain, below which an update is useless."""
SURE_ERRORS = 3
TOLERATED_RISE = 0.05
"""A share of the loss. Outer momentum overshoots, so honest rounds may raise it a little."""
RUINOUS_RISE = 0.5
CULPRIT_LEAD = 3


class LossCheck:
    def __init__(self, losses: RowLosses) -> None:
        self._losses = losses
        self._before = losses.before().mean(1)

    def useless(self, candidates: Sequence[Candidate], caught: Container[str]) -> dict[str, Cause]:
        """Those that neither point the way the others do, nor lower the loss as they do.

        The first test is free and names the suspects; only they cost forward passes. Those that
        were `caught` lately get no benefit of the doubt.
        """
        if not can_compare(candidates):
            return {}
        medians, agreed = RoundMedians.among(candidates), agreements(candidates)
        telling = median_high(agreed) >= MIN_AGREEMENT
        least = USEFUL * max(median_high(agreed), MIN_AGREEMENT)
        suspects = [
            candidate
            for candidate, agreement in zip(candidates, agreed, strict=True)
            if (telling or candidate.hotkey in caught)
            and agreement < least * min(candidate.steps / medians.steps, 1)
        ]
        if not suspects:
            return {}
        # The median member may be a slow one, whose gain is lost in noise.
        good = sorted(agreed)[len(agreed) * 3 // 4]
        yardstick = self._gains(candidates[agreed.index(good)], medians)
        reasons = {}
        for suspect in suspects:
            gains = self._gains(suspect, medians)
            bound = _mean if suspect.hotkey in caught else _surely
            if bound(yardstick) > 0 and bound(USEFUL * yardstick - gains) > 0:
                reasons[suspect.hotkey] = Cause(
                    Code.USELESS,
                    f"it shares no direction with the others, and gains {gains.mean():.3g} nats a "
                    f"token on fresh data where a good one gains {yardstick.mean():.3g}; send "
                    "the update that training gave",
                )
        return reasons

    def rise(self, piece: Callable[[int], bytes]) -> float:
        """The share by which moving to the state with these pieces surely raises the loss."""
        return self._rise(self._losses.after(piece))

    def culprits(self, candidates: Sequence[Candidate]) -> dict[str, Cause]:
        """Those that, applied alone, do far more harm than most. Always a minority."""
        medians = RoundMedians.among(candidates)
        rises = [
            self._rise(self._losses.moved(e.contribution, medians.clip(e))) for e in candidates
        ]
        limit = max(CULPRIT_LEAD * median(rises), TOLERATED_RISE)
        return {
            candidate.hotkey: Cause(
                Code.HARMFUL,
                f"the merged model was worse with it, and alone it raises the loss on fresh data "
                f"by {rise:.0%}; check the learning rate, the data and the GPU",
            )
            for candidate, rise in zip(candidates, rises, strict=True)
            if rise > limit
        }

    def _rise(self, losses: Tensor) -> float:
        # Under one nat, a share of the loss would make much of nothing.
        rise = _surely(losses.mean(1) - self._before) / max(float(self._before.mean()), 1)
        return rise if math.isfinite(rise) else math.inf

    def _gains(self, candidate: Candidate, medians: RoundMedians) -> Tensor:
        return self._losses.gains(
            candidate.contribution, medians.norm / candidate.summary.norm
        ).mean(1)


def _mean(rows: Tensor) -> float:
    return float(rows.mean())


def _surely(rows: Tensor) -> float:
    """A lower bound on the mean."""
    return float(rows.mean() - SURE_ERRORS * rows.std() / math.sqrt(len(rows)))
