"""A whole round, boundary to applied, against hivemind's `DecentralizedAverager` with fp16.

Also the share of its time that a miner trains. The trainer sleeps in place of its passes. Shaped
links need root, and Debian's `iproute2`; without these, only loopback is measured.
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
from benchmarks.round_setup import MINERS, MODELS, Setup
from benchmarks.round_swarm import measure_swarm
from benchmarks.round_timeline import CHAIN_WAITS, COMPUTING, TRANSFER
from protocol.update.config import PRESETS
from tests.rig.netns import lacking

LINKS = {"shaped": 20.0, "loopback": None}
CODECS = {name: PRESETS[name] for name in ("sparse", "dense")}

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
    ours_total = _sums(stages, TRANSFER + COMPUTING)
    case = {"link": f"{setup.megabits:g} Mbit/s" if setup.megabits else "loopback", "codec": codec}
    rows: dict[str, Row] = {
        f"A round of {MINERS} miners and {setup.size} parameters, in seconds": {
            "baseline": Spread.of(baseline),
            "ours, less chain waits": Spread.of(ours_total),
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


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    flags.add_argument("--codecs", nargs="+", choices=CODECS, default=list(CODECS))
    flags.add_argument("--model", choices=MODELS, help="25M, or 1M with --quick")
    args = flags.parse_args()
    if "shaped" in args.links and (reason := lacking(("ip", "tc", "unshare"))):
        print(f"Shaped links are left out: that {reason}.", file=sys.stderr)
        args.links.remove("shaped")
        if not args.links:
            raise SystemExit("Nothing is left to measure; install that, or pass --links loopback.")
    cache = report.Cache("round", args.fresh)
    size, rounds = ("1M", 1) if args.quick else ("25M", 5)
    tables: defaultdict[str, list[Row]] = defaultdict(list)
    for link in args.links:
        for codec in args.codecs:
            setup = Setup(args.model or size, LINKS[link], rounds)
            for title, row in _rows(cache, setup, codec).items():
                tables[title].append(row)
    report.publish("round", tables, args)


if __name__ == "__main__":
    main()
