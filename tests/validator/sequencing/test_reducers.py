"""Who reduces how much of a fragment, and who is waited for."""

from collections import Counter
from types import SimpleNamespace

import pytest

from protocol.base.interfaces import Neuron
from protocol.messages.records import Mark
from protocol.sync.sync import Part, parts_of
from protocol.update.layout import Layout
from protocol.update.sizes import MIN_PART_VALUES
from tests.protocol.runs import address, run_of
from validator.history import History
from validator.sequencing.planning import Heard, Planner

TIP = Mark(digest="0" * 64, hotkey=address("first"))


def shares_reduced(bandwidths, syncs=1, size=2**26):
    """By a miner's place, or None for the coordinator: its share of the values."""
    offers = {address(str(place)): offer for place, offer in enumerate(bandwidths)}
    view = SimpleNamespace(block=100, neurons={key: Neuron(0, key, 0, 0, False) for key in offers})
    layout, reduced = Layout({"weights": (size // 256, 256)}), Counter()
    planner = Planner(run_of(), TIP.hotkey, layout, view, offers.get, History, ())
    for hotkey in offers:
        planner.hear(hotkey, 0, True)
    planner.seat_newcomers()
    for sync in range(syncs):
        for span, reducer in parts_of(planner.plan(sync, TIP, "1" * 64), planner.roster, layout):
            reduced[planner.roster.places.get(reducer)] += span.size / size / syncs
    return pytest.approx(dict(reduced), abs=0.01)


async def test_parts_are_shared_by_bandwidth():
    assert shares_reduced([100, 300, 0, 200]) == {0: 1 / 6, 1: 3 / 6, 3: 2 / 6}


async def test_a_boast_draws_at_most_four_times_the_median():
    assert shares_reduced([100, 100, 1e6]) == {0: 1 / 6, 1: 1 / 6, 2: 4 / 6}


async def test_with_no_open_port_the_coordinator_reduces():
    assert shares_reduced([0, 0]) == {None: 1}


async def test_everyone_gets_a_turn_when_there_are_few_parts():
    shares = shares_reduced([100] * 12, syncs=6, size=4 * MIN_PART_VALUES)
    assert shares == dict.fromkeys(range(12), 1 / 12)


async def test_a_takeover_counts_on_those_who_spoke_lately_until_they_speak_again():
    gone, lately = offers = {address("gone"): 1, address("lately"): 1}
    view = SimpleNamespace(block=100, neurons={key: Neuron(0, key, 0, 0, False) for key in offers})
    planner = Planner(run_of(), TIP.hotkey, Layout({"w": (8, 8)}), view, offers.get, History, ())
    planner.heard = {gone: Heard(0, True, 1.0), lately: Heard(0, True, 9.0)}
    planner.seat_newcomers()
    tip = TIP.model_copy(update={"number": 20})
    planner.assume_caught_up(tip, since=5.0)
    assert planner.with_work(tip) == [lately]
    planner.hear(lately, 0, True)
    assert planner.with_work(tip) == []


async def test_a_sole_reducer_that_merges_only_itself_rests_and_the_others_do_not():
    liar, *others = offers = {address(str(place)): 1 for place in range(4)}
    view = SimpleNamespace(block=100, neurons={key: Neuron(0, key, 0, 0, False) for key in offers})
    layout = Layout({"weights": (256, 256)})
    planner = Planner(run_of(), TIP.hotkey, layout, view, offers.get, History, ())
    for hotkey in offers:
        planner.hear(hotkey, 0, True)
    planner.seat_newcomers()
    plan, parts = planner.plan(0, TIP, "1" * 64), [Part(layout.whole, liar)]
    entry = SimpleNamespace(members=lambda: [liar], outcomes=[SimpleNamespace(part=0, members={0})])
    planner.note(SimpleNamespace(plan=plan, roster=planner.roster, parts=parts), entry)
    plan = planner.plan(1, TIP, "1" * 64)
    assert planner.roster.hotkeys(plan.reducers) == others
    assert planner.roster.hotkeys(plan.expected) == [liar, *others]


async def test_a_member_that_has_missed_is_not_waited_for_again_while_it_is_behind():
    quick, slow = offers = {address("quick"): 1, address("slow"): 1}
    view = SimpleNamespace(block=100, neurons={key: Neuron(0, key, 0, 0, False) for key in offers})
    planner = Planner(run_of(), TIP.hotkey, Layout({"w": (8, 8)}), view, offers.get, History, ())
    tip = TIP.model_copy(update={"number": 20})

    def awaited(sync, slow_is_at):
        planner.hear(quick, 20, True)
        planner.hear(slow, slow_is_at, True)
        planner.seat_newcomers()
        return set(planner.roster.hotkeys(planner.plan(sync, tip, "1" * 64).expected))

    assert awaited(0, slow_is_at=18) == {quick, slow}
    planner._as_member[slow].miss(0)
    assert awaited(1, slow_is_at=20) == awaited(99, slow_is_at=18) == {quick}
    assert awaited(99, slow_is_at=19) == {quick, slow}
