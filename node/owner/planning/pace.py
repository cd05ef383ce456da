"""How long a round's phases take on a fleet's links, and the shortest round that holds them."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from node.owner.launching.limits import DEFAULT_RULES, longest_round
from node.owner.planning.fleet import Fleet, transfer_seconds
from node.owner.recipes.needs import BLOCK_SECONDS, Needs
from protocol.spec import RunSpec, fit_deadlines
from protocol.training.memory import ModelSize

HEADROOM = 2
"""A deadline is this many times its work. Peers turn to other holders after half of `reduce`."""
SHORTEST_ROUND = 25
LONGEST_ROUND = longest_round(DEFAULT_RULES)
FINALITY_BLOCKS = 4
"""From sending an anchor to seeing it finalized."""

# Seconds of one core for each parameter, from the codec benchmark in docs/performance.md.
_ENCODE = 10e-9
_OUTER_STEP = 10e-9
_REDUCE_ONE = 2.5e-9
_COORDINATOR_CORES = 8
_LEAST_BLOCKS = 2


@dataclass(frozen=True)
class Phases:
    """Seconds of work from a boundary to the result, with every seat taken and no fault."""

    announce: float
    collect: float
    seal: float
    reduce: float
    reducers_have_all: float
    """The first part of `reduce`, in which reducers pull their parts from the members."""

    @classmethod
    def of(cls, spec: RunSpec, size: ModelSize, fleet: Fleet) -> Self:
        needs, count = Needs.of(spec, size), size.parameters
        sending = transfer_seconds(needs.contribution_bytes, fleet.link)
        collecting = transfer_seconds(needs.coordinator_download_bytes, fleet.validator_link)
        screening = spec.incentives.check_rows * spec.inner.sequence_length
        reducing = count * _REDUCE_ONE * spec.roster.seats / _COORDINATOR_CORES
        stepping = count * _OUTER_STEP
        return cls(
            announce=count * _ENCODE,
            collect=max(sending, collecting),
            seal=screening / fleet.speed(spec, size) + reducing + stepping,
            reduce=max(transfer_seconds(needs.download_bytes, fleet.link), stepping),
            reducers_have_all=sending,
        )

    @property
    def until_applied(self) -> float:
        """Miners train on meanwhile, from weights that lack the other miners' last round."""
        work = self.announce + self.collect + self.seal + self.reduce
        return work + FINALITY_BLOCKS * BLOCK_SECONDS

    def with_headroom(self) -> dict[str, int]:
        """In blocks. A reducer waits for a member for only a quarter of `reduce`."""
        seconds = {
            "announce": self.announce,
            "collect": self.collect,
            "seal": self.seal,
            "reduce": max(self.reduce, 2 * self.reducers_have_all),
        }
        return {
            phase: max(math.ceil(HEADROOM * each / BLOCK_SECONDS), _LEAST_BLOCKS)
            for phase, each in seconds.items()
        }


def shortest_round(phases: Phases, stated: Mapping[str, int], least: float) -> int:
    """In blocks: at least `least`, unless that is more than a subnet's default rules allow."""
    wanted = phases.with_headroom() | dict(stated)
    lengths = range(max(math.ceil(least), SHORTEST_ROUND), LONGEST_ROUND)
    found = bisect_left(
        lengths, True, key=lambda blocks: _holds(blocks, _divide(blocks, 1, wanted, stated), wanted)
    )
    return lengths[found] if found < len(lengths) else LONGEST_ROUND


def choose_deadlines(blocks: int, phases: Phases, stated: Mapping[str, int]) -> dict[str, int]:
    """With a slot for a second and a third coordinator, if the round has room for them."""
    wanted = phases.with_headroom() | dict(stated)
    for slots in (3, 2):
        if _holds(blocks, deadlines := _divide(blocks, slots, wanted, stated), wanted):
            return deadlines
    return _divide(blocks, 1, wanted, stated)


def has_headroom(spec: RunSpec, phases: Phases) -> bool:
    return _holds(spec.blocks_per_round, spec.deadlines.model_dump(), phases.with_headroom())


def _divide(
    blocks: int, slots: int, wanted: Mapping[str, int], stated: Mapping[str, int]
) -> dict[str, int]:
    """`fit_deadlines`, with each slot shared among the phases in proportion to their work."""
    even = fit_deadlines(blocks, slots)
    announce = stated.get("announce", max(even.announce, min(wanted["announce"], blocks // 4)))
    slot = stated.get("slot", even.slot - max(announce - even.announce, 0))
    anchor = stated.get("anchor", even.anchor)
    free = [phase for phase in ("collect", "seal", "reduce") if phase not in stated]
    room = slot - anchor - stated.get("collect", 0) - stated.get("reduce", 0)
    spare, total = room - _LEAST_BLOCKS * len(free), sum(wanted[phase] for phase in free)
    shares = {phase: room * wanted[phase] // total for phase in free}
    if min(shares.values()) < _LEAST_BLOCKS:
        shares = {phase: _LEAST_BLOCKS + max(spare, 0) * wanted[phase] // total for phase in free}
    shares |= stated
    return {
        "announce": announce,
        "collect": shares["collect"],
        "reduce": shares["reduce"],
        "slot": slot,
        "anchor": anchor,
    }


def _holds(blocks: int, deadlines: Mapping[str, int], wanted: Mapping[str, int]) -> bool:
    seal = deadlines["slot"] - sum(deadlines[phase] for phase in ("collect", "reduce", "anchor"))
    given = {**deadlines, "seal": seal}
    ends = deadlines["announce"] + deadlines["slot"]
    return ends < blocks and all(given[phase] >= wanted[phase] for phase in wanted)
