"""What this peer did in its last rounds, for its operator. Nothing is decided by it."""

import asyncio
import math
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from protocol.base import stored
from protocol.state.clock import Clock

LEAST_KEPT = 128


class Phase(BaseModel):
    name: str
    block: int
    seconds: float
    """Since the round's first phase began."""


class Entry(BaseModel):
    round: int
    phases: list[Phase] = []
    sealed: bool = False
    state_digest: str | None = None
    bytes_sent: int = 0
    bytes_received: int = 0
    outer_steps: float = 0.0
    tokens: int = 0
    """Trained for this round, as is the mean `loss`."""
    loss: float | None = None


class _Entries(BaseModel):
    version: Literal[1] = 1
    entries: list[Entry]


class Journal:
    def __init__(self, path: Path, clock: Clock, kept: int = LEAST_KEPT) -> None:
        self._kept = max(kept, LEAST_KEPT)
        self.phase = "starting"
        self.current = Entry(round=0)
        self.entries = read_journal(path)
        self._path = path
        self._clock = clock
        self._began = 0.0

    def open(self, round: int) -> None:
        """Bytes that moved since the last round closed count for this one."""
        self.current.round = round
        self.current.phases = []

    def show(self, phase: str) -> None:
        """What we do outside of a round's timeline."""
        self.phase = phase

    def enter(self, phase: str) -> None:
        now = asyncio.get_running_loop().time()
        if not self.current.phases:
            self._began = now
        self.phase = phase
        self.current.phases.append(
            Phase(name=phase, block=self._clock.block, seconds=now - self._began)
        )

    def count_bytes(self, *, sent: int, received: int) -> None:
        self.current.bytes_sent += sent
        self.current.bytes_received += received

    def note_training(self, tokens: int, loss: float | None) -> None:
        self.current.tokens = tokens
        self.current.loss = loss if loss is not None and math.isfinite(loss) else None

    def close(self, state_digest: str | None) -> None:
        """With the round's new state, or None if we applied no seal for it."""
        self.current.sealed, self.current.state_digest = state_digest is not None, state_digest
        earlier = [entry for entry in self.entries if entry.round < self.current.round]
        self.entries = [*earlier, self.current][-self._kept :]
        self.current = Entry(round=self.current.round + 1)
        with suppress(OSError):  # a full disk is reported where it matters
            stored.save(_Entries(entries=self.entries), self._path, durable=False)


def read_journal(path: Path) -> list[Entry]:
    saved = stored.load(_Entries, path)
    return saved.entries if saved else []
