"""Faults as data, and the round that plays them."""

from dataclasses import dataclass
from signal import SIGCONT, SIGKILL, Signals

from tests.rig.checks import Outcome, await_verdicts, conclude
from tests.rig.swarm import Swarm

MINER_PHASES = ("contribute", "seal", "reducing", "announced", "apply", "train")
BEFORE_THE_ANCHOR = ("manifests", "merge", "close", "anchoring")
AFTER_THE_ANCHOR = ("anchored", "judge", "wait")


@dataclass(frozen=True)
class Fault:
    """The node gets the signal as it enters the phase: SIGKILL, or SIGSTOP."""

    who: str
    phase: str
    what: Signals
    blocks: int | None = None
    """It is restarted, or thawed, this long after the boundary. By default that is only once the
    others have ended the round without it, and published their verdicts."""


def play(swarm: Swarm, *faults: Fault) -> Outcome:
    """The next round that all begin in good health, with these faults, up to everyone's return."""

    def arm(round):
        for fault in faults:
            swarm[fault.who].may_end = fault.what is SIGKILL
            swarm[fault.who].order(round=round.number, phase=fault.phase, signal=fault.what)

    round = swarm.next_round(arm)
    for fault in faults:
        swarm[fault.who].disturb(round.boundary)
        _await_strike(swarm, fault)
    for fault in faults:
        if fault.blocks:
            swarm.reach(round.boundary + fault.blocks)
        elif swarm.settle(round):
            await_verdicts(swarm, round.number)
        if fault.what is SIGKILL:
            swarm.start(swarm[fault.who])
        else:
            swarm[fault.who].process.signal_family(SIGCONT)
    return conclude(swarm, round)


def _await_strike(swarm: Swarm, fault: Fault) -> None:
    process = swarm[fault.who].process
    if fault.what is SIGKILL:
        swarm.wait(lambda: process.exit_code == -SIGKILL, f"{fault} to strike")
        swarm.wait(lambda: not process.family(), f"{fault.who}'s p2pd to end with it")
    else:
        swarm.wait(lambda: process.is_frozen, f"{fault} to strike")
