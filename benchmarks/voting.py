"""What votes cost: a round's time with real processes, and a voter's download at 64 seats.

Either side has three validators. In the baseline only one of them coordinates, so nobody votes.
"""

import sys
from dataclasses import asdict
from functools import partial
from typing import Any

from benchmarks import report
from benchmarks.round_setup import Setup
from benchmarks.round_swarm import measure_swarm
from benchmarks.traffic import MODELS, PARTS
from protocol.update.config import TUNED
from tests.rig.netns import lacking
from tests.simulation.world import SPEC, World, simulate

VALIDATORS = 3


def downloads(codec: str, miners: int) -> dict[str, int]:
    """In the simulation, the bytes that the sealer and the busiest other validator receive."""

    async def story(world: World) -> dict[str, int]:
        world.start_all()
        await world.finish_round(1)
        seal = world.seal(1)
        if seal is None or len(seal.roster) != miners:
            raise RuntimeError("the round did not merge every miner")
        received = {
            node.address: node.peer.journal.entries[0].bytes_received for node in world.validators
        }
        return {"sealer": received.pop(seal.hotkey), "other": max(received.values())}

    usual: dict[str, Any] = SPEC
    spec = {
        "model": usual["model"] | MODELS["2M"],
        "inner": usual["inner"] | {"optimizer": "adamw"},
        "update": asdict(TUNED[codec]) | {"parts": PARTS},
        "incentives": usual["incentives"] | {"audits": 0},
        "deadlines": {"announce": 4, "collect": 8, "reduce": 12, "anchor": 4, "slot": 40},
    }
    sizes = {"validators": VALIDATORS, "coordinators": VALIDATORS, "miners": miners}
    return simulate(story, spec=spec, step_blocks=40, **sizes)


def _bytes_row(cache: report.Cache, codec: str, miners: int) -> dict[str, Any]:
    voted = cache.get(["bytes", TUNED[codec], miners], partial(downloads, codec, miners))
    return {
        "codec": codec,
        "coordinator, MB": voted["sealer"] / 1e6,
        "voter, MB": voted["other"] / 1e6,
        "share": voted["other"] / voted["sealer"],
    }


def _time_row(cache: report.Cache, codec: str, size: str, rounds: int) -> dict[str, Any]:
    def seconds(coordinators: int) -> list[float]:
        setup = Setup(size, 20.0, rounds, VALIDATORS, coordinators)
        found = cache.get([setup, TUNED[codec]], partial(measure_swarm, setup, TUNED[codec]))
        return [sum(each["stages"].values()) for each in found]

    plain, voted = seconds(1), seconds(VALIDATORS)
    return {
        "codec": codec,
        "without votes": report.Spread.of(plain),
        "with votes": report.Spread.of(voted),
        "ratio": report.ratio(voted, plain),
    }


def main() -> None:
    flags = report.parser(__doc__)
    flags.add_argument("--only", choices=["bytes", "time"])
    args = flags.parse_args()
    cache, tables = report.Cache("voting", args.fresh), {}
    miners, size, rounds = (8, "1M", 1) if args.quick else (64, "25M", 3)
    if args.only != "time":
        rows = [_bytes_row(cache, codec, miners) for codec in TUNED]
        tables[f"Downloads in a round of {miners} miners and 2M parameters"] = rows
    if reason := lacking(("ip", "tc", "unshare")):
        print(f"Times are left out: that {reason}.", file=sys.stderr)
    elif args.only != "bytes":
        rows = [_time_row(cache, codec, size, rounds) for codec in TUNED]
        tables[f"Boundary to apply, at 20 Mbit/s and {size} parameters, in seconds"] = rows
    report.publish("voting", tables, args)


if __name__ == "__main__":
    main()
