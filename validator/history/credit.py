"""How much of a miner's claimed work is believed, given its audits. Seats and pay both use it."""

import math

from validator.history.entries import Entry, Record
from validator.history.standing import PROOF_ERRORS, Support, support

UNPROVEN_LEAD = 2
"""A claim is believed up to this many times the roster's median, or what audits have proven."""
TOLERANCE = 0.12
"""The shortfall of support that leaves 1/e of the credit, once audits are sure of it.

Training a share f of a claim can show a support of sqrt(f), so claiming a tenth too much loses.
"""
BENEFIT = {None: 0, "false": 0, "unproven": 1, "proven": PROOF_ERRORS}
"""By what the round's receipts showed, the standard errors by which support may fall short."""


def believed_tokens(record: Record, *, is_trusted: bool = False) -> list[float]:
    """For each entry, how much of its claim its receipts and the mark tests leave standing."""
    if is_trusted:
        return [entry.tokens for entry in record.entries]
    shown, credits = support(record), {each: credit(record, each) for each in BENEFIT}
    return [
        credits[entry.outcome] * entry.held * _plausible(entry, shown) for entry in record.entries
    ]


def credit(record: Record, receipts: str | None = None) -> float:
    """The share of its claims that its mark tests bear out.

    It is flat near 1, so that noise costs honest miners little, and steeper as audits add up.
    `receipts` is the outcome of a round's, if the run has any.
    """
    shown = support(record)
    benefit = shown.error**2 + BENEFIT[receipts] * shown.error
    shortfall = max(1 - shown.share - benefit, 0.0)
    return math.exp(-(shortfall**2) / (shown.error**2 + TOLERANCE**2))


def _plausible(entry: Entry, shown: Support) -> float:
    """The larger a claim, the fainter the mark that each row leaves, until an audit could not
    refute it. So beyond its limit a claim is believed less the larger it is, and not just capped.
    What audits have proven stands, if it was proven on claims of about this size.
    """
    limit = UNPROVEN_LEAD * max(entry.usual_tokens, shown.proven)
    if entry.tokens <= limit:
        return entry.tokens
    proven = shown.proven if entry.tokens <= UNPROVEN_LEAD * shown.tokens else 0.0
    return max(limit * (limit / entry.tokens) ** 2, proven)
