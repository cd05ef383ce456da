"""A whole round, boundary to applied, against hivemind's `DecentralizedAverager` with fp16.

Also the share of its time that a miner trains, and how soon a coordinator of 32 miners seals. The
trainer sleeps in place of its passes. Shaped links need root, and Debian's `iproute2`; without
these, only loopback is measured.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from benchmarks import report
from benchmarks.report import Spread
from benchmarks.round_baseline import measure_alone, measure_averager
from benchmarks.round_crowd import measure_crowd
from benchmarks.round_setup import CROWD, MINERS, MODELS, Setup
from benchmarks.round_swarm import measure_swarm
from benchmarks.round_timeline import CHAIN_WAITS, COMPUTING, TRANSFER
from protocol.update.config import PRESETS, TUNED
from tests.rig.netns import lacking

LINKS = {"shaped": 20.0, "loopback": None}
CROWD_LINKS = {"crowd": 20.0, "fast-crowd": 100.0}
CODECS = {"sparse-64": PRESETS["sparse"], **TUNED}

Row = dict[str, Any]


def _with_load(measure: Callable[[], Any]) -> dict[str, Any]:
    return {"rounds": measure(), "load": os.getloadavg()[0]}


def _sums(rounds: Sequence[Mapping[str, float]], names: Iterable[str]) -> list[float]:
    return [sum(seconds[name] for name in names) for seconds in rounds]


def _rows(cache: report.Cache, setup: Setup, codec: str) -> dict[str, Row]:
    def get(measure: Callable[..., Any], *arguments: Any) -> Any:
        key = [measure.__name__, setup, *arguments]
        return cache.get(key, partial(_with_load, partial(measure, setup, *arguments)))

    theirs, ours = get(measure_averager, CODECS), get(measure_swarm, CODECS[codec])
    stages = [each["stages"] for each in ours["rounds"]]
    baseline = _sums(theirs["rounds"], ("subtract", "average", codec))
    ours_total = _sums(stages, TRANSFER + COMPUTING + CHAIN_WAITS)
    case = {"link": f"{setup.megabits:g} Mbit/s" if setup.megabits else "loopback", "codec": codec}
    rows: dict[str, Row] = {
        f"A round of {MINERS} miners and {setup.size} parameters, in seconds": {
            "baseline": Spread.of(baseline),
            "ours": Spread.of(ours_total),
            "times faster": report.ratio(baseline, ours_total),
            "transfer": Spread.of(_sums(stages, TRANSFER)).median,
            "computing": Spread.of(_sums(stages, COMPUTING)).median,
            "chain waits": Spread.of(_sums(stages, CHAIN_WAITS)).median,
            "baseline's incomplete rounds": sum(each["incomplete"] for each in theirs["rounds"]),
            "load, baseline / ours": f"{theirs['load']:.1f} / {ours['load']:.1f}",
        },
        "Our stages, in seconds": {
            name: Spread.of(_sums(stages, [name])).median for name in stages[0]
        },
    }
    if setup.megabits:
        rates = [100 * each["steps_a_second"] for each in ours["rounds"]]
        rows["Training, against the same trainer with no swarm"] = {
            "share of wall time, %": report.ratio(rates, get(measure_alone)["rounds"]),
            "apply to apply, s": Spread.of([each["period"] for each in ours["rounds"]]).median,
            "MB sent and received": Spread.of([e["bytes"] / 1e6 for e in ours["rounds"]]).median,
        }
    return {title: case | row for title, row in rows.items()}


def _crowd_row(cache: report.Cache, setup: Setup, codec: str) -> Row:
    rounds = cache.get(
        ["crowd", setup, CODECS[codec]], partial(measure_crowd, setup, CODECS[codec])
    )
    collect, seal = _sums(rounds, ["collect"]), _sums(rounds, ["seal"])
    return {
        "coordinator's link": f"{setup.megabits:g} Mbit/s",
        "codec": codec,
        "collect": Spread.of(collect),
        "last byte to seal": Spread.of(seal),
        "share of collecting": report.ratio(seal, collect),
    }


def main() -> None:
    flags = report.parser(__doc__)
    cases = [*LINKS, *CROWD_LINKS]
    flags.add_argument("--links", nargs="+", choices=cases, default=cases)
    flags.add_argument("--codecs", nargs="+", choices=CODECS, default=list(CODECS))
    flags.add_argument("--model", choices=MODELS, help="25M, or 1M with --quick")
    args = flags.parse_args()
    if args.links != ["loopback"] and (reason := lacking(("ip", "tc", "unshare"))):
        print(f"Shaped links are left out: that {reason}.", file=sys.stderr)
        args.links = [link for link in args.links if link == "loopback"]
        if not args.links:
            raise SystemExit("Nothing is left to measure; install that, or pass --links loopback.")
    cache = report.Cache("round", args.fresh)
    size, rounds = ("1M", 1) if args.quick else ("25M", 5)
    tables: defaultdict[str, list[Row]] = defaultdict(list)
    for link in args.links:
        for codec in args.codecs:
            if link in CROWD_LINKS:
                setup = Setup(args.model or size, CROWD_LINKS[link], min(rounds, 3))
                title = f"A coordinator of {CROWD} miners and {setup.size} parameters, in seconds"
                tables[title].append(_crowd_row(cache, setup, codec))
                continue
            setup = Setup(args.model or size, LINKS[link], rounds)
            for title, row in _rows(cache, setup, codec).items():
                tables[title].append(row)
    report.publish("round", tables, args)


if __name__ == "__main__":
    main()
