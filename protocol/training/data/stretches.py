"""Lists of a deck's rows, as stretches of positions: each has its start, and the end beyond it."""

from bisect import bisect_right
from collections.abc import Iterable

Stretch = tuple[int, int]
Stretches = tuple[Stretch, ...]


def count(stretches: Iterable[Stretch]) -> int:
    return sum(end - start for start, end in stretches)


def joined(stretches: Iterable[Stretch]) -> Stretches:
    """In the same order, without empty ones, and with those that touch as one."""
    result: list[Stretch] = []
    for start, end in stretches:
        if result and result[-1][0] <= start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        elif start < end:
            result.append((start, end))
    return tuple(result)


def taken(stretches: Iterable[Stretch], rows: int, *, after: int = 0) -> Stretches:
    """So many rows from the front, or as many as there are."""
    result = []
    for start, end in stretches:
        result.append((start + max(after, 0), min(end, start + after + rows)))
        after -= end - start
    return tuple((start, end) for start, end in result if start < end)


def without(stretches: Iterable[Stretch], removed: Iterable[Stretch]) -> Stretches:
    """What is left, in the same order."""
    holes = joined(sorted(removed))
    ends, left = [end for _, end in holes], []
    for first, end in stretches:
        start, place = first, bisect_right(ends, first)
        while place < len(holes) and holes[place][0] < end:
            left.append((start, holes[place][0]))
            start, place = ends[place], place + 1
        left.append((start, end))
    return joined(left)


def between(ordered: Stretches, low: int, high: int) -> Stretches:
    """Of stretches in rising order, the part from `low` up to `high`."""
    first = bisect_right(ordered, low, key=lambda stretch: stretch[1])
    last = bisect_right(ordered, high - 1, key=lambda stretch: stretch[0])
    return joined((max(start, low), min(end, high)) for start, end in ordered[first:last])
