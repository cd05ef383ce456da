"""Efficiency: the tokens that tuned data-parallel training needs to reach a swarm's loss, over the
tokens that the swarm took. Everything was tuned on seed 0, which is not reported.
"""

import math
import multiprocessing
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks import lab, plot, report, rival, trials
from benchmarks.trials import TOKENS, Trial
from protocol.training.config import InnerConfig
from protocol.update.config import PRESETS, TUNED, UpdateConfig

SEEDS = (1, 2, 3)
SMALL, LARGE = lab.MODELS
LONG_ROUND_STEPS = 375
QUICK_SHARE = 0.02

Figures = Mapping[str, float]
Runner = Callable[[Trial], Figures]
Curve = Sequence[tuple[float, float]]
"""Shares of the tokens, ascending, each with the loss that data-parallel training reaches on it."""


@dataclass(frozen=True)
class Case:
    name: str
    trial: Trial
    seeds: Sequence[int] = SEEDS[:1]
    run: Callable[[Trial], dict[str, float]] = trials.run


def _inner(batch_size: int, rate: float, **changes: Any) -> InnerConfig:
    tuned = {"weight_decay": 0.03, "muon_momentum": 0.95, "betas": (0.9, 0.995)} | changes
    return InnerConfig(batch_size=batch_size, sequence_length=64, learning_rate=rate, **tuned)


def _data_parallel(share: float, batch_size: int, rate: float, model: str = SMALL) -> Trial:
    inner = _inner(batch_size, rate, weight_decay=0.05, muon_momentum=0.9, betas=(0.9, 0.99))
    return Trial(inner, model=model, budget=round(share * TOKENS))


BASELINES = {
    "tuned batch": ((1 / 8, 4, 0.008), (1 / 4, 8, 0.012), (1 / 2, 16, 0.014), (1, 32, 0.016)),
    "fixed batch": ((1 / 8, 32, 0.024), (0.4, 32, 0.024), (1, 32, 0.016)),
}
"""Each point's share of the tokens, batch and rate. A shorter run does better on a smaller batch,
so the first is the harder to beat."""


def swarm(codec: str, peers: int, steps: int = 15, model: str = SMALL) -> Trial:
    """What `node plan` chooses. One set of outer settings serves every roster."""
    inner = _inner(2, 0.01) if peers <= 8 else _inner(1, 0.008)
    return Trial(inner, TUNED[codec], peers, steps, model=model)


def version_1(update: UpdateConfig, peers: int) -> Trial:
    """A version 1 run's update rule, with the inner settings that were tuned for it."""
    if update.codec == "sparse":
        inner = _inner(4, 0.008, weight_decay=0.05, muon_momentum=0.6, betas=(0.9, 0.95))
        return Trial(inner, update, peers, 15, decay=0.75)
    return Trial(_inner(4, 0.016, muon_momentum=0.9, betas=(0.9, 0.95)), update, peers, 15)


def cases() -> list[Case]:
    dense, one_bit = swarm("dense", 8), replace(TUNED["dense"], bits=1, result_bits=1)
    return [
        Case("dense", dense, SEEDS),
        Case("sparse", swarm("sparse", 8), SEEDS),
        Case("dense, 1 bit", replace(swarm("dense", 32, 21), update=one_bit), SEEDS),
        Case("torchft", replace(dense, update=PRESETS["dense"], overlap=0), SEEDS, rival.run),
        Case("dense, no overlap", replace(dense, overlap=0)),
        *(Case(codec, swarm(codec, peers)) for codec in TUNED for peers in (32, 64)),
        *(Case(f"{codec}, long rounds", swarm(codec, 8, LONG_ROUND_STEPS)) for codec in TUNED),
        *(Case(f"{codec}, version 1", version_1(PRESETS[codec], 8)) for codec in TUNED),
        Case("dense, version 1", version_1(PRESETS["dense"], 32)),
        *(Case(codec, swarm(codec, 8, model=LARGE)) for codec in TUNED),
    ]


def efficiency(curve: Curve, loss: float) -> float:
    """Linear in the logarithm of the tokens, between the curve's points and beyond its ends."""
    pairs = list(pairwise(curve))
    (fewer, higher), (more, lower) = next((p for p in pairs if loss >= p[1][1]), pairs[-1])
    return fewer * math.pow(more / fewer, (higher - loss) / (higher - lower))


def _measure(
    cache: report.Cache, run: Callable[[Trial], dict[str, float]], trial: Trial
) -> Figures:
    torch.set_num_threads(1)
    found: Figures = cache.get([run.__module__, trial], partial(run, trial))
    print(f"{trial.peers} peer(s), seed {trial.seed}: {found['loss']:.4f}", file=sys.stderr)
    return found


def _curve_trials(case: Case, seed: int) -> dict[str, list[tuple[float, Trial]]]:
    model = case.trial.model
    return {
        name: [(point[0], replace(_data_parallel(*point, model), seed=seed)) for point in points]
        for name, points in BASELINES.items()
        if model == SMALL or name == "tuned batch"
    }


def _row(case: Case, result: Callable[[Runner, Trial], Figures]) -> dict[str, Any]:
    trial = case.trial
    found = [result(case.run, replace(trial, seed=seed)) for seed in case.seeds]
    shares: dict[str, list[float]] = {name: [] for name in BASELINES}
    for seed, figures in zip(case.seeds, found, strict=True):
        for name, points in _curve_trials(case, seed).items():
            curve = [(share, result(trials.run, point)["loss"]) for share, point in points]
            shares[name].append(100 * efficiency(curve, figures["loss"]) * TOKENS / trial.tokens)
    up, down = found[0]["up"], found[0]["down"]
    return {
        "case": case.name,
        "model": trial.model,
        "peers": trial.peers,
        "steps a round": trial.steps,
        "rounds": trial.rounds,
        "loss": report.Spread.of([figures["loss"] for figures in found]),
        **{
            f"% of {name}": report.Spread.of(each) if each else None
            for name, each in shares.items()
        },
        "contribution, kB": up / trial.rounds / 1e3,
        "a peer's MB in all": (up + down) / 1e6,
    }


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--plot", type=Path, metavar="FILE", help="write the efficiencies as SVG")
    flags.add_argument("--workers", type=int, default=2, help="processes")
    args = flags.parse_args()
    cache, chosen = report.Cache("quality", args.fresh), cases()
    if reason := rival.lacking():
        print(f"torchft is left out: that {reason}.", file=sys.stderr)
        chosen = [case for case in chosen if case.run is trials.run]
    if args.quick:
        chosen = [replace(case, seeds=SEEDS[:1]) for case in chosen[:4]]

    def shortened(trial: Trial) -> Trial:
        return replace(trial, budget=round(trial.budget * QUICK_SHARE)) if args.quick else trial

    wanted = []
    for case in chosen:
        for seed in case.seeds:
            curves = _curve_trials(case, seed).values()
            wanted += [(trials.run, point) for points in curves for _, point in points]
            wanted.append((case.run, replace(case.trial, seed=seed)))
    lab.manifest()  # Prepared once, before the workers would race for it.
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("fork")) as workers:
        futures = {
            (run, trial): workers.submit(_measure, cache, run, shortened(trial))
            for run, trial in dict.fromkeys(wanted)
        }
        rows = [_row(case, lambda run, trial: futures[run, trial].result()) for case in chosen]
    baselines = [
        {"model": trial.model, "tokens": trial.tokens, "batch": trial.inner.batch_size}
        | {"loss": future.result()["loss"]}
        for (_, trial), future in futures.items()
        if trial.update is None and trial.seed == SEEDS[0]
    ]
    tables = {f"Efficiency on {TOKENS:,} tokens": rows, "Data-parallel Muon, seed 1": baselines}
    report.publish("quality", tables, args)
    if args.plot:
        small = (row for row in rows if row["model"] == SMALL)
        args.plot.write_text(plot.efficiency([_point(row) for row in small]))


def _point(row: Mapping[str, Any]) -> plot.Point:
    share = row["% of tuned batch"].median
    return plot.Point(row["case"], row["peers"], row["a peer's MB in all"], share)


if __name__ == "__main__":
    main()
