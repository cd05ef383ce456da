"""What the benchmarks say of a run: how much of its GPUs' work reaches the model.

Efficiency is the tokens that tuned data-parallel training needs to reach the swarm's loss, over the
tokens that the swarm took. All come from small models, in whole rounds as a run plays them;
docs/performance.md has the method.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    codec: str
    miners: int
    rounds: int
    efficiency: float

    def scaled_to(self, miners: int, rounds: int) -> float:
        """By the trends among all cases."""
        scaled = self.efficiency * math.sqrt(rounds / self.rounds * self.miners / miners)
        alike = (each for each in (*MEASURED, self) if each.codec == self.codec)
        return min(scaled, max(each.efficiency for each in alike))


MEASURED = (
    Case("dense", 8, 200, 0.68),
    Case("dense", 32, 100, 0.26),
    Case("dense", 64, 50, 0.10),
    Case("dense", 8, 8, 0.10),
    Case("sparse", 8, 200, 0.44),
    Case("sparse", 32, 100, 0.18),
    Case("sparse", 64, 50, 0.04),
    Case("sparse", 8, 8, 0.0),
)
FINE_TUNING = Case("dense", 2, 4, 0.77)


def nearest_case(codec: str, miners: int, rounds: int, *, fine_tuning: bool) -> Case:
    def distance(case: Case) -> float:
        return math.hypot(math.log(miners / case.miners), math.log(rounds / case.rounds))

    cases = (*MEASURED, FINE_TUNING) if fine_tuning else MEASURED
    return min((case for case in cases if case.codec == codec), key=distance)
