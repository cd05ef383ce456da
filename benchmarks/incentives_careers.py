"""What a cheater can expect over a whole career, by the validator's own books.

While it is not caught, its account follows one path. So the expectation is a sum over that path,
with no sampling error. A new hotkey only starts the same career again, and what the other miners do
changes the worth of every token alike.
"""

import math
from functools import cache
from itertools import product

from protocol.base.interfaces import Neuron
from protocol.messages import Audit, Status, Verdict
from protocol.spec import RunSpec
from validator.history import History
from validator.history.vesting import NEWCOMER_DRAWS, Vesting

RATES = (0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 1.0)
HONEST_FIRST = (0, 1, 3, 30, 300)
CHEATING_FOR = (1, 2, 5, 30, 300)
"""Rounds. Then it leaves, and its stake goes on vesting."""
_MINER = Neuron(0, "a" * 47, 0, 0.0, False)
_TOKENS = 10**6


def best_pay(spec: RunSpec, cost: float, passes: float, earns: float = 1.0) -> float:
    """For each unit of compute, where honest work is 1: the most over all careers and rates. It
    counts the rounds in which it cheats, with all that they cost the honest ones before.

    A step that it cheats in costs `cost`, earns `earns`, and `passes` a replay that often.
    """
    found = []
    for honest, cheating, rate in product(HONEST_FIRST, CHEATING_FOR, RATES):
        pay, compute = _career(spec.model_dump_json(), honest, cheating, rate, cost, passes, earns)
        found.append(pay / compute if compute else math.inf if pay else 0.0)
    return max(found)


def _career(
    spec: str, honest: int, cheating: int, rate: float, cost: float, passes: float, earns: float
) -> tuple[float, float]:
    """Every replay ends as late as it may, but for those that its pay waits for."""
    vesting, books = _books(spec)
    alive, chances, pay, compute = 1.0, [1.0] * vesting.patience, 0.0, 0.0
    for number, (chance, stake) in enumerate(books[: honest + cheating]):
        share = rate * (number >= honest)
        compute += alive * (1 - share * (1 - cost)) * (number >= honest)
        survives = 1 - chance * share * (1 - passes)
        alive *= survives**NEWCOMER_DRAWS if chance == 1 else 1
        chances.append(1 if chance == 1 else survives)
        pay += alive * stake / vesting.rounds
        alive *= chances.pop(0)
    for late in chances:
        stake *= 1 - 1 / vesting.rounds
        pay += alive * stake / vesting.rounds
        alive *= late
    pay += alive * stake * (1 - 1 / vesting.rounds)
    gain = pay - honest
    return (gain * (1 - rate * (1 - earns)) if gain > 1e-9 else 0.0), compute


@cache
def _books(text: str) -> tuple[Vesting, list[tuple[float, float]]]:
    """For each round of a steady miner: its chance of a replay, and its stake in rounds' pay."""
    spec, history, rounds = RunSpec.model_validate_json(text), History(), []
    vesting, hotkey = Vesting.of(spec), _MINER.hotkey
    verdict = Verdict(
        uid=0, hotkey=hotkey, registered_at=0, status=Status.SUCCESS, reason="", code="merged"
    ).model_copy(update={"tokens": _TOKENS})
    for number in range(1, max(HONEST_FIRST) + max(CHEATING_FOR) + 1):
        passed = Audit(hotkey=hotkey, passed=True, reason="", round=number, score=1.0)
        history = history.after(spec, number, [verdict]).audited(spec, _MINER, passed)
        stake = history.miners[hotkey].unvested
        rounds.append((vesting.chance(_TOKENS, stake - _TOKENS), stake / _TOKENS))
    return vesting, rounds
