"""Waiting for a condition on state that one event loop owns."""

import asyncio
from collections.abc import Callable


class Signal:
    """Like `asyncio.Condition` without the lock, so that plain functions can notify."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()
