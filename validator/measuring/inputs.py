"""What screening and audit look at. Bytes are read part by part, so nothing is whole in memory."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Contribution:
    hotkey: str
    tokens: int
    """Claimed, not proven."""
    payload: Callable[[int], bytes | memoryview]
    """One part's codec payload. Raises `InvalidError` if the part names somebody else."""


@dataclass(frozen=True)
class Claim:
    """The miner says that it trained on pages 0 to `pages` - 1 of this block."""

    block: int
    block_hash: str
    pages: int


@dataclass(frozen=True)
class Base:
    """The global state that a round's contributions started from."""

    round: int
    piece: Callable[[int], bytes]
    result: Callable[[int], bytes] | None
    """The reduced parts that led to this state; None at round 0, or if we do not hold them."""
