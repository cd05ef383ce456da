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


class RunState(BaseModel):
    name: Literal["live", "checking", "stalled", "stopped", "disconnected", "ended"]
    text: str = ""

    @property
    def has_countdown(self) -> bool:
        return self.name in ("live", "checking", "stalled")


def run_state(run: Run, clock: Clock, view: ChainView) -> RunState:
    head, times = view.head.round, clock.times
    settled = settled_round(run, view)
    after = f"after round {head}" if head else "before its first round"
    if run.is_over(settled + 1):
        return RunState(name="ended", text=f"The run ended {after}.")
    source = "host" if run.network == PRIVATE_NETWORK else "chain"
    if times.is_unanswered:
        text = f"The {source} does not answer. This is the run as it was at block {clock.block:,}."
        return RunState(name="disconnected", text=text)
    if times.has_halted and source == "host":
        text = f"The run stands still {after}: its host has stopped, or waits for a miner."
        return RunState(name="stopped", text=text)
    if times.has_halted:
        text = f"The run stopped {after}: its chain stands still at block {clock.block:,}."
        return RunState(name="stopped", text=text)
    if (skipped := settled - head) >= STALLED_ROUNDS:
        text = (
            f"The run has stalled {after}: {skipped} rounds in a row were skipped. A round needs "
            "a coordinator and a miner; a coordinator's log says which was missing."
        )
        return RunState(name="stalled", text=text)
    return RunState(name="live" if times.is_moving else "checking")
