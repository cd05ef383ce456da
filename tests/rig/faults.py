"""Faults as data, and the round that plays them."""

from dataclasses import dataclass
from signal import SIGCONT, SIGKILL, Signals

from protocol.run import Round
from tests.rig.checks import Outcome, conclude
from tests.rig.swarm import Swarm

MINER_PHASES = ("contribute", "seal", "announced", "all-reduce", "anchor", "apply", "train")
BEFORE_THE_ANCHOR = ("manifests", "collect", "screen", "all-reduce", "anchor", "anchoring")
AFTER_THE_ANCHOR = ("anchored", "judge", "audit", "wait")


@dataclass(frozen=True)
class Fault:
    """The node gets the signal as it enters the phase: SIGKILL, or SIGSTOP."""

    who: str
    phase: str
    what: Signals
    blocks: int | None = None
    """It is restarted, or thawed, this long after the boundary. By default that is just after the
    first coordinator's slot, so that it has missed every deadline."""


def play(swarm: Swarm, *faults: Fault) -> Outcome:
    """The next round that all begin in good health, with these faults, up to everyone's return."""
    round = swarm.next_round()
    for fault in faults:
        node = swarm[fault.who]
        node.disturb(round.boundary)
        node.may_end = fault.what is SIGKILL
        node.order(round=round.number, phase=fault.phase, signal=fault.what)
    for fault in sorted(faults, key=lambda fault: _end(swarm, round, fault)):
        _see_through(swarm, round, fault)
    return conclude(swarm, round)


def _end(swarm: Swarm, round: Round, fault: Fault) -> int:
    return round.boundary + (fault.blocks or swarm.plan.announce + swarm.plan.slot + 1)


def _see_through(swarm: Swarm, round: Round, fault: Fault) -> None:
    node, process = swarm[fault.who], swarm[fault.who].process
    if fault.what is SIGKILL:
        swarm.wait(lambda: process.exit_code == -SIGKILL, f"{fault} to strike")
        swarm.wait(lambda: not process.family(), f"{node.name}'s p2pd to end with it")
        swarm.reach(_end(swarm, round, fault))
        swarm.start(node)
    else:
        swarm.wait(lambda: process.is_frozen, f"{fault} to strike")
        swarm.reach(_end(swarm, round, fault))
        process.signal_family(SIGCONT)
