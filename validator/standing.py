"""What audits add up to: the fit that a claim calls for, and how far a miner is believed.

One audit is a noisy measurement, and early in a run even honest work hardly shows. So each is
weighed by what it could have shown, and weak evidence counts neither for a miner nor against it.
"""

import math
from statistics import NormalDist, fmean, median, median_low
from typing import NamedTuple

from validator.history import Finding, History, Record

REFERENCE_TURNS = 4
LATELY = 4
MAX_FIT = 0.99
PRIOR_ERROR = 0.5
"""Before any audit, a miner's support counts as 1, give or take this."""
DOUBT_LIMIT = 4.5
"""The log-odds against a miner at which its audit fails."""
BARRED_TURNS = (4, 8, 16)
"""After its first, second, and any later failed audit on record."""

_NORMAL = NormalDist()


class Support(NamedTuple):
    """A miner's fits as a share of the expected ones: about 1 for true claims, 0 for no work."""

    share: float
    error: float
    tokens: float
    """The size of the claims that this was measured on."""


def expected_fit(history: History, hotkey: str, tokens: int) -> float:
    """From the other miners' latest audits.

    A row leaves less of a mark on a larger claim, and on one that follows a larger claim, whose
    remainder the error feedback still carries.
    """
    fits, errors, claims = [], [], []
    for other, record in history.miners.items():
        latest = [pair for pair in record.findings if history.turn - pair[0].turn < REFERENCE_TURNS]
        latest = latest[-2:]
        if other != hotkey and latest and all(finding.passed for _, finding in latest):
            fits.append(fmean(finding.fit for _, finding in latest))
            errors.append(latest[-1][1].error / math.sqrt(len(latest)))
            claims.append(latest[-1][0].tokens)
    if len(fits) < 2:
        return 0.0
    usual = min(median(fits) - median(errors) / math.sqrt(len(fits)), MAX_FIT)
    if usual <= 0:
        return 0.0
    own = history.miners.get(hotkey)
    largest = max([tokens, *(entry.tokens for entry in (own.entries[-LATELY:] if own else ()))])
    thinning = math.sqrt(min(median_low(claims), tokens) / largest)
    return 2 * _NORMAL.cdf(_NORMAL.inv_cdf((1 + usual) / 2) * thinning) - 1


def doubt(record: Record | None, *later: Finding) -> float:
    """Page's cumulative sum of the log-odds of a quarter of the expected fit, against three."""
    total = 0.0
    for finding in (*(found for _, found in (record.findings if record else ())), *later):
        if finding.passed:
            half = finding.expected / 2
            total = max(total + (half - finding.fit) * half / finding.error**2, 0.0)
        else:
            total = DOUBT_LIMIT / 2
    return total


def support(record: Record) -> Support:
    """The least-squares slope of its fits on the expected ones, drawn towards 1 while unsure."""
    weight = shown = tokens = 0.0
    for entry, finding in record.findings:
        telling = (finding.expected / finding.error) ** 2
        weight += telling
        shown += finding.fit * finding.expected / finding.error**2
        tokens += telling * entry.tokens
    prior = PRIOR_ERROR**-2
    share, error = (shown + prior) / (weight + prior), (weight + prior) ** -0.5
    return Support(share, error, tokens / weight if weight else 0.0)


def lately_caught(history: History) -> set[str]:
    """The hotkeys with a rejection among their last few contributions."""
    return {
        hotkey
        for hotkey, record in history.miners.items()
        if any(entry.rejected for entry in record.entries[-LATELY:])
    }


def barred_for(history: History, record: Record | None) -> int:
    """How many more sealed rounds must pass before the miner is merged again."""
    failures = [e.turn for e, finding in (record.findings if record else ()) if not finding.passed]
    if not failures:
        return 0
    length = BARRED_TURNS[min(len(failures), len(BARRED_TURNS)) - 1]
    return max(failures[-1] + length - history.turn, 0)
