"""Whether one aspect of a miner's receipts is missing in many rows, although others show it.

These figures are too noisy to judge one row by, and what honest work gives depends on the model and
its age. So they are judged over a whole sample, and against the other miners' medians.
"""

import math
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean, median, median_high, stdev
from typing import NamedTuple

from protocol.training.config import RECEIPT_QUARTERS
from validator.auditing.receipt_sample import FALSE_SHARE, Sample
from validator.auditing.receipt_scores import RowScore

BAR = 0.4
"""The share of what is expected that a row must reach."""
HIGHEST_COSINE = 0.3
"""No more is expected of a whole row, however well the others match. Its bar is then three standard
errors above a guess."""
TELLING = 0.75
"""A bar counts only if this share of an honest miner's rows would reach it."""
SLACK = 0.9
"""An honest miner's rows may reach it this much less often."""
_LEAST_SCATTER = 0.025
"""What a sketch's few bits give a figure in any case."""


class Showing(NamedTuple):
    """One test of one miner's rows."""

    fault: str
    missed: Sequence[RowScore]
    errors: float
    """The standard errors by which it is under the least that an honest miner would show."""


class Series:
    """One figure of each of a sample's rows that has it."""

    def __init__(self, sample: Sample, figure: Callable[[RowScore], float | None]) -> None:
        self.sample = sample
        self.rows = [(each, x) for each in sample.scores if (x := figure(each)) is not None]
        self.values = sorted(x for _, x in self.rows)
        self.median = median(self.values or [0])

    def under(self, bar: float) -> list[RowScore]:
        return [each for each, x in self.rows if x < bar]

    def share_over(self, bar: float) -> float:
        return 1 - bisect(self.values, bar) / len(self.values)


Expect = Callable[[Series, Sequence[Series]], float]
"""What a miner's figure should be, given the others'."""


class Aspect(NamedTuple):
    fault: str
    figure: Callable[[RowScore], float | None]
    for_the_mean: Expect
    for_each_row: Expect | None = None

    def showings(
        self, samples: Mapping[str, Sample], witnesses: Sequence[str]
    ) -> Iterator[tuple[str, Showing]]:
        every = {key: Series(each, self.figure) for key, each in samples.items()}
        series = {key: each for key, each in every.items() if len(each.rows) > 1}
        peers = {
            key: {k: series[k] for k in witnesses if k != key and k in series} for key in series
        }
        expected = {}
        for key, others in peers.items():
            if others and (mean := self.for_the_mean(series[key], [*others.values()])) > 0:
                yield key, self._floor(series[key], FALSE_SHARE * mean)
            if others and self.for_each_row:
                expected[key] = self.for_each_row(series[key], [*others.values()])
        for key, figure in expected.items():
            bars = [(other, BAR * expected.get(k, figure)) for k, other in peers[key].items()]
            if showing := self._reach(series[key], figure, bars):
                yield key, showing

    def _floor(self, own: Series, floor: float) -> Showing:
        """Is its mean so low that no drift could be the cause?"""
        error = max(stdev(own.values), _LEAST_SCATTER) / math.sqrt(len(own.values))
        return Showing(self.fault, own.under(floor), (floor - fmean(own.values)) / error)

    def _reach(
        self, own: Series, expected: float, others: Sequence[tuple[Series, float]]
    ) -> Showing | None:
        """Do far fewer of its rows reach their bar than of the others'? Where less is expected of
        it than of them, their scatter is given only as much room as its own has."""
        bar, room = BAR * expected, (1 - BAR) * expected
        usual = median_high(e.share_over(max(its_bar, e.median - room)) for e, its_bar in others)
        if usual < TELLING:
            return None
        least, other_rows = SLACK * usual, sum(len(other.rows) for other, _ in others)
        error = math.sqrt(least * (1 - least) * (1 / len(own.rows) + 1 / other_rows))
        return Showing(self.fault, own.under(bar), (least - own.share_over(bar)) / error)


def _at_its_claim(own: Series, others: Sequence[Series]) -> float:
    """A larger claim drifts further."""
    return median_high(e.median * min(e.sample.tokens / own.sample.tokens, 1) for e in others)


def _at_its_level(own: Series, others: Sequence[Series]) -> float:
    """Drift weakens a trace more than a row's cosine: by up to the square."""
    level = own.sample.level
    return median_high(
        e.median * (level / e.sample.level if e.sample.level > level > 0 else 1) ** 2
        for e in others
    )


def _best_quarter(own: Series, _: object) -> float:
    """After much drift, an honest first quarter may show only a third of this."""
    return max(Series(own.sample, partial(_quarter, n)).median for n in range(RECEIPT_QUARTERS))


def _quarter(number: int, score: RowScore) -> float | None:
    return score.quarters[number]


def _trace(half: int, score: RowScore) -> float | None:
    return score.traces[half] if score.traces else None


OF_ROWS = (
    Aspect(
        "match far less than other miners' do",
        lambda score: score.cosine,
        _at_its_claim,
        lambda own, others: min(_at_its_claim(own, others), HIGHEST_COSINE),
    ),
    *(
        Aspect(f"do not match in quarter {n + 1}", partial(_quarter, n), _best_quarter)
        for n in range(RECEIPT_QUARTERS)
    ),
)
OF_STEPS = tuple(
    Aspect(
        f"lack the weight gradients of the {which} layers",
        partial(_trace, n),
        _at_its_claim,
        _at_its_level,
    )
    for n, which in enumerate(("earlier", "later"))
)
TESTS = sum(1 + bool(each.for_each_row) for each in OF_ROWS + OF_STEPS)


def compare(
    aspects: Sequence[Aspect], samples: Mapping[str, Sample], witnesses: Sequence[str]
) -> dict[str, list[Showing]]:
    """For each miner, the tests that could be made. Only `witnesses` set the standard."""
    found: dict[str, list[Showing]] = {key: [] for key in samples}
    for aspect in aspects:
        for key, showing in aspect.showings(samples, witnesses):
            found[key].append(showing)
    return found
