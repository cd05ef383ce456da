"""No command is silent for long: when nothing has been printed, a thread says what it is doing.

What it says is the innermost `protocol.base.progress.doing`. In a terminal that is one line, which
the next output erases. In a pipe or a file it is a line every two seconds, and ever fewer once the
same thing has lasted for minutes, so that a night's wait does not fill a log. It goes to standard
error, and never into the middle of another line.
"""

import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast

from node.system.logs import as_line, line_gap, printable
from protocol.base.progress import Activity, current_activity, duration

TERMINAL_SECONDS = 1.0
_TICK_SECONDS = 0.2
_ERASE = "\r\x1b[K"
_LOADING = "loading libraries"

_hushed = threading.Event()


def hush() -> None:
    """For a node whose log is to have only warnings."""
    _hushed.set()


class Heartbeat:
    def __init__(
        self, stream: TextIO, now: Callable[[], float] = time.monotonic, age: float = 0.0
    ) -> None:
        self._stream = stream
        self._now = now
        self._is_terminal = stream.isatty()
        self._lock = threading.RLock()
        self._began = self._spoke = now() - age
        self._is_in_line = self._is_drawn = False

    def write(self, stream: TextIO, text: str) -> int:
        """For everybody else's output."""
        with self._lock:
            if text:
                self.erase()
            written = stream.write(text)
            if text:
                self._spoke, self._is_in_line = self._now(), not text.endswith("\n")
            return written

    def erase(self) -> None:
        with self._lock, suppress(OSError):
            if self._is_drawn:
                self._is_drawn = False
                self._put(_ERASE)

    def beat(self, activity: Activity | None, is_importing: Callable[[], bool]) -> None:
        now = self._now()
        age = now - (activity.began if activity else self._began)
        if now - self._spoke < (TERMINAL_SECONDS if self._is_terminal else line_gap(age)):
            return
        what = _LOADING if is_importing() else activity.describe() if activity else None
        if not what:
            self.erase()
            return
        text = what if activity and activity.is_live else f"{what} ({duration(age)})"
        line = text if self._is_terminal else as_line(text)
        with self._lock, suppress(OSError):  # the terminal has gone, which must not stop the work
            if self._is_terminal and not self._is_in_line:
                self._put(_ERASE + printable(line)[: shutil.get_terminal_size().columns - 1])
                self._is_drawn = True
            elif not self._is_in_line:
                self._put(f"{line}\n")
            self._spoke = now

    def _put(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()


class _Watched:
    """Stands in for a standard stream."""

    def __init__(self, stream: TextIO, heartbeat: Heartbeat) -> None:
        self._stream, self._heartbeat = stream, heartbeat

    def write(self, text: str) -> int:
        return self._heartbeat.write(self._stream, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def beating() -> Iterator[None]:
    streams, has_ended = (sys.stdout, sys.stderr), threading.Event()
    heartbeat = Heartbeat(sys.stderr, age=time.process_time())  # the program's own imports

    def beat() -> None:
        while not has_ended.wait(_TICK_SECONDS):
            if not _hushed.is_set():
                heartbeat.beat(current_activity(), _is_importing)

    sys.stdout, sys.stderr = (cast(TextIO, _Watched(each, heartbeat)) for each in streams)
    (thread := threading.Thread(target=beat, name="heartbeat", daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        heartbeat.erase()
        sys.stdout, sys.stderr = streams


def _is_importing() -> bool:
    """Commands import torch and transformers wherever they first need them, which takes seconds."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(
        frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        for stack in stacks
        for frame, _ in stack
    )
