"""When a clock's readings were made, for people to read. No deadline depends on it."""

import asyncio
import math
from collections import deque

MEASURED_READINGS = 64
LEAST_MEASURED_BLOCKS = 8
PATIENCE_BLOCKS = 20
LEAST_PATIENCE_SECONDS = 5.0


class BlockTimes:
    """A busy chain makes its blocks later than it says, so their time is measured."""

    def __init__(self, nominal_seconds: float) -> None:
        self._nominal = nominal_seconds
        self._steps: deque[tuple[int, float]] = deque(maxlen=MEASURED_READINGS)
        """The blocks and the seconds between two readings that differed."""
        self._block: int | None = None
        self._asked_at = math.inf
        self._answered_at = self._moved_at = -math.inf
        self._has_moved = False

    def ask(self) -> None:
        self._asked_at = min(self._asked_at, _now())

    def answer(self, block: int) -> None:
        now = _now()
        self._asked_at, self._answered_at = math.inf, now
        if self._block is None:
            self._block, self._moved_at = block, now
        elif block > self._block:
            blocks, seconds = block - self._block, now - self._moved_at
            if seconds / blocks <= self._patience:  # a halt says nothing of the pace
                self._steps.append((blocks, seconds))
            self._block, self._moved_at, self._has_moved = block, now, True

    @property
    def block_seconds(self) -> float:
        blocks = sum(count for count, _ in self._steps)
        if blocks < LEAST_MEASURED_BLOCKS:
            return self._nominal
        return sum(seconds for _, seconds in self._steps) / blocks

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


def _now() -> float:
    return asyncio.get_running_loop().time()
