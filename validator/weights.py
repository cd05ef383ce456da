"""Chain weights, as a pure function of the history. docs/incentives.md explains the formula."""

import math
from collections.abc import Sequence

from protocol.incentives import IncentiveSpec
from protocol.ports import Neuron
from protocol.spec import RunSpec
from validator.history import Entry, History, Record
from validator.standing import LATELY, support

UNPROVEN_LEAD = 2
"""A claim is paid up to this many times the roster's median, or what audits have proven."""
PROOF_ERRORS = 3
TOLERANCE = 0.12
"""The shortfall of support that leaves 1/e of the credit, once audits are sure of it.

Training a share f of a claim can show a support of sqrt(f), so claiming a tenth too much loses.
"""
KEPT_AFTER_REJECTION = 0.5
"""Of what was earned before it, and of the next few contributions."""
PAID_WHEN_FAILED = 0.5
"""For a contribution that was merged, from a reducer that then did not serve its part."""


def shares(spec: RunSpec, history: History, neurons: Sequence[Neuron]) -> dict[int, float]:
    """By UID, summing to 1; empty when nobody earned anything and nothing is burned."""
    earned = {
        neuron.uid: amount
        for neuron in neurons
        if (record := history.record_of(neuron))
        and (amount := pay(spec.incentives, history, record)) > 0
    }
    owner = next((neuron.uid for neuron in neurons if neuron.hotkey == spec.owner), None)
    burn, total = spec.incentives.burn, sum(earned.values())
    if owner is None or not burn:
        return {uid: amount / total for uid, amount in earned.items()}
    if burn == 1 or not earned:
        return {owner: 1.0}
    weights = {uid: (1 - burn) * amount / total for uid, amount in earned.items()}
    return weights | {owner: weights.get(owner, 0.0) + burn}


def pay(knobs: IncentiveSpec, history: History, record: Record) -> float:
    """The moving average of its believed work, in tokens a round."""
    decay, total = 1 - 1 / knobs.memory_rounds, 0.0
    for place, tokens in enumerate(believed_tokens(record)):
        entry = record.entries[place]
        rejections = sum(each.rejected for each in record.entries[max(place - LATELY, 0) : place])
        worth = _service(knobs, entry) * KEPT_AFTER_REJECTION**rejections
        total += tokens * worth * decay ** (history.turn - entry.turn)
        if entry.rejected:
            total *= KEPT_AFTER_REJECTION
        if entry.finding and not entry.finding.passed:
            total = 0.0
    return total / knobs.memory_rounds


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


def _service(knobs: IncentiveSpec, entry: Entry) -> float:
    return PAID_WHEN_FAILED if entry.failed else 1 + knobs.reducer_bonus * entry.reduced
