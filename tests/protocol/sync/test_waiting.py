"""How long a sync waits, on a virtual clock."""

import pytest

from protocol.base.tasks import Signal
from protocol.sync.waiting import wait_for_most
from tests.simulation.virtual import VirtualLoop

NEVER = 10**6


def waited(arrivals, failures=(), unexpected=()):
    """Each argument has the seconds at which some members do so."""

    async def wait():
        changed, arrived, failed = Signal(), set(), set()
        expected = {(kind, n) for kind in (0, 1) for n in range(len((arrivals, failures)[kind]))}
        for kind, times in enumerate((arrivals, failures, unexpected)):
            for number, time in enumerate(times):
                loop.call_at(time, (failed if kind == 1 else arrived).add, (kind, number))
                loop.call_at(time + 1e-4, changed.notify)
        limits = {"since": 0, "least_grace": 2, "slack": 0.5, "patience": 100}
        await wait_for_most(changed, expected, arrived, failed, **limits)
        return round(loop.time(), 2)

    loop = VirtualLoop(0)
    try:
        return loop.run_until_complete(wait())
    finally:
        loop.close()


def test_it_ends_when_all_have_come_or_failed():
    assert waited([8, 10, 11]) == 11
    assert waited([8, 10], failures=[12]) == 12
    assert waited([], failures=[3]) == 3
    assert waited([]) == 0


@pytest.mark.parametrize(("majority", "end"), [(1, 3), (10, 15), (40, 60), (80, 100)])
def test_a_straggler_gets_a_grace_that_follows_the_majoritys_time(majority, end):
    assert waited([majority, majority, NEVER]) == end


def test_no_minority_shortens_the_wait():
    assert waited([0.1, 0.1, 40, 50, 55]) == 55
    assert waited([0.1, 40, 50], unexpected=[0.1] * 5) == 50


def test_with_no_majority_it_ends_at_its_patience():
    assert waited([1, NEVER, NEVER]) == 100
