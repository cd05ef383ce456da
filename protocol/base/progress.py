"""What a command is doing, and the progress of a long job, as log records. The log's handler
decides how they look."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

log = logging.getLogger(__name__)

QUIET_SECONDS = 3.0
"""A job that ends sooner than this logs no progress."""
INTERVAL_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class Activity:
    what: str | Callable[[], str | None]
    """A function gives the words anew each time, from another thread; None if there are none."""
    began: float

    @property
    def is_live(self) -> bool:
        return callable(self.what)

    def describe(self) -> str | None:
        return self.what() if callable(self.what) else self.what


_activities: list[Activity] = []


@contextmanager
def doing(what: str | Callable[[], str | None]) -> Iterator[None]:
    """Names what is being loaded, fetched or waited for. A command says so if it takes long."""
    _activities.append(activity := Activity(what, time.monotonic()))
    try:
        yield
    finally:
        _activities.remove(activity)


def current_activity() -> Activity | None:
    """The one that began last."""
    return next(iter(_activities[-1:]), None)


class Step(NamedTuple):
    """The `progress` attribute of each record."""

    what: str
    done: int
    total: int
    seconds: float


class Progress:
    def __init__(
        self,
        what: str,
        total: int,
        unit: str = "bytes",
        done: int = 0,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._what, self.total, self._unit = what, total, unit
        self._first = self._done = done
        self._now = now
        self._began = now()
        self._due = QUIET_SECONDS

    def reach(self, done: int) -> None:
        if done > self._done:
            self.add(done - self._done)

    def add(self, amount: int) -> None:
        self._done += amount
        seconds = self._now() - self._began
        has_spoken = self._due > QUIET_SECONDS
        if seconds >= self._due or (has_spoken and self._done == self.total):
            self._due = seconds + INTERVAL_SECONDS
            step = Step(self._what, self._done, max(self.total, self._done), seconds)
            log.info("%s: %s", self._what, self._describe(step), extra={"progress": step})

    def _describe(self, step: Step) -> str:
        if self._unit != "bytes":
            return f"{step.done:,} of {step.total:,} {self._unit}"
        rate = (step.done - self._first) / step.seconds
        return f"{step.done / 1e6:,.1f} of {step.total / 1e6:,.1f} MB, {rate / 1e6:,.1f} MB/s"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
