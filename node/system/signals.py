"""Running a coroutine as the whole process, until it ends or a signal stops it."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

STOP_SECONDS = 8.0


class Stopped(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


def stop_on_signals() -> None:
    """For the time before a loop runs, or without one."""

    def stop(number: int, _: object) -> None:
        raise Stopped(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def run_until_stopped(main: Coroutine[Any, Any, T]) -> T:
    """Raises `Stopped` once `main` has cleaned up. Worker threads are not waited for."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(main)
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        if not received:
            received.append(number)
            loop.call_soon_threadsafe(task.cancel)
            _exit_after(STOP_SECONDS, 128 + number)

    # Not the loop's own handlers: the deadline must start even while the loop is held up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        return loop.run_until_complete(task)
    except asyncio.CancelledError:
        raise Stopped(received[0]) from None


def _exit_after(seconds: float, code: int) -> None:
    def give_up() -> None:
        log.warning("stopping took over %.0f s; leaving the last saved state as it is", seconds)
        os._exit(code)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
