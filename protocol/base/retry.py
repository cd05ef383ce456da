"""Asking the chain and the Hub again, with back-off, and without holding up a round."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.tasks import Signal

log = logging.getLogger(__name__)

T = TypeVar("T")

LONGEST_BACKOFF_BLOCKS = 16
LONGEST_RETRY_AFTER = 3600.0
JOB_ATTEMPTS = 8


async def retry(
    what: str, attempt: Callable[[], Awaitable[T]], block_seconds: float, attempts: int | None
) -> T:
    """Try until it works, or raise the last of `attempts` failures."""
    failures = 0
    while True:
        try:
            return await attempt()
        except UnavailableError as error:
            failures += 1
            if failures == attempts:
                raise
            blocks = min(2.0 ** (min(failures, 16) - 2), LONGEST_BACKOFF_BLOCKS)
            pause = max(blocks * block_seconds, min(error.retry_after or 0, LONGEST_RETRY_AFTER))
            log.warning("could not %s: %s; trying again in %.1f s", what, error, pause)
        await asyncio.sleep(pause)


class BackgroundJob:
    """Runs one job in the background whenever it is asked to, one run at a time.

    The job reads what is current when it runs, so any number of requests need only one run.
    """

    def __init__(self, what: str, job: Callable[[], Awaitable[None]], block_seconds: float) -> None:
        self._what = what
        self._job = job
        self._block_seconds = block_seconds
        self._wanted = self._running = False
        self._changed = Signal()

    def request(self) -> None:
        self._wanted = True
        self._changed.notify()

    async def idle(self) -> None:
        await self._changed.wait_for(lambda: not self._wanted and not self._running)

    async def run(self) -> None:
        while True:
            await self._changed.wait_for(lambda: self._wanted)
            self._running = True
            try:
                await retry(self._what, self._attempt, self._block_seconds, JOB_ATTEMPTS)
            except (UnavailableError, InvalidError, OSError) as error:
                log.error("could not %s: %s; the next round will try again", self._what, error)
            self._running = False
            self._changed.notify()

    async def _attempt(self) -> None:
        self._wanted = False
        await self._job()
