"""Whether one aspect of a miner's receipts is missing in many rows, although others show it.

These figures are too noisy to judge one row by, and what honest work gives depends on the model and
its age. So a row counts if it reaches a share of what is expected, and a miner falls short if far
fewer of its rows do than of other miners'.
"""

import math
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median, median_high

from protocol.training.config import RECEIPT_QUARTERS
from validator.auditing.receipt_sample import Sample
from validator.auditing.receipt_scores import RowScore

BAR = 0.4
"""The share of what is expected that a row must reach."""
HIGHEST_COSINE = 0.3
"""No more is expected of a whole row, however well the others match. Its bar is then three standard
errors above a guess."""
TELLING = 0.75
"""An aspect is judged only if this share of an honest miner's rows would reach the bar."""
SLACK = 0.9
"""An honest miner's rows may reach it this much less often."""
ERRORS = 3.5
"""The standard errors beyond that at which it falls short. From one on, it is in doubt."""

Figure = Callable[[RowScore], float | None]


@dataclass(frozen=True)
class Showing:
    """One aspect of one miner's rows."""

    fault: str
    missed: Sequence[RowScore]
    rows: int
    usual: float
    """The share of an honest miner's rows that would reach the bar."""
    other_rows: int
    """On how many rows that rests."""

    @property
    def errors(self) -> float:
        """How far it is under the least that an honest miner would reach."""
        least = SLACK * self.usual
        reached = 1 - len(self.missed) / self.rows
        variance = least * (1 - least) * (1 / self.rows + 1 / self.other_rows)
        return (least - reached) / math.sqrt(variance)


@dataclass(frozen=True)
class Aspect:
    fault: str
    figure: Figure
    expect: Callable[[Sample, Sequence[tuple[Sample, float]]], float]
    """For a miner, given the others with their medians."""

    def showings(
        self, samples: Mapping[str, Sample], witnesses: Sequence[str]
    ) -> Iterator[tuple[str, Showing]]:
        rows = {key: _figures(each, self.figure) for key, each in samples.items()}
        medians = {key: median(x for _, x in found) for key, found in rows.items() if found}
        shortfalls = {key: sorted(medians[key] - x for _, x in rows[key]) for key in medians}
        expected, missed = {}, {}
        for key in medians:
            others = [(samples[k], medians[k]) for k in witnesses if k != key and k in medians]
            if others and (figure := self.expect(samples[key], others)) > 0:
                expected[key] = figure
                missed[key] = [score for score, x in rows[key] if x < BAR * figure]

        def reached(other: str, room: float) -> float:
            """At its own bar, or with only so much room for its scatter if that is worse."""
            count = len(rows[other])
            return min(count - len(missed[other]), bisect(shortfalls[other], room)) / count

        for key, figure in expected.items():
            peers = [other for other in witnesses if other != key and other in missed]
            shares = [reached(other, (1 - BAR) * figure) for other in peers]
            if shares and (usual := median_high(shares)) >= TELLING:
                other_rows = sum(len(rows[other]) for other in peers)
                yield key, Showing(self.fault, missed[key], len(rows[key]), usual, other_rows)


def _figures(sample: Sample, figure: Figure) -> list[tuple[RowScore, float]]:
    return [(each, x) for each in sample.scores if (x := figure(each)) is not None]


def _as_others(sample: Sample, others: Sequence[tuple[Sample, float]]) -> float:
    """A larger claim drifts further."""
    theirs = (shown * min(other.tokens / sample.tokens, 1) for other, shown in others)
    return min(median_high(theirs), HIGHEST_COSINE)


def _as_best_quarter(sample: Sample, _: object) -> float:
    quarters = (_figures(sample, partial(_quarter, n)) for n in range(RECEIPT_QUARTERS))
    return max(median(x for _, x in found) for found in quarters if found)


def _as_others_at_its_drift(sample: Sample, others: Sequence[tuple[Sample, float]]) -> float:
    """Drift weakens a trace as it does a row's cosine."""
    return median_high(
        shown * (sample.level / other.level if other.level > sample.level > 0 else 1)
        for other, shown in others
    )


def _quarter(number: int, score: RowScore) -> float | None:
    return score.quarters[number]


def _trace(half: int, score: RowScore) -> float | None:
    return score.traces[half] if score.traces else None


OF_ROWS = (
    Aspect("match far less than other miners' do", lambda score: score.cosine, _as_others),
    *(
        Aspect(f"do not match in quarter {n + 1}", partial(_quarter, n), _as_best_quarter)
        for n in range(RECEIPT_QUARTERS)
    ),
)
OF_STEPS = tuple(
    Aspect(
        f"lack the weight gradients of the {layers} layers",
        partial(_trace, half),
        _as_others_at_its_drift,
    )
    for half, layers in enumerate(("earlier", "later"))
)


def compare(
    aspects: Sequence[Aspect], samples: Mapping[str, Sample], witnesses: Sequence[str]
) -> dict[str, list[Showing]]:
    """For each miner, the aspects that could be judged. Only `witnesses` set the standard."""
    found: dict[str, list[Showing]] = {key: [] for key in samples}
    for aspect in aspects:
        for key, showing in aspect.showings(samples, witnesses):
            found[key].append(showing)
    return found
