"""Chain weights, as a pure function of the history. docs/incentives.md explains the formula."""

from collections.abc import Sequence

from protocol.base.interfaces import Neuron
from protocol.spec import IncentiveSpec, RunSpec
from validator.history import Entry, History, Record
from validator.history.credit import believed_tokens
from validator.history.standing import LATELY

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
        and (amount := pay(spec.incentives, history, record, is_trusted=spec.trusts_claims)) > 0
    }
    launchers = (neuron.uid for neuron in neurons if neuron.hotkey == spec.owner)
    owner = next((neuron.uid for neuron in neurons if neuron.owns_subnet), next(launchers, None))
    burn, total = spec.incentives.burn, sum(earned.values())
    if owner is None or not burn:
        return {uid: amount / total for uid, amount in earned.items()}
    if burn == 1 or not earned:
        return {owner: 1.0}
    weights = {uid: (1 - burn) * amount / total for uid, amount in earned.items()}
    return weights | {owner: weights.get(owner, 0.0) + burn}


def pay(
    config: IncentiveSpec, history: History, record: Record, *, is_trusted: bool = False
) -> float:
    """The moving average of its believed work, in tokens a round."""
    memory = config.memory_rounds * history.period
    decay, total = 1 - 1 / memory, 0.0
    for place, tokens in enumerate(believed_tokens(record, is_trusted=is_trusted)):
        entry = record.entries[place]
        rejections = sum(each.rejected for each in record.entries[max(place - LATELY, 0) : place])
        worth = _service(config, entry) * KEPT_AFTER_REJECTION**rejections
        total += tokens * worth * decay ** (history.turn - entry.turn)
        if entry.rejected:
            total *= KEPT_AFTER_REJECTION
        if entry.was_caught:
            total = 0.0
    return total / memory


def _service(config: IncentiveSpec, entry: Entry) -> float:
    return PAID_WHEN_FAILED if entry.failed else 1 + config.reducer_bonus * entry.reduced
