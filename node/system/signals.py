"""How the process ends: stopping cleanly on a signal, and an exit code for each kind of error."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, TypeVar

from node.system.logs import last_words
from node.system.redaction import redact
from protocol.base.errors import (
    InvalidError,
    OperatorError,
    UnavailableError,
    disk_trouble,
    is_exhaustion,
)
from protocol.base.progress import doing

log = logging.getLogger(__name__)

T = TypeVar("T")

EXIT_OPERATOR = 1
EXIT_BUG = 70
EXIT_UNAVAILABLE = 75


STOP_SECONDS = 8.0
"""How long a stop may take, not counting the time spent saving."""
SAVE_SECONDS = 280.0
"""How long saving may take. A miner finishes its step, and writes up to twice the model's size."""
_TICK_SECONDS = 0.1

_saving = threading.Event()
_USUAL_THRESHOLDS = gc.get_threshold()


class Stopped(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


def stop_on_signals() -> None:
    """Makes SIGINT and SIGTERM raise `Stopped`, for code that runs outside an event loop."""

    def stop(number: int, _: object) -> None:
        raise Stopped(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def run_until_stopped(main: Coroutine[Any, Any, T]) -> T:
    """Raises `Stopped` once `main` has cleaned up. Worker threads are not waited for."""
    # A full collection of all that torch and transformers import holds every thread for 0.4 s.
    gc.freeze()
    gc.set_threshold(*_USUAL_THRESHOLDS)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.set_exception_handler(_report_for_loop)
    task = loop.create_task(main)
    received: list[int] = []
    stopping = ExitStack()

    def stop(number: int, _: object) -> None:
        if not received:
            received.append(number)
            stopping.enter_context(doing("stopping"))
            loop.call_soon_threadsafe(task.cancel)
            threading.Thread(target=_exit_if_stuck, args=(128 + number,), daemon=True).start()

    # Not the loop's own handlers: the deadline must start even while the loop is held up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        with stopping:
            return loop.run_until_complete(task)
    except asyncio.CancelledError:
        raise Stopped(received[0]) from None


def _report_for_loop(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio gives a traceback for every connection that it cannot accept."""
    error = context.get("exception")
    if isinstance(error, OSError) and is_exhaustion(error):
        log.error("cannot take connections: %s", disk_trouble(error))
    else:
        loop.default_exception_handler(context)


@contextmanager
def time_to_save() -> Iterator[None]:
    """A stop waits much longer for this block than for anything else."""
    _saving.set()
    try:
        yield
    finally:
        _saving.clear()


def _exit_if_stuck(code: int) -> None:
    began = last = time.monotonic()
    stopping, saving, has_told = 0.0, 0.0, False
    while stopping < STOP_SECONDS and saving < SAVE_SECONDS:
        time.sleep(_TICK_SECONDS)
        now = time.monotonic()
        saving += now - last if _saving.is_set() else 0
        stopping, last = now - began - saving, now
        if saving > STOP_SECONDS / 4 and not has_told:
            log.info("saving our state before we stop; this may take up to %.0f s", SAVE_SECONDS)
            has_told = True
    log.warning("stopping took over %.0f s; leaving the last saved state as it is", last - began)
    os._exit(code)


def run_program(program: Callable[[], object]) -> NoReturn:
    """Ends the process without waiting for threads, which may be deep in a step or a download."""
    stop_on_signals()
    # Full collections find nothing while torch and transformers load, and take an eighth of that.
    gc.set_threshold(*_USUAL_THRESHOLDS[:2], 1000)
    code = _exit_code(program)
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, ValueError):
            code = code or EXIT_OPERATOR
    os._exit(code)


def _exit_code(program: Callable[[], object]) -> int:
    try:
        program()
    except SystemExit as exit:
        return exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except Stopped as stop:
        return stop.exit_code
    except (OperatorError, InvalidError) as error:
        return _fail(str(error), EXIT_OPERATOR)
    except UnavailableError as error:
        return _fail(f"{error}; try again later", EXIT_UNAVAILABLE)
    except OSError as error:
        if is_exhaustion(error):
            return _fail(disk_trouble(error), EXIT_OPERATOR)
        return _fail(f"{error}; check the path, its permissions and the free space", EXIT_OPERATOR)
    except Exception:  # noqa: BLE001  (a bug: say so loudly, and do not hang on a thread)
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
        return _fail("this is a bug in swarm-node; please report it with the lines above", EXIT_BUG)
    return 0


def _fail(message: str, code: int) -> int:
    print(last_words(message), file=sys.stderr)
    return code
