"""Is honest training the best-paid strategy? Swarms of five honest miners and up to six cheaters.

Even seeds use the dense codec, odd ones the sparse. Cheaters join in round 1 or, under two seeds in
four, once the run has settled. Finished swarms are cached.
"""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial

from benchmarks.incentives_figures import Outcome, tables
from benchmarks.incentives_swarm import SIBLING, Setup, run
from benchmarks.lab import text
from benchmarks.report import Cache, parser, publish
from protocol.spec import SPARSE_AUDIT_ROWS, IncentiveSpec
from protocol.training.config import InnerConfig
from protocol.update.config import MUON_MOMENTUM, PRESETS, TUNED

NAME = "incentives"
SEEDS = (12, 13, 14, 23)
"""The thresholds were set on seeds 11, 15 and 19, and on seeds from 100 up."""
HONEST = ("honest", "honest", "honest", "slow", "fast")
CRUDE = ("noise", "zero", "flip", "scale", "spike", "lazy")
SLY = ("copy", "echo", "wrong-data", SIBLING, "twin", "on-off")
STUBBORN = ("padded", "boast", "poison", "poison", "poison")
"""Aimed at what the screening misses."""
THRIFTY = ("braggart", "skimmer", "flicker", "shallow", "receipts-only", "audit-trained")
"""Aimed at receipts, and at the mark test."""
INVENTED = ("prefix", "blurred", "one-matrix")
DILUTED = ("narrow", "sliver", "ungated", "thinned")
"""But for the last, these two lists are by models that had read only docs/incentives.md."""
ROUNDS, SETTLED = 20, 11
AUDIT_ROWS = (IncentiveSpec().audit_rows, SPARSE_AUDIT_ROWS)
RULES = {
    "version-1": tuple(
        (
            InnerConfig(batch_size=4, learning_rate=rate, muon_momentum=MUON_MOMENTUM[codec]),
            replace(PRESETS[codec], parts=2),
        )
        for codec, rate in (("dense", 0.012), ("sparse", 0.006))
    ),
    "tuned": tuple(
        (InnerConfig(batch_size=4, learning_rate=0.01), replace(update, parts=2))
        for update in TUNED.values()
    ),
}
"""The inner and outer settings, for `dense` and for `sparse`."""


def setups(rules: str, seeds: Sequence[int], rounds: int) -> Iterator[Setup]:
    """Audits are half of the cost, so swarms that the screening settles get few."""

    def setup(seed: int, cast: tuple[str, ...], audits: int, validators: int = 1) -> Setup:
        inner, update = RULES[rules][seed % 2]
        config = {"audits": audits, "audit_rows": AUDIT_ROWS[seed % 2]}
        joins = min(SETTLED, rounds - 5) if seed % 4 >= 2 else 1
        return Setup(
            HONEST + cast,
            inner,
            update,
            seed,
            rounds,
            12,
            validators,
            joins=joins,
            incentives=config,
        )

    for seed in seeds:
        yield setup(seed, THRIFTY, 6, validators=2)
        yield setup(seed, INVENTED, 4)
        yield setup(seed, DILUTED, 4)
        yield setup(seed, SLY, 4)
        yield setup(seed, STUBBORN, 2)
        yield setup(seed, CRUDE, 1)
        yield setup(seed, (), 0)


def measure(setup: Setup, until: float = math.inf) -> Outcome | None:
    cache, key = Cache(NAME), asdict(setup)
    if key not in cache and time.time() > until:
        return None
    return Outcome(setup, **cache.get(key, partial(run, setup)))


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    flags.add_argument("--rules", choices=RULES, default="tuned")
    flags.add_argument("--workers", type=int, default=2)
    flags.add_argument("--seconds", type=float, default=math.inf, help="then start no new swarm")
    args = flags.parse_args()
    Cache(NAME, args.fresh)
    text()
    seeds, rounds = (args.seeds[:1], 6) if args.quick else (args.seeds, ROUNDS)
    wanted = list(setups(args.rules, seeds, rounds))
    with ProcessPoolExecutor(args.workers) as pool:
        found = pool.map(partial(measure, until=time.time() + args.seconds), wanted)
        outcomes = [outcome for outcome in found if outcome]
    if len(outcomes) < len(wanted):
        raise SystemExit(f"{len(outcomes)} of {len(wanted)} swarms are done; run again to go on")
    publish(NAME, tables(outcomes), args)


if __name__ == "__main__":
    main()
