"""Is honest training the best-paid strategy, and what does it cost to check?

Swarms play in the simulation: see `incentives_swarm`. How often each cheat passes a replay there
gives what it can expect in a career under `llama-1b`'s plan: see `incentives_careers`. Finished
swarms are cached. It downloads pythia-14m and SmolLM2-135M-Instruct.
"""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import lab
from benchmarks.incentives_careers import best_pay
from benchmarks.incentives_swarm import KINDS, SUBTLE, Setup, run
from benchmarks.report import Cache, parser, publish
from node.devnet.misbehaving.cheats import CHEATS
from node.owner.planning.builder import Choices, draft_spec
from node.owner.planning.fleet import Fleet
from node.owner.planning.hardware import CARDS
from node.owner.planning.plan import Plan
from validator.history.vesting import Vesting

NAME = "incentives"
ONE_LAYER = {"num_hidden_layers": 1}
TWO = ("bfloat16", "bfloat16#2")
CONDITIONS: dict[str, dict[str, Any]] = {
    "dropout in its config": {"changes": {"attention_dropout": 0.1}, "rounds": 5},
    "LoRA": {"lora": True},
    "late syncs": {"miners": (*TWO, "late")},
    "experts": {"changes": {"model_type": "mixtral", "num_local_experts": 4}, "miners": TWO},
    "restarts": {"miners": ("bfloat16", "stopped", "killed")},
    "a slow miner": {"miners": (*TWO, "slow"), "rounds": 7},
}
"""Each with miners in bfloat16. The bars were set on seed 0."""
LARGEST_PASSING = "adds 0.12"

Outcomes = Sequence[tuple[Setup, dict[str, Any]]]


def setups(seeds: Sequence[int]) -> Iterator[Setup]:
    kinds = [kind for kind in CHEATS if kind != "twin"]
    casts = [("twin", "twin-sibling"), *(kinds[n : n + 3] for n in range(0, len(kinds), 3))]
    cheats = partial(Setup, "cheats", rounds=2, changes=ONE_LAYER, seed=seeds[0])
    for cast in casts:
        changes = {} if "shallow" in cast else ONE_LAYER
        yield cheats(("float32", "float32#2", *cast), draws=8, step_blocks=3, changes=changes)
    for cast in ([*SUBTLE][:4], [*SUBTLE][4:]):
        yield cheats(("float32", *cast), draws=4)
    for seed in seeds:
        for cast in (("float32#3", "float32#4"), (LARGEST_PASSING, f"{LARGEST_PASSING}#2")):
            yield Setup("harm", ("float32", "float32#2", *cast), 3, 0, steps_per_sync=2, seed=seed)
    real = partial(Setup, rounds=1, draws=2, rows=2, length=16, seed=seeds[0])
    pythia = partial(real, model="EleutherAI/pythia-14m", rate=2e-4)
    smol = partial(real, model="HuggingFaceTB/SmolLM2-135M-Instruct", lora=True, rate=1e-3)
    yield pythia("pythia-14m", TWO, rounds=2, draws=4)
    yield pythia("pythia-14m", ("float32", "thinned", "eight-bit"), step_blocks=6)
    yield smol("SmolLM2", ("bfloat16",), rounds=2, draws=4)
    yield smol("SmolLM2", ("float32", "thinned", "poison", "eight-bit"), step_blocks=6, draws=1)
    for seed in seeds:
        for name, given in CONDITIONS.items():
            fields: dict[str, Any] = {"miners": (*TWO, "bfloat16#3"), "rounds": 4} | given
            fields["changes"] = ONE_LAYER | given.get("changes", {})
            yield Setup(name, draws=None, seed=seed, **fields)


def measure(setup: Setup, until: float = math.inf) -> dict[str, Any] | None:
    cache, key = Cache(NAME), asdict(setup)
    if key not in cache and time.time() > until:
        return None
    found: dict[str, Any] = cache.get(key, partial(run, setup))
    return found


def cheats(outcomes: Outcomes, plan: Plan) -> list[dict[str, Any]]:
    rows = []
    for setup, outcome in outcomes:
        for name, miner in outcome["miners"].items():
            if name not in KINDS or setup.name == "harm":
                continue
            cheat, replays = KINDS[name], miner["replays"]
            passes = fmean(each["credit"] for each in replays) if replays else 0.0
            honest, cost = outcome["miners"][setup.miners[0]], cheat.effort * cheat.step_cost
            earns = miner["paid"] / (miner["claimed"] or 1) * (1 + cheat.unsent)
            earns = min(earns / (honest["paid"] / honest["claimed"]), 1.0)
            rows.append(
                {
                    "kind": name if setup.name == "cheats" else f"{name}, {setup.name}",
                    "cost": cost,
                    "replays": len(replays),
                    "paid in full": sum(each["credit"] == 1 for each in replays),
                    "failed": sum(not each["passed"] for each in replays),
                    "lapsed": sum(each["lapsed"] for each in replays),
                    "best score": max((each["score"] or 0 for each in replays), default=None),
                    "pay for compute": best_pay(plan.spec, cost, passes, earns) if earns else 0.0,
                }
            )
    return rows


def honest(outcomes: Outcomes) -> list[dict[str, Any]]:
    groups = defaultdict[str, list[Any]](list)
    for setup, outcome in outcomes:
        miners = [
            each for name, each in outcome["miners"].items() if name.split("#")[0] not in KINDS
        ]
        if setup.name not in ("cheats", "harm"):
            groups[setup.name] += miners
    rows, everybody = [], [miner for miners in groups.values() for miner in miners]
    for name, miners in (groups | ({"all": everybody} if groups else {})).items():
        replays = [replay for miner in miners for replay in miner["replays"]]
        earned = sum(each["earned"] for each in miners)
        # A kill loses claims, and what was on its way at the end would be paid in the next round.
        steps = sum(max(each["claimed"] - each["unsent"], each["merged"]) for each in miners)
        # A failure costs the stake, and as much again while the miner is barred.
        cut = fmean(1 - e["credit"] + (not e["passed"]) for e in replays) if replays else 0.0
        rows.append(
            {
                "case": name,
                "replays": len(replays),
                "made again": sum(each["missed"] or each["credit"] < 1 for each in replays),
                "under the bar": sum(each["credit"] < 1 for each in replays),
                "lapsed": sum(each["lapsed"] for each in replays),
                "worst score": min((each["score"] or 0 for each in replays), default=None),
                "steps": round(steps),
                "of them unpaid": round(steps - earned, 1),
                "pay lost": f"{1 - earned / (steps or 1) + cut:.3%}",
            }
        )
    return rows


def harm(outcomes: Outcomes) -> list[dict[str, Any]]:
    return [
        {
            "seed": setup.seed,
            "two of four miners": setup.miners[-1].split("#")[0],
            "loss": e["loss"],
        }
        for setup, e in outcomes
        if setup.name == "harm"
    ]


def load(plan: Plan) -> list[dict[str, Any]]:
    vesting, seats = Vesting.of(plan.spec), plan.spec.roster.seats
    replays = seats * vesting.chance(1, vesting.rounds - 1)
    of_one = replays * plan.replay_steps / plan.steps_per_round
    return [
        {
            "steps a round": plan.steps_per_round,
            "steps a replay": plan.replay_steps,
            "replays a round": replays,
            "rounds of vesting": vesting.rounds,
            "of one miner's compute": f"{of_one:.0%}",
            "of the swarm's": f"{of_one / seats:.2%}",
        }
    ]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seeds", type=int, nargs="+", default=(1,))
    flags.add_argument("--cases", default="", metavar="REGEX", help="only swarms with such a name")
    flags.add_argument("--workers", type=int, default=1)
    flags.add_argument("--seconds", type=float, default=math.inf, help="then start no new swarm")
    args = flags.parse_args()
    Cache(NAME, args.fresh)
    wanted = [each for each in setups(args.seeds) if re.search(args.cases, each.name)]
    wanted = wanted[:1] if args.quick else wanted
    for model in {each.model for each in wanted}:  # once, before the workers would race for it
        lab.text(None if model == "toy" else model)
    with ProcessPoolExecutor(args.workers) as pool:
        found = pool.map(partial(measure, until=time.time() + args.seconds), wanted)
        outcomes = [(setup, each) for setup, each in zip(wanted, found, strict=True) if each]
    if len(outcomes) < len(wanted):
        print(f"{len(outcomes)} of {len(wanted)} swarms are done; run again to go on")
    fleet = Fleet(64, CARDS["rtx4090"], link=100)
    plan = draft_spec("llama-1b", Choices(fleet=fleet, tokens=100e9), Path()).plan
    tables = {
        "Cheats: the best career's pay for its compute, where honest is 1": cheats(outcomes, plan),
        "Honest miners": honest(outcomes),
        "Held-out loss, with the largest direction that passes": harm(outcomes),
        "A validator of llama-1b with 64 miners": load(plan),
    }
    publish(NAME, {title: rows for title, rows in tables.items() if rows}, args)


if __name__ == "__main__":
    main()
