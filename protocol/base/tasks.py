"""Running coroutines side by side, and waiting for a condition on the event loop's state.

Await `all_of`, `both` and `first_of` where they are called. Made into a task that is cancelled
before its first step, they would drop their coroutines without ever having started them.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")


async def all_of(*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Their results. The first failure cancels the rest, and is raised as it is."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def both(first: Coroutine[Any, Any, T], second: Coroutine[Any, Any, U]) -> tuple[T, U]:
    results: list[Any] = await all_of(first, second)
    return results[0], results[1]


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """The result or failure of the one that ends first. The rest are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(*tasks)


def in_background(what: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """For a task that nobody may await, whose failure would otherwise go unseen."""

    def report(task: asyncio.Task[T]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("%s has stopped for good; please report this bug", what, exc_info=error)

    task = asyncio.create_task(work)
    task.add_done_callback(report)
    return task


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Cancel them, and wait until they have cleaned up."""
    running = [task for task in tasks if task.cancel()]
    if running:
        await asyncio.wait(running)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # marks it as seen: only the first failure is worth reporting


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
