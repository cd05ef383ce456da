"""The thread on which a miner trains, and the only way for anything else to get a word in."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 0.02


class TrainingThread(Protocol):
    def start(self, tend: Callable[[], None], step: Callable[[], bool]) -> None:
        """Call both in turn, again and again. `step` returns False when it had nothing to do."""

    async def between_steps(self, work: Callable[[], T]) -> T: ...

    async def failure(self) -> None:
        """Raises what a step raised, if one ever does."""

    def stop(self) -> None: ...


class BackgroundTrainingThread:
    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._failure: Future[None] = Future()
        self._failure.set_running_or_notify_cancel()
        self._stopped = False

    def start(self, tend: Callable[[], None], step: Callable[[], bool]) -> None:
        def turn() -> bool:
            tend()
            return step()

        threading.Thread(target=self._run, args=(turn,), name="training", daemon=True).start()

    async def between_steps(self, work: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._work.put((work, future))
        return await asyncio.wrap_future(future)

    async def failure(self) -> None:
        await asyncio.wrap_future(self._failure)

    def stop(self) -> None:
        self._stopped = True

    def _run(self, step: Callable[[], bool]) -> None:
        busy = True
        while not self._stopped:
            has_worked = self._do_work(0 if busy else _IDLE_SECONDS)
            busy = has_worked or (not self._failure.done() and self._step(step))

    def _do_work(self, wait_seconds: float) -> bool:
        """One piece of what was asked of us, if there is any."""
        try:
            work, future = self._work.get(timeout=wait_seconds)
        except queue.Empty:
            return False
        _settle(future, work)
        return True

    def _step(self, step: Callable[[], bool]) -> bool:
        try:
            return step()
        except Exception as error:  # noqa: BLE001  (`failure` raises it on the event loop)
            self._failure.set_exception(error)
            return False


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001  (whoever awaits the work gets it)
            future.set_exception(error)
