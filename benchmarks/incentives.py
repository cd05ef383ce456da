"""Is honest training the best-paid strategy? Swarms of six honest miners and three cheaters.

Every cast plays every seed: even ones under the dense codec, odd ones under the sparse.
Finished swarms are cached.
"""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial

from benchmarks.incentives_figures import Outcome, tables
from benchmarks.incentives_swarm import SIBLING, Setup, run
from benchmarks.lab import manifest
from benchmarks.report import Cache, parser, publish
from protocol.training.config import InnerConfig
from protocol.update.config import UpdateConfig

NAME = "incentives"
SEEDS = (0, 1, 2, 3, 4)
"""The thresholds were set on seeds from 100 up."""
HONEST = ("honest", "honest", "honest", "honest", "slow", "fast")
CASTS = (
    ("noise", "flip", "spike"),
    ("zero", "copy", "echo"),
    ("scale", "lazy", "on-off"),
    (SIBLING, "twin", "copy"),
    ("wrong-data", "padded", "boast"),
)
POISONERS = ("poison", "poison", "poison")
"""They train like anyone else, which makes their swarms the dearest: one for each codec."""
LEFT_TO_AUDITS = CASTS[4]
"""Validators can differ only on what the seal does not settle, so this cast meets three."""
AUDITS = {"dense": 3, "sparse": 6}
"""A sparse contribution shows less of its pages."""
CODECS = (
    (InnerConfig(batch_size=4, learning_rate=0.012), UpdateConfig(parts=2)),
    (
        InnerConfig(batch_size=4, learning_rate=0.006),
        UpdateConfig(codec="sparse", outer_rate=1, outer_momentum=0, parts=2),
    ),
)


def setups(seeds: Sequence[int], rounds: int) -> Iterator[Setup]:
    for seed in seeds:
        inner, update = CODECS[seed % 2]
        knobs = {"audits": AUDITS[update.codec]}
        alone = Setup(HONEST, inner, update, seed, rounds, steps=12, incentives=knobs)
        for cast in (*CASTS, POISONERS) if seed in seeds[:2] else CASTS:
            yield replace(alone, kinds=HONEST + cast, validators=3 if cast == LEFT_TO_AUDITS else 1)
        yield alone


def measure(setup: Setup, until: float = math.inf) -> Outcome | None:
    cache, key = Cache(NAME), asdict(setup)
    if key not in cache and time.time() > until:
        return None
    return Outcome(setup, **cache.get(key, partial(run, setup)))


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    flags.add_argument("--workers", type=int, default=2)
    flags.add_argument("--seconds", type=float, default=math.inf, help="then start no new swarm")
    args = flags.parse_args()
    Cache(NAME, args.fresh)
    manifest()
    wanted = list(setups(args.seeds[:1], rounds=6) if args.quick else setups(args.seeds, rounds=30))
    with ProcessPoolExecutor(args.workers) as pool:
        found = pool.map(partial(measure, until=time.time() + args.seconds), wanted)
        outcomes = [outcome for outcome in found if outcome]
    if len(outcomes) < len(wanted):
        raise SystemExit(f"{len(outcomes)} of {len(wanted)} swarms are done; run again to go on")
    publish(NAME, tables(outcomes), args)


if __name__ == "__main__":
    main()
