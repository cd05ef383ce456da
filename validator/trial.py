"""The screening's tests on fresh rows: of contributions that stand apart, and of the merge."""

import math
from collections.abc import Container, Sequence
from statistics import median, median_high

from torch import Tensor

from validator.entrants import Entrant, Usual, can_compare
from validator.likeness import agreements
from validator.outline import SKETCH_SIZE
from validator.probe import Probe

MIN_ROWS = 8
MIN_AGREEMENT = 4 / math.sqrt(SKETCH_SIZE)
USEFUL = 0.25
"""The share of the usual agreement, and of the usual gain, below which an update is useless."""
SURE_ERRORS = 3
TOLERATED_RISE = 0.05
"""A share of the loss. Outer momentum overshoots, so honest rounds may raise it a little."""
RUINOUS_RISE = 0.5
CULPRIT_LEAD = 3


class Trial:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._before = probe.before().mean(1)

    def useless(self, entrants: Sequence[Entrant], caught: Container[str]) -> dict[str, str]:
        """Those that neither point the way the others do, nor lower the loss as they do.

        The first test is free and names the suspects; only they cost forward passes. Those that
        were `caught` lately get no benefit of the doubt.
        """
        if not can_compare(entrants):
            return {}
        usual, agreed = Usual.among(entrants), agreements(entrants)
        telling = median_high(agreed) >= MIN_AGREEMENT
        least = USEFUL * max(median_high(agreed), MIN_AGREEMENT)
        suspects = [
            entrant
            for entrant, agreement in zip(entrants, agreed, strict=True)
            if (telling or entrant.hotkey in caught)
            and agreement < least * min(entrant.steps / usual.steps, 1)
        ]
        if not suspects:
            return {}
        # The median member may be a slow one, whose gain is lost in noise.
        good = sorted(agreed)[len(agreed) * 3 // 4]
        yardstick = self._gains(entrants[agreed.index(good)], usual)
        reasons = {}
        for suspect in suspects:
            gains = self._gains(suspect, usual)
            bound = _mean if suspect.hotkey in caught else _surely
            if bound(yardstick) > 0 and bound(USEFUL * yardstick - gains) > 0:
                reasons[suspect.hotkey] = (
                    f"it shares no direction with the others, and gains {gains.mean():.3g} nats a "
                    f"token on fresh data where a good one gains {yardstick.mean():.3g}; send "
                    "the update that training gave"
                )
        return reasons

    def rise(self, reduced: Sequence[bytes]) -> float:
        """The share by which applying these reduced parts surely raises the loss."""
        return self._rise(self._probe.after(reduced))

    def culprits(self, entrants: Sequence[Entrant]) -> dict[str, str]:
        """Those that, applied alone, do far more harm than most. Always a minority."""
        usual = Usual.among(entrants)
        rises = [self._rise(self._probe.moved(e.contribution, usual.clip(e))) for e in entrants]
        limit = max(CULPRIT_LEAD * median(rises), TOLERATED_RISE)
        return {
            entrant.hotkey: (
                f"the merged model was worse with it, and alone it raises the loss on fresh data "
                f"by {rise:.0%}; check the learning rate, the data and the GPU"
            )
            for entrant, rise in zip(entrants, rises, strict=True)
            if rise > limit
        }

    def _rise(self, losses: Tensor) -> float:
        # Under one nat, a share of the loss would make much of nothing.
        rise = _surely(losses.mean(1) - self._before) / max(float(self._before.mean()), 1)
        return rise if math.isfinite(rise) else math.inf

    def _gains(self, entrant: Entrant, usual: Usual) -> Tensor:
        return self._probe.gains(entrant.contribution, usual.norm / entrant.outline.norm).mean(1)


def _mean(rows: Tensor) -> float:
    return float(rows.mean())


def _surely(rows: Tensor) -> float:
    """A lower bound on the mean."""
    return float(rows.mean() - SURE_ERRORS * rows.std() / math.sqrt(len(rows)))
