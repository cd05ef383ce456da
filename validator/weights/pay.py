"""Chain weights, as a pure function of the history. docs/incentives.md explains the formula."""

from collections.abc import Sequence

from protocol.base.interfaces import Neuron
from protocol.spec import RunSpec
from validator.history import History


def shares(spec: RunSpec, history: History, neurons: Sequence[Neuron]) -> dict[int, float]:
    """By UID, in proportion to what vests; empty when nothing does and nothing is burned."""
    accounts = {neuron.uid: history.account_of(neuron) for neuron in neurons}
    earned = {uid: each.vesting for uid, each in accounts.items() if each and each.vesting}
    launchers = (neuron.uid for neuron in neurons if neuron.hotkey == spec.owner)
    owner = next((neuron.uid for neuron in neurons if neuron.owns_subnet), next(launchers, None))
    burn, total = spec.incentives.burn, sum(earned.values())
    if owner is None or not burn:
        return {uid: amount / total for uid, amount in earned.items()}
    if burn == 1 or not earned:
        return {owner: 1.0}
    weights = {uid: (1 - burn) * amount / total for uid, amount in earned.items()}
    return weights | {owner: weights.get(owner, 0.0) + burn}
