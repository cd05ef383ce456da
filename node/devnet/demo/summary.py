"""`summary.json`: what the validator published, beside what each peer says of itself."""

from typing import Literal

from pydantic import BaseModel


class PeerRound(BaseModel):
    kind: str
    name: str
    status: str
    reason: str
    state_digest: str | None
    bytes_sent: int
    bytes_received: int
    tokens: int


class RoundSummary(BaseModel):
    round: int
    block: int
    eval_loss: float | None
    peers: dict[int, PeerRound]


class Summary(BaseModel):
    version: Literal[1] = 1
    unigram_entropy: float
    rounds: list[RoundSummary] = []
    weights: dict[int, float] = {}
