"""Chain weights, as a pure function of the history."""

from collections.abc import Sequence

from protocol.ports import Neuron
from protocol.spec import RunSpec
from validator.history import History


def shares(spec: RunSpec, history: History, neurons: Sequence[Neuron]) -> dict[int, float]:
    """By UID, summing to 1; empty when nobody earned anything and nothing is burned."""
    knobs, earned = spec.incentives, {}
    for neuron in neurons:
        record = history.miners.get(neuron.hotkey)
        if record and record.registered_at == neuron.registered_at:
            pay = sum(
                entry.tokens
                * (1 + knobs.reducer_bonus * entry.reduced)
                * (1 - 1 / (knobs.memory_rounds + 1)) ** (history.round - entry.round)
                for entry in record.entries
                if entry.passed is not False
            )
            if pay > 0:
                earned[neuron.uid] = pay
    owner = next((neuron.uid for neuron in neurons if neuron.hotkey == spec.owner), None)
    burn = 0.0 if owner is None or not knobs.burn else knobs.burn if earned else 1.0
    total = sum(earned.values())
    weights = {uid: (1 - burn) * pay / total for uid, pay in earned.items() if burn < 1}
    if owner is not None and burn:
        weights[owner] = weights.get(owner, 0.0) + burn
    return weights
