"""Held-out loss at equal tokens: a swarm of 8 against data-parallel training and one peer alone.

The long runs compare the default preset with the baselines. The short runs compare the codecs,
and show what overlap and the result's 4 bits cost. All settings were tuned on seed 0.
"""

import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import lab, plot, report
from benchmarks.trials import Trial, run
from protocol.training.config import InnerConfig, RateSchedule
from protocol.update.config import MUON_MOMENTUM, PRESETS, UpdateConfig

WORKERS = 2
SEEDS = (1, 2, 3)
LONG_ROUNDS, SHORT_ROUNDS, QUICK_ROUNDS = 100, 40, 4
MUON, ADAMW, ALONE = "data-parallel Muon", "data-parallel AdamW", "one peer alone"

Results = Mapping[str, Sequence[Mapping[str, float]]]
"""For each method, a result for each seed."""


def trial(
    rounds: int,
    update: UpdateConfig | None,
    *,
    warmup: float = 0.0,
    decay: float = 1.0,
    final_share: float = 0.0,
    peers: int = 8,
    **inner: Any,
) -> Trial:
    """The rate rises over the first `warmup` of the run, and falls over the last `decay` of it."""
    rising, falling = int(rounds * warmup), int(rounds * decay)
    schedule = RateSchedule(rising, "linear", falling, final_share, rounds - rising - falling)
    config = InnerConfig(batch_size=4, sequence_length=64, **inner)
    return Trial(config, schedule, update, peers, rounds)


def swarm(rounds: int, update: UpdateConfig) -> Trial:
    tuned = partial(trial, rounds, update, muon_momentum=MUON_MOMENTUM[update.codec])
    if update.codec == "sparse":
        return tuned(learning_rate=0.008, weight_decay=0.05, decay=0.75, final_share=0.2)
    return tuned(learning_rate=0.016, weight_decay=0.03)


def baselines(rounds: int, muon_rate: float, adamw_rate: float) -> dict[str, Trial]:
    muon = partial(trial, rounds, None, muon_momentum=0.9, weight_decay=0.05, betas=(0.9, 0.99))
    adamw = partial(trial, rounds, None, optimizer="adamw", weight_decay=0.2, betas=(0.8, 0.95))
    return {
        MUON: muon(learning_rate=muon_rate),
        ADAMW: adamw(learning_rate=adamw_rate, warmup=0.2, decay=0.75),
        ALONE: muon(learning_rate=0.006, peers=1),
    }


def long_runs(rounds: int) -> dict[str, Trial]:
    return {"dense": swarm(rounds, PRESETS["dense"]), **baselines(rounds, 0.016, 0.005)}


def short_runs(rounds: int) -> dict[str, Trial]:
    dense = PRESETS["dense"]
    return {
        **{name: swarm(rounds, update) for name, update in PRESETS.items()},
        "dense, no overlap": replace(swarm(rounds, dense), overlap=0.0),
        "dense, results at 16 bits": swarm(rounds, replace(dense, result_bits=16)),
        **baselines(rounds, 0.024, 0.006),
    }


def _result(cache: report.Cache, planned: Trial) -> dict[str, float]:
    torch.set_num_threads(1)
    found: dict[str, float] = cache.get(planned, partial(run, planned))
    return found


def play(cache: report.Cache, methods: Mapping[str, Trial], seeds: Sequence[int]) -> Results:
    """Finished runs come from the cache."""
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as workers:
        futures = {
            name: [workers.submit(_result, cache, replace(method, seed=seed)) for seed in seeds]
            for name, method in methods.items()
        }
        results = {}
        for name, runs in futures.items():
            results[name] = [future.result() for future in runs]
            print(f"{methods[name].rounds} rounds of {name}: done", file=sys.stderr)
    return results


def _column(results: Results, name: str, figure: str = "loss") -> list[float]:
    return [result[figure] for result in results[name]]


def _median(results: Results, name: str, figure: str) -> float:
    return report.Spread.of(_column(results, name, figure)).median


def rows(results: Results) -> list[dict[str, Any]]:
    def kilobytes(name: str, figure: str) -> float | None:
        return _median(results, name, figure) / 1000 if figure in results[name][0] else None

    return [
        {
            "method": name,
            "held-out loss": report.Spread.of(_column(results, name)),
            f"to {MUON}": report.ratio(_column(results, name), _column(results, MUON)),
            f"to {ADAMW}": report.ratio(_column(results, name), _column(results, ADAMW)),
            "contribution, kB": kilobytes(name, "contribution"),
            "result, kB": kilobytes(name, "result"),
        }
        for name in results
    ]


def picture(results: Results) -> str:
    losses = {name: report.Spread.of(_column(results, name)) for name in results}
    return plot.loss_against_bytes(
        {name: (_median(results, name, "contribution") / 1000, losses[name]) for name in PRESETS},
        {name: losses[name].median for name in (MUON, ADAMW, ALONE)},
    )


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--plot", type=Path, metavar="FILE", help="write loss against bytes as SVG")
    flags.add_argument("--short-seeds", type=int, nargs="+", default=list(SEEDS), metavar="SEED")
    args = flags.parse_args()
    cache = report.Cache("quality", args.fresh)
    lab.manifest()  # Prepared once, before the workers would race for it.
    tables = {}
    if not args.quick:
        long = play(cache, long_runs(LONG_ROUNDS), SEEDS)
        tables[f"{LONG_ROUNDS} rounds, seeds {list(SEEDS)}"] = rows(long)
    rounds = QUICK_ROUNDS if args.quick else SHORT_ROUNDS
    seeds = args.short_seeds[:1] if args.quick else args.short_seeds
    short = play(cache, short_runs(rounds), seeds)
    tables[f"{rounds} rounds, seeds {seeds}"] = rows(short)
    report.publish("quality", tables, args)
    if args.plot:
        args.plot.write_text(picture(short))


if __name__ == "__main__":
    main()
