"""How much of a miner's claimed work is believed, given its audits. Seats and pay both use it."""

import math

from validator.history import Record
from validator.history.standing import support

UNPROVEN_LEAD = 2
"""A claim is paid up to this many times the roster's median, or what audits have proven."""
PROOF_ERRORS = 3
TOLERANCE = 0.12
"""The shortfall of support that leaves 1/e of the credit, once audits are sure of it.

Training a share f of a claim can show a support of sqrt(f), so claiming a tenth too much loses.
"""


def believed_tokens(record: Record) -> list[float]:
    """For each entry, how much of its claim the audits on record leave standing."""
    share, error, tokens = support(record)
    believed = credit(record)
    proven = tokens * _credit(share - PROOF_ERRORS * error, 0)
    return [
        believed * min(entry.tokens, UNPROVEN_LEAD * max(entry.usual_tokens, proven))
        for entry in record.entries
    ]


def credit(record: Record) -> float:
    """The share of its claims that its audits bear out."""
    share, error, _ = support(record)
    return _credit(share, error)


def _credit(share: float, error: float) -> float:
    """Flat near 1, so that noise costs honest miners little, and steeper as audits add up."""
    shortfall = max(1 - share - error**2, 0.0)
    return math.exp(-(shortfall**2) / (error**2 + TOLERANCE**2))
