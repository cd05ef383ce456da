"""What one check found."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    WARN = "warn"
    """The node would run, but may earn less or put something at risk."""
    FAIL = "fail"
    SKIP = "skip"


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    text: str
    """Of a warning or a failure: the cause, and then the cure."""


def ok(check: str, text: str) -> Finding:
    return Finding(check, Level.OK, text)


def warn(check: str, text: str) -> Finding:
    return Finding(check, Level.WARN, text)


def fail(check: str, text: object) -> Finding:
    return Finding(check, Level.FAIL, str(text))


def skip(check: str, text: str) -> Finding:
    return Finding(check, Level.SKIP, text)
