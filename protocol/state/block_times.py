"""Measures the chain's real pace, for status pages and estimates. No deadline depends on it."""

import asyncio
import math
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

MEASURED_READINGS = 64
KEPT_READINGS = 1024
LEAST_MEASURED_BLOCKS = 8
PATIENCE_BLOCKS = 20
LEAST_PATIENCE_SECONDS = 5.0


class _Step(NamedTuple):
    """Between two readings that differed."""

    to_block: int
    blocks: int
    seconds: float


class BlockTimes:
    """A busy chain makes its blocks later than it says, so their time is measured."""

    def __init__(self, nominal_seconds: float) -> None:
        self.block_seconds = self._nominal = nominal_seconds
        self._steps: deque[_Step] = deque(maxlen=KEPT_READINGS)
        self._block: int | None = None
        self._asked_at = math.inf
        self._answered_at = self._moved_at = -math.inf
        self._has_moved = False

    def ask(self) -> None:
        self._asked_at = min(self._asked_at, _now())

    def answer(self, block: int) -> None:
        now, had_halted = _now(), self.has_halted
        self._asked_at, self._answered_at = math.inf, now
        if self._block is None:
            self._block, self._moved_at = block, now
        elif block > self._block:
            blocks, seconds = block - self._block, now - self._moved_at
            # A halt says nothing of the pace, even if many blocks come at once after it.
            if not had_halted and seconds / blocks <= self._patience:
                self._steps.append(_Step(block, blocks, seconds))
                latest = islice(reversed(self._steps), MEASURED_READINGS)
                self.block_seconds = _pace(latest) or self._nominal
            self._block, self._moved_at, self._has_moved = block, now, True

    def seconds_between(self, first: int, last: int) -> float:
        """At the pace of those blocks, or else of the latest."""
        steps = (e for e in self._steps if first <= e.to_block - e.blocks and e.to_block <= last)
        return (last - first) * (_pace(steps) or self.block_seconds)

    @property
    def is_unanswered(self) -> bool:
        return _now() - self._asked_at > max(3 * self._nominal, LEAST_PATIENCE_SECONDS)

    @property
    def has_halted(self) -> bool:
        """The chain answers, and has long given the same block."""
        return self._answered_at - self._moved_at > self._patience

    @property
    def is_moving(self) -> bool:
        return self._has_moved and _now() - self._moved_at <= self._patience

    @property
    def _patience(self) -> float:
        seconds = max(self.block_seconds, self._nominal)
        return max(PATIENCE_BLOCKS * seconds, LEAST_PATIENCE_SECONDS)


def _pace(steps: Iterable[_Step]) -> float | None:
    kept = list(steps)
    blocks = sum(each.blocks for each in kept)
    return sum(each.seconds for each in kept) / blocks if blocks >= LEAST_MEASURED_BLOCKS else None


def _now() -> float:
    return asyncio.get_running_loop().time()
