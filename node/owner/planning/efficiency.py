"""How much of a run's GPU work reaches the model, by a curve through the quality benchmark's cases.

Efficiency is the tokens that tuned data-parallel training needs to reach the swarm's loss, over the
tokens that the swarm took. The cases are of the linear rule on a model of 146k parameters;
docs/performance.md has them. The number of outer steps decides most.
"""

import math

from protocol.update.config import UpdateConfig

BENCHMARK_STEPS = 1500
"""Those that data-parallel training takes there."""
BEST = 0.9
"""No case did better."""


def efficiency(
    update: UpdateConfig, miners: int, outer_steps: float, steps: float, delay: float
) -> float:
    """`steps` are those that data-parallel training would take on the run's budget: a larger run
    counts as the benchmark would with as many of them in one outer step. `delay` is how late a
    result comes, as a share of an outer step."""
    # The odds, e / (1 - e), give 58% at 188 outer steps and 90% at 750, for 8 peers as for 32.
    odds: float = 1.38 * (outer_steps * BENCHMARK_STEPS / steps / 188) ** 1.35
    # Those had a delay of a quarter. With a half, 64 peers reached 67% at 375.
    odds *= min(0.25 / delay, 1) ** 0.75
    # One bit each way took 8 peers from 55% to 46%, and 32 from 61% to 50%.
    odds *= 0.82 ** [update.bits, update.result_bits].count(1)
    odds *= min(math.sqrt(64 / miners), 1)  # A guess: no larger roster was measured.
    return min(odds / (1 + odds), BEST)
