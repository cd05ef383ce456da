"""Outer steps on shaped links, against hivemind's `DecentralizedAverager` with fp16.

Also how busy the links are, the share of its time that a miner trains, what a poor link or a slow
member costs, how soon a miner catches up, and how near the planner's model of time comes. Shaping
needs root and Debian's `iproute2`; delay and loss also `nftables`, `vde-switch` and
`vde-wirefilter`.
"""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import report
from benchmarks.round_baseline import measure_averager
from benchmarks.round_setup import MINERS, Setup
from benchmarks.round_swarm import measure_swarm
from benchmarks.round_trainer import STEP_SECONDS
from node.owner.planning.pace import outer_step_seconds
from tests.rig.netns import lacking

Row = dict[str, Any]


def cases(usual: Setup) -> dict[str, Setup]:
    """A catch-up is timed on a smaller model, whose state crosses the link within a round."""
    smaller = "5M" if usual.size == "25M" else usual.size
    returning = replace(usual, size=smaller, round_seconds=50, rounds=3)
    short = replace(usual, round_seconds=min(usual.round_seconds, 40))
    return {
        "1-bit": usual,
        "2-bit": replace(short, bits=2, result_bits=2),
        "real": replace(short, odd_one="real"),
        "lossy": replace(short, latency_ms=50, loss_percent=1),
        "slow": replace(short, odd_one="slow"),
        "new": replace(returning, odd_one="new"),
        "killed": replace(returning, odd_one="killed"),
    }


def planned_seconds(setup: Setup) -> float:
    return outer_step_seconds(
        *(setup.update, setup.parameters, MINERS, setup.megabits, STEP_SECONDS),
        validators=setup.validators,
        round_trip=2 * setup.latency_ms / 1000,
        round_seconds=setup.round_seconds,
    )


def pace_row(setup: Setup, found: dict[str, float], baseline: float) -> Row:
    training = found["last one's training" if setup.odd_one == "real" else "training"]
    return {
        "outer step, s": found["seconds"],
        "times the baseline's rate": baseline / found["seconds"],
        "planned / measured": planned_seconds(setup) / found["seconds"],
        "merged, %": 100 * found["merged"],
        "link up, %": 100 * found["up"],
        "link down, %": 100 * found["down"],
        "training, %": 100 * training,
    }


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--cases", nargs="+", choices=list(cases(Setup())))
    args = flags.parse_args()
    if reason := lacking():
        print(f"Nothing is measured: shaping links {reason}.", file=sys.stderr)
        report.publish("round", {}, args)
        return
    cache = report.Cache("round", args.fresh)
    usual = Setup("1M", round_seconds=25) if args.quick else Setup()
    theirs = cache.get(["averager", usual], partial(measure_averager, usual, 1))
    baseline = report.Spread.of([e["subtract"] + e["average"] + e["outer step"] for e in theirs])
    paces, returns = [], []
    for name in args.cases or (["1-bit"] if args.quick else cases(usual)):
        setup = cases(usual)[name]
        found = cache.get(setup, partial(measure_swarm, setup))
        if setup.returns:
            seconds = found["seconds"]
            row = {"parameters": setup.size, "s": seconds, "rounds": seconds / setup.round_seconds}
            returns.append({"case": name} | row)
        else:
            paces.append({"case": name} | pace_row(setup, found, baseline.median))
    incomplete = sum(each["incomplete"] for each in theirs)
    tables = {
        "The baseline": [{"outer step, s": baseline, "rounds that lost values": incomplete}],
        f"{MINERS} miners, {usual.size} parameters and {usual.megabits:g} Mbit/s": paces,
        "From a miner's start until it has been merged in a whole outer step": returns,
    }
    report.publish("round", {title: rows for title, rows in tables.items() if rows}, args)


if __name__ == "__main__":
    main()
