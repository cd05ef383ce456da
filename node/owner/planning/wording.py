"""Amounts as people type and read them."""

import re

from rich.filesize import decimal as size

from protocol.base.errors import OperatorError

__all__ = ["check_range", "count", "duration", "memory", "parse_count", "size"]

MAX_COUNT = 1e15
_SUFFIXES = {"T": 1e12, "B": 1e9, "G": 1e9, "M": 1e6, "K": 1e3, "": 1}
_COUNT = re.compile(r"((?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?(?:E[+-]?\d+)?) ?([TBGMK]?)")


def parse_count(text: str, flag: str) -> float:
    if match := _COUNT.fullmatch(text.strip().upper()):
        number, suffix = match.groups()
        # In 1,500B the comma may be a decimal one.
        ambiguous = suffix and "," in number
        value = float(number.replace(",", "")) * _SUFFIXES[suffix]
        if 1 <= value <= MAX_COUNT and not ambiguous:
            return value
    raise OperatorError(
        f"{flag} {text[:40]!r} should be a number from 1 to {MAX_COUNT:g}, "
        "as in 100e9, 100B or 1.5T"
    )


def check_range(flag: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise OperatorError(f"{flag} is {value}; choose a value from {low:,} to {high:,.0f}")


def count(number: float) -> str:
    rounded = float(f"{number:.3g}")
    for suffix in "TBM":
        if rounded >= _SUFFIXES[suffix]:
            return f"{rounded / _SUFFIXES[suffix]:g}{suffix}"
    return f"{number:,.0f}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def memory(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
