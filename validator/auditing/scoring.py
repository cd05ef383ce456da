"""How close a miner's part is to a replay's, and what follows from that.

At the bar or over it, the work is paid in full. It fails if our own two replays agree much better
with each other than with it. Otherwise it is not blamed, but is paid for only as much as the score
vouches for.

Where our own replays disagree, the bar comes down. But a miner can make its work hard to repeat, by
training on its own for long. So only one that kept the swarm's pace has the benefit of that doubt.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from protocol.training.linear_step import MOMENTUM, MOMENTUM_SHARE
from protocol.update.layout import STRETCH_VALUES

BAR = 0.99
"""An error of a seventh of a part's length. That is twice what two honest errors make together:
bfloat16's twentieth on SmolLM2, and the twentieth of the momentum that a first replay lacks."""
BAR_WITH_EXPERTS = 0.95
"""It allows for one token in twenty that the miner's arithmetic sends to another expert."""
STRAY = 2
"""A miner's error may be so many times as long as the difference between our own two replays."""


class Replayed(NamedTuple):
    exact: Tensor
    rounded: Tensor
    """As the miner's part is."""
    usual: float = 0.0
    """The sum of squares of a part that took its share of so many independent steps."""
    most: float = math.inf
    """What its own steps would add up to with independent gradients: see `added_up`."""

    @property
    def is_faint(self) -> bool:
        """As the rows of rare tokens are. Sending next to nothing would pass there."""
        return _dot(self.exact, self.exact) < self.usual / 4


def score(sent: Tensor, ours: Replayed) -> float:
    """The cosine between what the miner rounded and our replay, less for a wrong length.

    Rounding adds noise at right angles. That lowers the cosine by a factor which our own rounding
    shows, so the score means the same under any codec.

    The momentum that a replay lacks is in proportion to a tensor's steps, not to one part's. So an
    error in a part that moved little is held against a usual part's length.

    What the gradients of many steps share adds up faster than a shortcut's error does. So that
    share of a long send's length does not count, and it has no more room than a short one.
    """
    theirs, due = _dot(sent, sent), _dot(ours.rounded, ours.rounded)
    along, length = _dot(ours.rounded, ours.exact), _dot(ours.exact, ours.exact)
    error = theirs + due - (2 * due * _dot(sent, ours.exact) / along if along else 0)
    whole = max((theirs + due) * (ours.most / length if length > ours.most else 1), 2 * ours.usual)
    return min(max(1 - error / whole, -1.0), 1.0) if whole else 1.0


def added_up(squares: Sequence[float]) -> float:
    """The expected sum of squares of steps with those of their own, if only momentum links them."""
    count, lasting = len(squares), MOMENTUM_SHARE * (1 - MOMENTUM)
    newest = 1 - MOMENTUM_SHARE + lasting
    older = lasting**2 * MOMENTUM**2 / (1 - MOMENTUM**2)
    alike = (newest * lasting + older) / (newest**2 + older)
    pairs = sum((1 - gap / count) * alike * MOMENTUM**gap for gap in range(1, count))
    return sum(squares) * (1 + 2 * pairs)


def _dot(first: Tensor, second: Tensor) -> float:
    pairs = zip(first.split(STRETCH_VALUES), second.split(STRETCH_VALUES), strict=True)
    return sum(float(a.double() @ b.double()) for a, b in pairs)


def fair_bar(agreement: float) -> float:
    """`agreement` is the score between our own two replays. A miner may be as far again from them,
    though not so far that its error is as long as its part."""
    return max(1 - 2 * (1 - agreement), 0.5)


def least_score(agreement: float, burn_in: int | None) -> float:
    """Both replays lack the same momentum, if the records allow only a short `burn_in`."""
    doubt = 1 - agreement + (0.0 if burn_in is None else MOMENTUM**burn_in)
    return max(1 - STRAY**2 * doubt, -1.0)


class Finding(NamedTuple):
    score: float
    bar: float
    """From here on it is paid in full."""
    least: float
    """Under this it fails."""
    replayed: Replayed

    @property
    def passes(self) -> bool:
        return self.score >= self.bar

    @property
    def fails(self) -> bool:
        return self.score < min(self.least, self.bar)

    @property
    def credit(self) -> float:
        """1 less the error's length. Leaving out a share f of the work makes an error of √f."""
        return 1.0 if self.passes else max(1 - math.sqrt(2 * (1 - self.score)), 0.0)


def pooled(findings: Sequence[Finding], steps: Sequence[int]) -> list[Finding]:
    """The parts of one replay pass together if their mean score does.

    Now and then one token makes bfloat16's error several times the usual, in the miner's arithmetic
    and not in ours. A cheater gains little from the mean, since the work that it leaves out adds up
    as the scores do. Faint parts and short sends pass cheaply, so they make up for nothing.
    """
    told = [n for n, each in enumerate(findings) if not (each.passes and each.replayed.is_faint)]
    if not told:
        return list(findings)
    scores = [findings[n].score for n in told]
    mean = min(fmean(scores), fmean(scores, [max(steps[n], 1) for n in told]))
    return [e._replace(score=mean) if e.score < e.bar <= mean else e for e in findings]
