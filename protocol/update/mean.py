"""How a reducer merges what the members sent of one tensor.

Progress is a sum of steps, so the members' progress is simply added: each step counts alike,
whoever took it. The sum is divided by how many usual members it amounts to. A slow member thus adds
its steps without watering down the others'.

Before that, each member is clipped to a little over the median's norm, which bounds what a minority
can do. Afterwards the mean is lengthened. The members' noise cancels, so the larger the roster, the
shorter its mean and the further that can be trusted: this is an outer rate that follows the roster.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import median, median_high

import torch
from torch import Tensor

from protocol.update.packing import MAX_VALUE, MIN_SCALE

LEAD = 1.5
"""How far beyond the median a norm may go."""
MOST_STEPS = 4
"""Times the median. Steps are only claimed, and a larger claim gets no larger say."""
_NORM_GRID = 2**14
"""The squares of 2^35 such whole numbers add up within 64 bits."""


def usual_steps(steps: Sequence[int]) -> int:
    """The steps of the member that holds the middle one of all steps."""
    ordered = sorted(_believed(steps))
    totals = accumulate(ordered)
    return next(e for e, total in zip(ordered, totals, strict=True) if 2 * total >= sum(ordered))


def shares_of(steps: Sequence[int]) -> list[float]:
    """How many usual members each one amounts to."""
    usual = usual_steps(steps)
    return [each / usual for each in _believed(steps)]


def clipped_mean(
    values: Sequence[Tensor], steps: Sequence[int], result_norm: float
) -> tuple[Tensor, float]:
    """The mean and its norm. `values` are overwritten."""
    shares, norms = shares_of(steps), [norm(each) for each in values]
    # A norm grows with the steps, as their root at least and in proportion at most.
    usual = median(n / math.sqrt(share) for n, share in zip(norms, shares, strict=True))
    total, squares = torch.zeros_like(values[0]), 0.0
    for each, share, length in zip(values, shares, norms, strict=True):
        limit = LEAD * usual * math.sqrt(share)
        total.add_(each.mul_(limit / length) if length > limit > 0 else each)
        squares += (min(length, limit) if limit else length) ** 2
    members, length = math.fsum(shares), norm(total)
    wanted = max(length / members, result_norm * math.sqrt(squares / members))
    if length < MIN_SCALE:
        return total, length
    return total.mul_(wanted / length).clamp_(-MAX_VALUE, MAX_VALUE), wanted


def norm(values: Tensor) -> float:
    """To about four digits, and the same on every machine."""
    unit = max(float(values.abs().max()), MIN_SCALE) / _NORM_GRID
    whole = (values * (1 / unit)).round_().long()
    return math.sqrt(int(whole.square_().sum())) * unit


def _believed(steps: Sequence[int]) -> list[int]:
    most = MOST_STEPS * median_high(steps)
    return [min(each, most) for each in steps]
