"""How long a sync waits for its stragglers. Reducers, coordinators and followers all go by this."""

import asyncio
from collections.abc import Container, Iterable, Mapping, Set
from contextlib import suppress
from statistics import median_low
from typing import TypeVar

from protocol.base.tasks import Signal

T = TypeVar("T")


def count_arrived(expected: Set[T], arrived: Container[T], failed: Set[T]) -> tuple[int, int]:
    """How many have come, and how many have or still may."""
    alive = [each for each in expected if each in arrived or each not in failed]
    return sum(each in arrived for each in alive), len(alive)


def last_to_come(came_at: Mapping[T, float], awaited: Iterable[T]) -> tuple[T, float] | None:
    """Who came last, or is still awaited, and how many seconds after half of those who came."""
    if not came_at:
        return None
    times = dict.fromkeys(awaited, asyncio.get_running_loop().time()) | dict(came_at)
    last = max(times, key=times.__getitem__)
    return last, times[last] - median_low(came_at.values())


async def wait_for_most(
    changed: Signal,
    expected: Set[T],
    arrived: Container[T],
    failed: Set[T],
    *,
    since: float,
    least_grace: float,
    slack: float,
    patience: float,
) -> None:
    """Returns when all have arrived or failed; or most have arrived, and a grace has passed; or
    after `patience` seconds.

    The grace is `slack` times as long as the majority took, counted from the loop's time `since`.
    So it fits any model and link, and no minority can shorten it or draw it out.
    """

    def has(share: float) -> bool:
        came, alive = count_arrived(expected, arrived, failed)
        return came == alive or came > share * alive

    with suppress(TimeoutError):
        async with asyncio.timeout(patience):
            await changed.wait_for(lambda: has(0.5))
            took = asyncio.get_running_loop().time() - since
            async with asyncio.timeout(max(slack * took, least_grace)):
                await changed.wait_for(lambda: has(1))
