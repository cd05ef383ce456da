"""Background work that ends with the transport."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[object]] = set()
        self._owner: asyncio.Task[object] | None = None
        self._failure: BaseException | None = None
        self._ended = False

    def start(self, work: Coroutine[object, object, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        if self._ended:
            task.cancel()
        return task

    @asynccontextmanager
    async def supervised(self) -> AsyncIterator[None]:
        """A task that fails interrupts this block, which raises the error. Leaving cancels all.

        Unlike a TaskGroup it wraps nothing in a group, so the block's own errors pass unchanged.
        """
        self._owner = owner = asyncio.current_task()
        try:
            yield
        except asyncio.CancelledError:
            if self._failure is None or owner is None or owner.uncancel() > 0:
                raise
        finally:
            self._ended = True
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
        if self._failure is not None:
            raise self._failure

    def _finished(self, task: asyncio.Task[object]) -> None:
        self._running.discard(task)
        if task.cancelled() or task.exception() is None or self._failure or self._ended:
            return
        self._failure = task.exception()
        if self._owner is not None:
            self._owner.cancel()
