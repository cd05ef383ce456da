"""What audits add up to: the fit that a claim calls for, and how far a miner is believed.

One audit is a noisy measurement, and early in a run even honest work hardly shows. So each is
weighed by what it could have shown, and weak evidence counts neither for a miner nor against it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, median, median_low
from typing import NamedTuple

from protocol.messages import Audit
from validator.history.entries import Finding, History, Record

MIN_ROWS = 8
"""With fewer of the miner's rows, an audit measures but expects nothing."""
REFERENCE_TURNS = 4
YOUNG_TURNS = 2
"""From fresh weights a fast miner goes so far that the base says next to nothing of its rows."""
LATELY = 4
MAX_FIT = 0.99
PRIOR_ERROR = 0.5
"""Before any audit, a miner's support counts as 1, give or take this."""
PROOF_ERRORS = 3
CARRIED_LEAD = 2
"""An earlier claim counts up to this many times the usual or the proven one, or else one huge claim
would excuse the next rounds from showing anything."""
DOUBT_LIMIT = 4.5
"""The log-odds against a miner at which its audit fails, unless the spec sets another."""
BARRED_PERIODS = (4, 8, 16)
"""After its first, second, and any later failed audit on record."""

_NORMAL = NormalDist()


class Sample(NamedTuple):
    """One miner's latest audits, as a yardstick for the others."""

    fit: float
    error: float
    tokens: int


class Support(NamedTuple):
    """A miner's fits as a share of the expected ones: about 1 for true claims, 0 for no work."""

    share: float
    error: float
    tokens: float
    """The size of the claims that this was measured on."""
    least: float
    """The share that the audits prove by themselves, with no benefit of the doubt."""

    @property
    def proven(self) -> float:
        """Tokens a round. Training on a share f of a claim can show a support of sqrt(f)."""
        return self.tokens * self.least**2


def grade_audits(
    history: History,
    measured: Sequence[Audit],
    claims: Mapping[str, int],
    limit: float = DOUBT_LIMIT,
) -> list[Audit]:
    """A round's audits, each held against the others'. `history` is that from before the round."""
    samples = _samples(history, measured, claims)

    def judged(audit: Audit) -> Audit:
        record = history.miners.get(audit.hotkey)
        others = [sample for hotkey, sample in samples.items() if hotkey != audit.hotkey]
        expected = 0.0
        if audit.rows >= MIN_ROWS:
            expected = _expected_fit(others, record, claims[audit.hotkey], history.turn)
        finding = Finding(passed=True, fit=audit.fit, error=audit.error, expected=expected)
        passed = doubt(record, finding) < limit
        changes = {"passed": passed, "reason": _reason(finding, passed), "expected": expected}
        return audit.model_copy(update=changes)

    return [judged(audit) if audit.passed else audit for audit in measured]


def _expected_fit(others: Sequence[Sample], record: Record | None, tokens: int, turn: int) -> float:
    """A row leaves less of a mark on a larger claim, and on one that follows a larger claim, whose
    remainder the error feedback still carries.
    """
    if len(others) < 2:
        return 0.0
    fits, errors, claims = zip(*others, strict=True)
    usual = min(median(fits) - median(errors) / math.sqrt(len(fits)), MAX_FIT)
    if usual <= 0:
        return 0.0
    largest: float = tokens
    if record:
        carried = CARRIED_LEAD * max(median_low(claims), support(record).proven)
        largest = max(tokens, *(min(entry.tokens, carried) for entry in record.entries[-LATELY:]))
    thinning = (min(median_low(claims), tokens) / largest) ** (2 if turn < YOUNG_TURNS else 0.5)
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
    if not weight:
        return Support(share, error, 0.0, 0.0)
    least = min(shown / weight, 1) - PROOF_ERRORS * weight**-0.5
    return Support(share, error, tokens / weight, max(least, 0.0))


def lately_caught(history: History) -> set[str]:
    """The hotkeys with a rejection among their last few contributions."""
    return {
        hotkey
        for hotkey, record in history.miners.items()
        if any(entry.rejected for entry in record.entries[-LATELY:])
    }


def barred_for(history: History, record: Record | None) -> int:
    """How many more sealed rounds must pass before the miner is merged again."""
    failures = [entry.turn for entry in (record.entries if record else ()) if entry.was_caught]
    if not failures:
        return 0
    length = history.period * BARRED_PERIODS[min(len(failures), len(BARRED_PERIODS)) - 1]
    return max(failures[-1] + length - history.turn, 0)


def _samples(
    history: History, measured: Sequence[Audit], claims: Mapping[str, int]
) -> dict[str, Sample]:
    """The mean of each miner's last two audits, unless one of them failed."""
    latest: defaultdict[str, list[tuple[int, Finding | Audit]]] = defaultdict(list)
    for hotkey, record in history.miners.items():
        for entry, finding in record.findings:
            if history.turn - entry.turn < REFERENCE_TURNS:
                latest[hotkey].append((entry.tokens, finding))
    for audit in measured:
        latest[audit.hotkey].append((claims[audit.hotkey], audit))
    samples = {}
    for hotkey, pairs in latest.items():
        found = [each for _, each in pairs[-2:]]
        if all(each.passed for each in found):
            error = found[-1].error / math.sqrt(len(found))
            samples[hotkey] = Sample(fmean(each.fit for each in found), error, pairs[-1][0])
    return samples


def _reason(finding: Finding, passed: bool) -> str:
    measured = f"its fit to the pages it claims is {finding.fit:.2f} +/- {finding.error:.2f}"
    if not finding.expected:
        return f"{measured}; there is too little yet to compare that with"
    compared = f"{measured}, where other miners' work calls for {finding.expected:.2f}"
    if passed:
        return compared
    return f"{compared}; its audits show too little training on them. Train on every page claimed"
