"""What the quality benchmark says of a run: how much of its GPUs' work reaches the model.

Efficiency is the tokens that tuned data-parallel training needs to reach the swarm's loss, over the
tokens that the swarm took. Every figure comes from a toy model; docs/performance.md has the method.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    codec: str
    miners: int
    rounds: int
    efficiency: float


MEASURED = (
    Case("dense", 8, 200, 0.73),
    Case("dense", 32, 100, 0.31),
    Case("dense", 64, 50, 0.09),
    Case("dense", 8, 8, 0.11),
    Case("sparse", 8, 200, 0.49),
    Case("sparse", 32, 100, 0.18),
    Case("sparse", 64, 50, 0.04),
    Case("sparse", 8, 8, 0.0),
)
CODECS = ("dense", "sparse")


def nearest_case(codec: str, miners: int, rounds: int) -> Case:
    def distance(case: Case) -> float:
        return math.hypot(math.log(miners / case.miners), math.log(rounds / case.rounds))

    return min((case for case in MEASURED if case.codec == codec), key=distance)


def estimate_efficiency(codec: str, miners: int, rounds: int) -> float:
    """The nearest case, scaled by the trends among all of them."""
    case = nearest_case(codec, miners, rounds)
    scaled = case.efficiency * math.sqrt(rounds / case.rounds * case.miners / miners)
    return min(scaled, max(each.efficiency for each in MEASURED if each.codec == codec))
