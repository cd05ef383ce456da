"""Whether a run is making progress. A countdown or a rate means something only while it is."""

from typing import Literal

from pydantic import BaseModel

from node.monitor.observer import settled_round
from node.system.backend import PRIVATE_NETWORK
from protocol.run import Run
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock

STALLED_ROUNDS = 2
"""One skipped round is routine: its work goes into the next."""

_NOBODY_TRAINS = "It goes on when a member trains; if one does, the host's log says what is wrong."
_SOMEBODY_IS_MISSING = (
    "A round needs a coordinator and a miner; a coordinator's log says which was missing."
)


class RunState(BaseModel):
    name: Literal["live", "checking", "waiting", "stalled", "stopped", "disconnected", "ended"]
    text: str = ""

    @property
    def has_countdown(self) -> bool:
        return self.name in ("live", "checking", "stalled")


def is_private(run: Run) -> bool:
    return run.network == PRIVATE_NETWORK


def seconds_of(run: Run, clock: Clock, number: int, since: int) -> float:
    """How long the work of that round took. `since` is the round of the seal before it."""
    return clock.times.seconds_between(run.boundary(since), run.boundary(number))


def run_state(run: Run, clock: Clock, view: ChainView, *, at_rest: bool = False) -> RunState:
    """`at_rest` is true if nothing runs it, and we read it from its home's disk."""
    head, times = view.head.round, clock.times
    settled = settled_round(run, view)
    after = f"after round {head}" if head else "before its first round"
    if run.is_over(settled + 1):
        return RunState(name="ended", text=f"The run ended {after}.")
    source = "host" if is_private(run) else "chain"
    if times.is_unanswered:
        text = f"The {source} does not answer. This is the run as it was {after}."
        return RunState(name="disconnected", text=text)
    if is_private(run) and at_rest:
        return RunState(
            name="stopped", text=f"The run stopped {after}. `node host` goes on with it."
        )
    if is_private(run) and all(map(view.is_validator, view.commitments)):
        text = (
            f"The run waits for {'a' if head else 'its first'} member. On the host, "
            "`node invite NAME` prints an invitation for one."
        )
        return RunState(name="waiting", text=text)
    if is_private(run) and times.has_halted:
        text = f"The run stands still {after}: its host has stopped, or its log says why."
        return RunState(name="stopped", text=text)
    if at_rest or times.has_halted:
        text = f"The run stopped {after}: its chain stands still at block {clock.block:,}."
        return RunState(name="stopped", text=text)
    if (skipped := settled - head) >= STALLED_ROUNDS:
        text = (f"The run has stalled {after}: {skipped} rounds in a row were skipped. ") + (
            _NOBODY_TRAINS if is_private(run) else _SOMEBODY_IS_MISSING
        )
        return RunState(name="stalled", text=text)
    return RunState(name="live" if times.is_moving else "checking")
