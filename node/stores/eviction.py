"""Whom a full subnet evicts to make room for a new hotkey."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from protocol.base.errors import RefusedError
from protocol.base.interfaces import Neuron, SubnetRules

MIN_NON_IMMUNE = 10

Weights = Mapping[int, Mapping[int, float]]


def choose_evicted(
    neurons: Sequence[Neuron], weights: Weights, rules: SubnetRules, block: int
) -> int:
    """The UID with the lowest emission, and of equals the oldest. A permit is no protection, and
    when too few UIDs lack immunity, the choice falls among those that have it."""
    mortal = [neuron for neuron in neurons if neuron.hotkey != rules.owner]
    immune = [neuron for neuron in mortal if block - neuron.registered_at < rules.immunity_period]
    exposed = [neuron for neuron in mortal if block - neuron.registered_at >= rules.immunity_period]
    candidates = exposed if len(exposed) > MIN_NON_IMMUNE else immune
    if not candidates:
        raise RefusedError("the subnet is full, and no UID can be evicted")
    emission = _emission(neurons, weights, block - rules.activity_cutoff)
    return min(candidates, key=lambda each: (emission[each.uid], each.registered_at)).uid


def _emission(neurons: Sequence[Neuron], weights: Weights, active_since: int) -> dict[int, float]:
    """Approximates the chain's emission. An active validator earns in proportion to its stake, and
    the UIDs that it weighs share as much again. A weight on itself pays nobody."""
    emission: dict[int, float] = defaultdict(float)
    for neuron in neurons:
        if neuron.permit and neuron.last_update >= active_since:
            for uid, share in weights.get(neuron.uid, {}).items():
                if uid != neuron.uid:
                    emission[uid] += share * neuron.stake
                    emission[neuron.uid] += share * neuron.stake
    return emission
