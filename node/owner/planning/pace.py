"""How long an outer step takes on a fleet, and the round and the deadlines that suit it."""

import math
from collections.abc import Mapping

from node.owner.launching.limits import DEFAULT_RULES, longest_round
from node.owner.recipes.needs import BLOCK_SECONDS
from node.owner.recipes.traffic import Traffic, closing_outer_steps
from protocol.spec import Deadlines, RunSpec, fit_deadlines
from protocol.spec.deadlines import MOST_SLOTS
from protocol.update.config import UpdateConfig

GOODPUT = 0.8
"""The share of a link's rate that is payload, after headers and the gaps between transfers."""
ROUND_TRIP = 0.05
"""Seconds between two peers."""
HEADROOM = 2
"""A deadline is this many times its work."""
CATCH_UP_ROUNDS = 2
SHORTEST_ROUND = 25
LONGEST_ROUND = longest_round(DEFAULT_RULES)

# Seconds of one core, as benchmarks.round measures them.
_ARITHMETIC = 11e-9
"""For a parameter in an outer step: to round, reduce, decode and apply it."""
_STORING = 12e-9
"""For a parameter in a round: to copy, hash and write it and its momentum."""
_COPYING = 1e-9
"""For a parameter in an outer step: to take it from a GPU, and to move it there."""
_A_PART = 4e-3
"""To sign and serve a contribution and a result, and to fetch and verify one of each."""
_A_SYNC = 5e-3
_LEAST_SYNC = 0.1
"""A miner cuts its progress no more often."""
_TRIPS_A_SYNC = 3
"""For the record, the contributions and the results."""
_SHARE_OF_SYNCS = 0.1
_LEAST_BLOCKS = 2


def outer_step_seconds(
    update: UpdateConfig,
    parameters: int,
    miners: int,
    link: float,
    step_seconds: float,
    *,
    validators: int = 1,
    validator_link: float = math.inf,
    round_trip: float = ROUND_TRIP,
    round_seconds: float = math.inf,
) -> float:
    """The model of time, for miners that never rest. Links are in Mbit/s, each way.

    The link, the CPU and the trainer work side by side, so the slowest sets the pace. But one sync
    passes through all three in turn, and only two are open at a time. Once a round, syncs pause
    while the state is stored.
    """
    traffic, fragments = Traffic.of(update, parameters, miners, validators), update.fragments
    sending = max(
        transfer_seconds(traffic.busiest_up, link),
        transfer_seconds(traffic.validator_down, validator_link),
    )
    computing = parameters * _ARITHMETIC + fragments * (_A_SYNC + traffic.parts * _A_PART)
    working = fragments * max(update.steps_per_sync * step_seconds, _LEAST_SYNC)
    waiting = fragments * (step_seconds / 2 + _TRIPS_A_SYNC * round_trip)
    seconds = max(sending, computing, working, (sending + computing + waiting) / min(fragments, 2))
    return seconds / (1 - min(parameters * _STORING / round_seconds, 0.5))


def rebuilding_seconds(parameters: int, outer_steps: float) -> float:
    """For a replay to load a state on the host and follow so many outer steps, as a miner did."""
    return parameters * (_STORING + outer_steps * _ARITHMETIC)


def transfer_seconds(size: float, link: float) -> float:
    return 8 * size / (link * 1e6 * GOODPUT)


def steps_between_syncs(spec: RunSpec, parameters: int, step_seconds: float, on_cpu: bool) -> int:
    """So many that syncs take a tenth of the trainer's time at most. A CPU shares its cores with
    the arithmetic, and a GPU waits only for the copies and for Python's lock."""
    parts = Traffic.of(spec.update, parameters, spec.roster.seats).parts
    values = parameters / spec.update.fragments
    cost = _A_SYNC + (values * _ARITHMETIC + parts * _A_PART if on_cpu else values * _COPYING)
    return math.ceil(cost / (_SHARE_OF_SYNCS * step_seconds))


def catch_up_seconds(update: UpdateConfig, parameters: int, link: float, outer: float) -> float:
    """A newcomer fetches the state with what the results of each `outer` seconds leave it."""
    left = 1 - transfer_seconds(update.result_bytes(parameters), link) / outer
    return transfer_seconds(update.state_bytes(parameters), link) / left


def phase_blocks(spec: RunSpec, parameters: int, outer: float, speed: float) -> dict[str, int]:
    """What the phases of a coordinator's slot need, with headroom, when an outer step takes `outer`
    seconds and a card trains `speed` tokens a second. `seal` is what no deadline names."""
    storing, checked = (
        parameters * _STORING,
        spec.incentives.check_rows * spec.inner.sequence_length,
    )
    seconds = {
        "collect": closing_outer_steps(spec.update) * outer,
        "reduce": min(2 / spec.update.fragments, 1) * outer + storing,
        "seal": storing + checked / speed,
    }
    return {
        phase: max(math.ceil(HEADROOM * each / BLOCK_SECONDS), _LEAST_BLOCKS)
        for phase, each in seconds.items()
    }


def shortest_round(wanted: Mapping[str, int], stated: Mapping[str, int], seconds: float) -> int:
    """In blocks: one that lasts so long and holds a slot, as far as a subnet's rules allow."""
    lengths = range(max(math.ceil(seconds / BLOCK_SECONDS), SHORTEST_ROUND), LONGEST_ROUND)
    fitting = (e for e in lengths if holds(e, _divide(e, 1, wanted, stated), {**wanted, **stated}))
    return next(fitting, LONGEST_ROUND)


def choose_deadlines(
    blocks: int, wanted: Mapping[str, int], stated: Mapping[str, int]
) -> dict[str, int]:
    """With a slot for a second and a third coordinator, if the round has room for them."""
    for slots in range(MOST_SLOTS, 1, -1):
        if holds(blocks, deadlines := _divide(blocks, slots, wanted, stated), {**wanted, **stated}):
            return deadlines
    return _divide(blocks, 1, wanted, stated)


def holds(blocks: int, deadlines: Mapping[str, int], wanted: Mapping[str, int]) -> bool:
    seal = deadlines["slot"] - sum(deadlines[phase] for phase in ("collect", "reduce", "anchor"))
    given = {**deadlines, "seal": seal}
    ends = deadlines["announce"] + deadlines["slot"]
    return ends < blocks and all(given[phase] >= wanted[phase] for phase in wanted)


def _divide(
    blocks: int, slots: int, wanted: Mapping[str, int], stated: Mapping[str, int]
) -> dict[str, int]:
    """`fit_deadlines`, with each slot shared among the phases in proportion to their work."""
    even = fit_deadlines(blocks, slots)
    given = {"announce": even.announce, "anchor": even.anchor, **stated}
    given.setdefault("slot", even.slot - max(given["announce"] - even.announce, 0))
    free = {phase: each for phase, each in wanted.items() if phase not in stated}
    room = given["slot"] - sum(given.get(phase, 0) for phase in ("collect", "reduce", "anchor"))
    total = sum(free.values())
    least = 0 if room >= total else _LEAST_BLOCKS
    spare = max(room - least * len(free), 0)
    given |= {phase: least + spare * each // total for phase, each in free.items()}
    return {phase: given[phase] for phase in Deadlines.model_fields}
