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

from protocol.update.packing import MIN_SCALE

LEAD = 1.5
"""How far beyond the median a norm may go."""
MOST_STEPS = 4
"""Times the median. Steps are only claimed, and a larger claim gets no larger say."""


def usual_steps(steps: Sequence[int]) -> int:
    """The steps of the member that holds the middle one of all steps."""
    ordered = sorted(_believed(steps))
    totals = accumulate(ordered)
    return next(e for e, total in zip(ordered, totals, strict=True) if 2 * total >= sum(ordered))


def shares_of(steps: Sequence[int]) -> list[float]:
    """How many usual members each one amounts to."""
    usual = usual_steps(steps)
    return [each / usual for each in _believed(steps)]


def clipped(norms: Sequence[Sequence[float]], shares: Sequence[float]) -> list[list[float]]:
    """The members' norms of each tensor of a part, after clipping: one row for each member.

    Where most left a tensor alone, as they may a rare expert, the usual norm of the part holds.
    """
    # A norm grows with the steps, as their root at least and in proportion at most.
    roots = [math.sqrt(share) for share in shares]
    usual = [
        median(norm / root for norm, root in zip(column, roots, strict=True))
        for column in zip(*norms, strict=True)
    ]
    of_part = math.sqrt(math.fsum(each * each for each in usual))
    return [
        [min(norm, LEAD * (each or of_part) * root) for norm, each in zip(row, usual, strict=True)]
        for row, root in zip(norms, roots, strict=True)
    ]


def wanted_norm(
    of_sum: float, added: Sequence[float], shares: Sequence[float], result_norm: float
) -> float:
    """How long a tensor's result should be, from the norms of the sum and of what was added."""
    if of_sum < MIN_SCALE:
        return 0.0
    members, squares = math.fsum(shares), math.fsum(each * each for each in added)
    return max(of_sum / members, result_norm * math.sqrt(squares / members))


def _believed(steps: Sequence[int]) -> list[int]:
    most = MOST_STEPS * median_high(steps)
    return [min(each, most) for each in steps]
