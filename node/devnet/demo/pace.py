"""Longer blocks on a crowded machine, where nodes would otherwise miss every deadline."""

import asyncio
from collections.abc import Callable

LEAST_CORE_SHARE = 0.3
LONGEST_STRETCH = 8


class Pace:
    """Holds each block until the miners have had their share of a core for the length of one."""

    def __init__(self, cpu_seconds: Callable[[], float], block_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds
        self._block_seconds = block_seconds
        self._last = cpu_seconds()

    async def __call__(self) -> None:
        due = self._last + LEAST_CORE_SHARE * self._block_seconds
        for _ in range(8 * (LONGEST_STRETCH - 1)):
            if self._cpu_seconds() >= due:
                break
            await asyncio.sleep(self._block_seconds / 8)
        self._last = self._cpu_seconds()
