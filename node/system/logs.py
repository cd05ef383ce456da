"""The log: a few plain lines a round, or JSON, on standard error."""

import json
import logging
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import TextIO

from node.system.redaction import redact, redact_json
from protocol.base.progress import INTERVAL_SECONDS, Step

OUR_PACKAGES = ("node", "validator", "protocol")
PROGRESS_LINE_SECONDS = 2.0
REPEAT_SECONDS = 60.0
MOST_REPEATS = 3
_REMEMBERED_LINES = 256


def set_up_logging(level: str = "info", *, as_json: bool = False) -> None:
    logging.basicConfig(
        handlers=[LogHandler(sys.stderr, as_json=as_json)], level=logging.WARNING, force=True
    )
    logging.captureWarnings(True)
    for name in OUR_PACKAGES:
        logging.getLogger(name).setLevel(level.upper())


def line_gap(seconds: float) -> float:
    """Between two lines of progress in a pipe, for a job that has lasted so long. A day's wait
    takes 1,300 lines."""
    return max(PROGRESS_LINE_SECONDS, seconds / 200)


def as_line(message: str, level: int = logging.INFO) -> str:
    """As the log would show it, whatever the log's level."""
    record = logging.LogRecord("node", level, "", 0, message, (), None)
    return (_json_formatter() or _PlainFormatter()).format(record)


def _json_formatter() -> logging.Formatter | None:
    formatters = (handler.formatter for handler in logging.getLogger().handlers)
    return next((each for each in formatters if isinstance(each, _JsonFormatter)), None)


def last_words(message: str) -> str:
    """The error with which the program ends, as a record of the log if that is JSON."""
    if _json_formatter():
        return as_line(message, logging.ERROR)
    # Further lines are indented, so that a file's name cannot pass for a second error.
    lines = (printable(line).removeprefix("  ") for line in redact(message).split("\n"))
    return "error: " + "\n  ".join(lines)


class LogHandler(logging.StreamHandler[TextIO]):
    """Shows progress as a bar in a terminal, and elsewhere as a line now and then."""

    def __init__(self, stream: TextIO, *, as_json: bool = False) -> None:
        from rich.console import Console  # too slow to import for `--help`
        from rich.progress import BarColumn, Progress, TextColumn

        super().__init__(stream)
        self.setFormatter(_JsonFormatter() if as_json else _PlainFormatter())
        self.addFilter(_RepeatLimit())
        self._bar = Progress(
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=Console(file=stream),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("")
        self._draws = self._bar.console.is_interactive and stream.isatty() and not as_json
        self._last_line = float("-inf")

    def emit(self, record: logging.LogRecord) -> None:
        step: Step | None = getattr(record, "progress", None)
        with suppress(OSError):  # the terminal has gone, which must not stop a transfer
            if step is None or step.done == step.total:
                self._bar.live.stop()
                super().emit(record)
            elif self._draws:
                text = printable(redact(record.getMessage()))
                self._bar.update(
                    self._task, completed=step.done, total=step.total, description=text
                )
                self._bar.start()
                self._bar.refresh()
                self._bar.console.show_cursor()  # the process may be killed with the bar up
            elif record.created - self._last_line >= line_gap(step.seconds) - INTERVAL_SECONDS:
                self._last_line = record.created
                super().emit(record)


class _RepeatLimit(logging.Filter):
    """A fault that lasts, such as having no descriptor left, must not drown the log or fill the
    disk. The same warning or error is shown a few times a minute, and counted."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[str, tuple[float, int]] = {}
        """For each line, when its minute began, and how often it has come since."""
        self._lock = threading.Lock()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        text = record.getMessage()
        with self._lock:
            began, count = self._seen.pop(text, (record.created, 0))
            if record.created - began >= REPEAT_SECONDS:
                if count > MOST_REPEATS:
                    record.msg, record.args = (
                        f"{text} (and {count - MOST_REPEATS:,} times unshown)",
                        (),
                    )
                began, count = record.created, 0
            self._seen[text] = began, count + 1
            if len(self._seen) > _REMEMBERED_LINES:
                del self._seen[next(iter(self._seen))]
        return count < MOST_REPEATS


class _PlainFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        """Further lines are indented, so that a peer's text cannot pass for a record."""
        return "\n    ".join(map(printable, redact(super().format(record)).split("\n")))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if step := getattr(record, "progress", None):
            line["progress"] = step._asdict()
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(redact_json(line))


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)
