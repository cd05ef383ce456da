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
from validator.auditing.replay import BAR
from validator.history.vesting import Vesting

NAME = "incentives"
ONE_LAYER = {"num_hidden_layers": 1}
CONDITIONS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "dropout in its config": {"changes": {"attention_dropout": 0.1}},
    "LoRA": {"lora": True},
    "experts": {"changes": {"model_type": "mixtral", "num_local_experts": 4}},
    "restarts": {"miners": ("bfloat16", "restarted")},
    "late syncs": {"miners": ("bfloat16", "late")},
}
PRETRAINED = ("bfloat16", "thinned", "wrong-data")
LARGEST_PASSING = "adds 0.25"

Outcomes = Sequence[tuple[Setup, dict[str, Any]]]


def setups(seeds: Sequence[int]) -> Iterator[Setup]:
    kinds = [kind for kind in CHEATS if kind not in ("twin", "zero")]
    casts = [("twin", "twin-sibling"), *(kinds[n : n + 4] for n in range(0, len(kinds), 4))]
    for cast in casts:
        yield Setup("cheats", ("float32", "float32#2", *cast), 2, 4, step_blocks=4)
    for cast in ([*SUBTLE][:3], [*SUBTLE][3:]):
        yield Setup("cheats", ("float32", *cast), 2, 6, steps_per_sync=2)
    for seed in seeds:
        for cast in (("float32#3", "float32#4"), (LARGEST_PASSING, f"{LARGEST_PASSING}#2")):
            yield Setup("harm", ("float32", "float32#2", *cast), 3, 0, steps_per_sync=2, seed=seed)
    small = partial(Setup, miners=PRETRAINED, rounds=1, draws=2, length=12, step_blocks=4)
    yield small("pythia-14m", model="EleutherAI/pythia-14m", rate=2e-4)
    yield small("SmolLM2, LoRA", model="HuggingFaceTB/SmolLM2-135M-Instruct", lora=True, rate=1e-3)
    for seed in seeds:
        for name, given in CONDITIONS.items():
            fields: dict[str, Any] = {"miners": ("bfloat16", "bfloat16#2")} | given
            fields["changes"] = ONE_LAYER | given.get("changes", {})
            yield Setup(name, rounds=4, draws=None, seed=seed, **fields)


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
            passes = sum(each["passed"] for each in replays) / len(replays) if replays else 0.0
            cost, earns = cheat.effort * cheat.step_cost, miner["earned"] / (miner["claimed"] or 1)
            earns *= 1 + cheat.unsent
            rows.append(
                {
                    "kind": name if setup.name == "cheats" else f"{name}, {setup.name}",
                    "cost": cost,
                    "replays": len(replays),
                    "passed or lapsed": passes,
                    "lapsed": sum(each["lapsed"] for each in replays),
                    "best score": max((each["score"] for each in replays), default=None),
                    "lowest bar": min((each["bar"] for each in replays), default=None),
                    "pay for compute": best_pay(plan.spec, cost, passes, min(earns, 1.0)),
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
    rows = []
    for name, miners in (groups | {"all": [e for each in groups.values() for e in each]}).items():
        replays = [replay for miner in miners for replay in miner["replays"]]
        earned, claimed, taken = (
            sum(e[key] for e in miners) for key in ("earned", "claimed", "taken")
        )
        rows.append(
            {
                "case": name,
                "replays": len(replays),
                "parts": sum(each["parts"] for each in replays),
                "failed": sum(not each["passed"] for each in replays),
                "lapsed": sum(each["lapsed"] for each in replays),
                "under the bar at first": sum(each["first"] < BAR for each in replays),
                "worst first score": min((each["first"] for each in replays), default=None),
                "worst score": min((each["score"] for each in replays), default=None),
                "claims unpaid": f"{1 - earned / (claimed or 1):.2%}",
                "steps unclaimed": f"{1 - claimed / (taken or 1):.2%}",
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
    flags.add_argument("--seeds", type=int, nargs="+", default=(0, 1))
    flags.add_argument("--cases", default="", metavar="REGEX", help="only swarms with such a name")
    flags.add_argument("--workers", type=int, default=2)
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
