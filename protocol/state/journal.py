"""What this peer did in its last rounds, for its operator. Nothing is decided by it."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from protocol.base import stored

KEPT_ENTRIES = 128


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
    tokens: int = 0
    """Trained for this round, as is the mean `loss`."""
    loss: float | None = None


class _Entries(BaseModel):
    version: Literal[1] = 1
    entries: list[Entry]


class Journal:
    def __init__(self, path: Path) -> None:
        self.phase = "starting"
        self.current = Entry(round=0)
        self.entries = read_journal(path)
        self._path = path
        self._began = 0.0

    def open(self, round: int) -> None:
        """Bytes that moved since the last round closed count for this one."""
        self.current.round = round
        self.current.phases = []

    def enter(self, phase: str, block: int) -> None:
        now = asyncio.get_running_loop().time()
        if not self.current.phases:
            self._began = now
        self.phase = phase
        self.current.phases.append(Phase(name=phase, block=block, seconds=now - self._began))

    def close(self) -> None:
        earlier = [entry for entry in self.entries if entry.round < self.current.round]
        self.entries = [*earlier, self.current][-KEPT_ENTRIES:]
        self.current = Entry(round=self.current.round + 1)
        with suppress(OSError):  # a full disk is reported where it matters
            stored.save(_Entries(entries=self.entries), self._path, durable=False)


def read_journal(path: Path) -> list[Entry]:
    saved = stored.load(_Entries, path)
    return saved.entries if saved else []
