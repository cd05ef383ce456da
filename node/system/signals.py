"""How the process ends: stopping cleanly on a signal, and an exit code for each kind of error."""

import asyncio
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from node.system.redaction import redact
from protocol.base.errors import InvalidError, OperatorError, UnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

EXIT_OPERATOR = 1
EXIT_BUG = 70
EXIT_UNAVAILABLE = 75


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


def run_program(program: Callable[[], object]) -> NoReturn:
    """Ends the process without waiting for threads, which may be deep in a step or a download."""
    stop_on_signals()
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
        return _fail(f"{error}; check the path, its permissions and the free space", EXIT_OPERATOR)
    except Exception:  # noqa: BLE001  (a bug: say so loudly, and do not hang on a thread)
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
        return _fail("this is a bug in swarm-node; please report it with the lines above", EXIT_BUG)
    return 0


def _fail(message: str, code: int) -> int:
    print(f"error: {redact(message)}", file=sys.stderr)
    return code
