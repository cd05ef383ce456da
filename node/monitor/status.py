"""What `/status` says of a node."""

from typing import Literal

from pydantic import BaseModel

from node.monitor.run_state import RunState
from protocol.messages import Status


class OwnVerdict(BaseModel):
    round: int
    status: Status
    reason: str
    tokens: int
    share: float


class Straggler(BaseModel):
    uid: int
    hotkey: str
    share_of_syncs: float
    """Those in which it came last."""
    seconds: float
    """By which it did so, on average."""
    share_of_time: float
    """Of all syncs' time, what was spent waiting for it."""


class Syncs(BaseModel):
    seconds: float
    """How far back the rates and the stragglers go."""
    outer_steps: float
    """Since the last seal."""
    seconds_per_outer_step: float | None
    sent_bytes_per_second: float
    received_bytes_per_second: float
    link_bytes_per_second: float
    """As `--bandwidth` states it."""
    stragglers: list[Straggler]
    """The worst first."""


class NodeStatus(BaseModel):
    """What is not known yet is None."""

    version: Literal[1] = 1
    name: str
    role: str
    url: str
    hotkey: str | None = None
    uid: int | None = None
    run: str | None = None
    repo: str | None = None
    """This node's own Hub repo."""
    phase: str = "starting"
    trouble: str | None = "it is starting"
    """Why the node is not ready; None if it is."""
    run_state: RunState | None = None

    round: int | None = None
    """The last round that this node applied."""
    state_digest: str | None = None
    head_round: int | None = None
    """The last round that the chain shows as sealed."""
    block: int | None = None
    block_seconds: float | None = None
    """As measured."""
    blocks_per_round: int | None = None
    next_round: int | None = None
    blocks_to_boundary: int | None = None

    verdicts: list[OwnVerdict] = []
    """Oldest first."""
    verdict_counts: dict[Status, int] = {}
    """Counted since this process started, like `bytes_sent` and `bytes_received`."""
    share: float | None = None
    members: int | None = None
    outer_steps: float | None = None
    """Of the last round that this node applied, as is `members`."""
    syncs: Syncs | None = None
    """None unless blocks come, like both rates of tokens."""
    steps: int | None = None
    """A miner's inner steps since this process started."""
    resting: bool | None = None
    """Whether a miner has taken all the steps that the run allows in this round."""
    tokens_per_second: float | None = None
    swarm_tokens_per_second: float | None = None
    loss: float | None = None
    """The mean over our own steps for the last round."""
    held_out_loss: float | None = None
    disputes: int = 0
    missed_checks: int = 0
    failed_replays: int = 0
    waiting_tokens: float | None = None
    unvested_tokens: float | None = None
    bytes_sent: int = 0
    bytes_received: int = 0
