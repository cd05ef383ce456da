"""What votes cost: an outer step's time, with real processes on shaped links.

Either side has three validators. In the baseline only one of them coordinates, so nobody votes.
"""

import sys
from dataclasses import replace
from functools import partial

from benchmarks import report
from benchmarks.round_setup import Setup
from benchmarks.round_swarm import measure_swarm
from tests.rig.netns import lacking

VALIDATORS = 3


def main() -> None:
    args = report.parser(__doc__).parse_args()
    if reason := lacking(("ip", "tc", "unshare")):
        print(f"Nothing is measured: shaping links {reason}.", file=sys.stderr)
        report.publish("voting", {}, args)
        return
    cache = report.Cache("voting", args.fresh)
    plain = Setup("1M" if args.quick else "25M", round_seconds=60, validators=VALIDATORS)
    without, voted = (
        cache.get(each, partial(measure_swarm, each))["seconds"]
        for each in (plain, replace(plain, coordinators=VALIDATORS))
    )
    row = {"without votes": without, "with votes": voted, "ratio": voted / without}
    title = f"An outer step, at 20 Mbit/s and {plain.size} parameters, in seconds"
    report.publish("voting", {title: [row]}, args)


if __name__ == "__main__":
    main()
