"""Efficiency: the tokens that tuned data-parallel training needs to reach a swarm's loss, over the
tokens that the swarm took. Everything was tuned on seed 0, which is not reported.
"""

import argparse
import gc
import math
import multiprocessing
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch

from benchmarks import lab, linear_cost, report, rival, trials
from benchmarks.syncs import Plan
from benchmarks.trials import TOKENS, Figures, Trial
from protocol.training.config import InnerConfig
from protocol.training.linear_step import peak_rate
from protocol.update.config import UpdateConfig

SEEDS = (1, 2, 3)
SMALL, LARGE = lab.MODELS
LENGTH = 64
QUICK_SHARE = 0.02
UNEVEN_STEPS, BITS_SHARE = 320, 0.24
"""Of the comparisons: a fast member's steps, and the share of the tokens."""

Runner = Callable[..., Figures]
Curve = Sequence[tuple[float, float]]
"""Shares of the tokens, ascending, each with the loss that data-parallel training reaches on it."""


@dataclass(frozen=True)
class Case:
    name: str
    trial: Trial
    seeds: Sequence[int] = SEEDS
    run: Runner = trials.in_fragments


def linear(peers: int, rows: int, period: int, model: str = SMALL, share: float = 1) -> Trial:
    """Every setting is the rule's default. `rows` are in a miner's step."""
    outer_steps = round(share * TOKENS / (LENGTH * rows * peers * period))
    rate = peak_rate(outer_steps * period, lab.MODELS[model]["hidden_size"])
    inner = InnerConfig("kron", rate, weight_decay=0.03, batch_size=rows, sequence_length=LENGTH)
    return Trial(
        Plan(inner, UpdateConfig() if peers > 1 else None, peers, outer_steps, period), model
    )


def under_muon(plan: Plan, rate: float) -> Plan:
    """The same work and syncs, with the settings that did best under Muon."""
    inner = replace(
        plan.inner, optimizer="muon", learning_rate=rate, muon_momentum=0.965, betas=(0.93, 0.99)
    )
    sync = UpdateConfig(result_norm=0.4, outer_momentum=0.4, lookahead=0.4)
    return replace(plan, inner=inner, sync=sync, warmup=0.02, muon_share=0.8)


ROWS = {
    linear(8, 2, 4): 0.016,
    linear(8, 2, 16): 0.013,
    linear(32, 2, 4): 0.025,
    linear(64, 1, 2): 0.023,
    linear(32, 2, 4, LARGE): 0.013,
}
"""Each with Muon's best rate there."""
MUON_CURVE = ((1 / 8, 4, 0.008), (1 / 4, 8, 0.012), (1 / 2, 16, 0.014), (1, 32, 0.016))
LINEAR_CURVE = ((1 / 8, 4, 0.009), (1 / 4, 8, 0.009), (1 / 2, 16, 0.013), (1, 16, 0.01))
"""Data-parallel training: each point's share of the tokens, and its best batch and rate."""


def curves(model: str) -> dict[str, list[tuple[float, Trial]]]:
    muon = {"optimizer": "muon", "weight_decay": 0.05, "muon_momentum": 0.9, "betas": (0.9, 0.99)}

    def point(share: float, rows: int, rate: float, **changes: Any) -> tuple[float, Trial]:
        plan = linear(1, rows, 1, model, share).plan
        inner = replace(plan.inner, learning_rate=rate, **changes)
        return share, Trial(replace(plan, inner=inner), model)

    return {
        "Muon": [point(*each, **muon) for each in MUON_CURVE],
        "the linear step": [point(*each) for each in LINEAR_CURVE],
    }


def with_sync(trial: Trial, **changes: Any) -> Trial:
    sync = replace(trial.plan.sync or UpdateConfig(), **changes)
    return replace(trial, plan=replace(trial.plan, sync=sync))


def cases() -> list[Case]:
    muon = [replace(trial, plan=under_muon(trial.plan, rate)) for trial, rate in ROWS.items()]
    return [
        *(Case("linear", trial) for trial in ROWS),
        Case("lean", linear(8, 2, 16), run=trials.lean),
        Case("not lean", linear(8, 2, 16)),
        *(Case("Muon", trial) for trial in muon),
        # torchft does not lengthen its mean. These outer rates are about what that gives ours.
        Case("torchft", with_sync(muon[0], outer_rate=1.15), SEEDS[:1], rival.run),
        Case("torchft", with_sync(muon[2], outer_rate=2.0), SEEDS[:1], rival.run),
    ]


def uneven(fast: int, slow: int, period: int) -> Trial:
    """All train for the same time at the same rate. With a short period, the slow skip syncs."""
    trial = with_sync(linear(1, 2, period, share=UNEVEN_STEPS * 2 * LENGTH / TOKENS))
    return replace(trial, plan=replace(trial.plan, peers=fast, slow=slow))


def on_equal_bytes(bits: int, result_bits: int, period: int) -> Trial:
    return with_sync(linear(8, 2, period, share=BITS_SHARE), bits=bits, result_bits=result_bits)


def comparisons() -> dict[str, list[tuple[dict[str, int], Trial]]]:
    """Short runs whose losses are set against each other. Each table has a name for `--cases`."""
    return {
        "uneven speeds": [
            ({"fast": fast, "slow": slow, "period": period}, uneven(fast, slow, period))
            for period, fast, slows in ((4, 1, (0, 1, 3)), (4, 4, (0, 1, 4)), (2, 1, (0, 1)))
            for slow in slows
        ],
        "bits": [
            ({"bits": up, "result bits": down, "period": period}, on_equal_bytes(up, down, period))
            for up, down, period in ((1, 1, 8), (1, 2, 12), (2, 2, 16), (2, 2, 8))
        ],
    }


def efficiency(curve: Curve, loss: float) -> float:
    """Linear in the logarithm of the tokens, between the curve's points and beyond its ends."""
    pairs = list(pairwise(curve))
    (fewer, higher), (more, lower) = next((p for p in pairs if loss >= p[1][1]), pairs[-1])
    return fewer * math.pow(more / fewer, (higher - loss) / (higher - lower))


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = report.parser(description)
    flags.add_argument("--device", default="auto")
    flags.add_argument("--workers", type=int, default=2, help="processes")
    return flags


def workers(count: int) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([trials.__name__])
    return ProcessPoolExecutor(count, context, torch.set_num_threads, (1,))


def _measure(cache: report.Cache, run: Runner, trial: Trial, device: str) -> Figures:
    gc.collect()  # The last trial's CUDA graphs must not be freed while this one captures.
    on = {"device": device} if run is trials.in_fragments else {}
    found: Figures = cache.get([run.__name__, trial], partial(run, trial, **on))
    plan = trial.plan
    print(
        f"{plan.inner.optimizer}, {plan.peers} peer(s), seed {trial.seed}: {found['loss']:.4f}",
        file=sys.stderr,
    )
    return found


def _row(
    case: Case, seeds: Sequence[int], result: Callable[[Runner, Trial], Figures]
) -> dict[str, Any]:
    """Against each curve's median over those seeds. The factors are charged at the share that they
    have in the planned run, and then in full."""
    trial, plan = case.trial, case.trial.plan
    found = [result(case.run, replace(trial, seed=seed)) for seed in case.seeds]
    worth = {}
    for name, points in curves(trial.model).items():
        curve = [
            (
                share,
                median(result(trials.in_fragments, replace(each, seed=s))["loss"] for s in seeds),
            )
            for share, each in points
        ]
        worth[name] = [efficiency(curve, each["loss"]) * TOKENS / LENGTH for each in found]

    def percent(name: str, more_rows: float) -> report.Spread:
        return report.Spread.of([100 * rows / (plan.rows + more_rows) for rows in worth[name]])

    sampled = len(plan.refreshes) * plan.sample_rows
    charged = plan.rows * linear_cost.planned()["factors"] if sampled else 0
    return {
        "case": case.name,
        "model": trial.model,
        "peers": plan.peers,
        "outer steps": plan.outer_steps,
        "loss": report.Spread.of([figures["loss"] for figures in found]),
        **{f"% of {name}": percent(name, charged) for name in worth},
        "% of Muon, factors in full, once": percent("Muon", sampled).median if sampled else None,
        "and by every peer": percent("Muon", sampled * plan.peers).median if sampled else None,
        "a peer's MB": found[0]["bytes"] / 1e6,
    }


def _losses(futures: Sequence[Future[Figures]]) -> dict[str, Any]:
    losses = {
        f"loss, seed {s}": each.result()["loss"] for s, each in zip(SEEDS, futures, strict=False)
    }
    return losses | {"a peer's MB": futures[0].result()["bytes"] / 1e6}


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--cases", default="", metavar="REGEX", help="only those with such a name")
    flags.add_argument("--seeds", type=int, choices=SEEDS, default=len(SEEDS), help="how many")
    args = flags.parse_args()
    cache = report.Cache("quality", args.fresh)
    chosen = [case for case in cases() if re.search(args.cases, case.name)]
    compared = {name: runs for name, runs in comparisons().items() if re.search(args.cases, name)}
    if reason := rival.lacking():
        print(f"torchft is left out: that {reason}.", file=sys.stderr)
        chosen = [case for case in chosen if case.run is not rival.run]
    if args.quick:
        chosen = list(reversed({case.name: case for case in reversed(chosen)}.values()))
    seeds = SEEDS[: 1 if args.quick else args.seeds]
    chosen = [replace(case, seeds=case.seeds[: len(seeds)]) for case in chosen]

    def shortened(trial: Trial) -> Trial:
        outer_steps = math.ceil(trial.plan.outer_steps * (QUICK_SHARE if args.quick else 1))
        return replace(trial, plan=replace(trial.plan, outer_steps=outer_steps))

    wanted = [(case.run, replace(case.trial, seed=seed)) for case in chosen for seed in case.seeds]
    for model in dict.fromkeys(case.trial.model for case in chosen):
        points = [trial for curve in curves(model).values() for _, trial in curve]
        wanted += [(trials.in_fragments, replace(trial, seed=s)) for trial in points for s in seeds]
    for runs in compared.values():
        wanted += [(trials.in_fragments, replace(t, seed=s)) for _, t in runs for s in seeds]
    lab.text()  # Prepared once, before the workers would race for it.
    with workers(args.workers) as pool:
        futures = {
            (run, trial): pool.submit(_measure, cache, run, shortened(trial), args.device)
            for run, trial in wanted
        }
        rows = [
            _row(case, seeds, lambda run, trial: futures[run, trial].result()) for case in chosen
        ]
    baselines = [
        {"model": trial.model, "rule": trial.plan.inner.optimizer, "rows": trial.plan.rows}
        | {"loss": future.result()["loss"]}
        for (_, trial), future in futures.items()
        if not trial.plan.sync and trial.seed == SEEDS[0]
    ]
    tables = {f"Efficiency on {TOKENS:,} tokens": rows, "Data-parallel, seed 1": baselines}
    for name, runs in compared.items():
        tables[name.capitalize()] = [
            keys | _losses([futures[trials.in_fragments, replace(trial, seed=s)] for s in seeds])
            for keys, trial in runs
        ]
    report.publish("quality", {title: rows for title, rows in tables.items() if rows}, args)


if __name__ == "__main__":
    main()
