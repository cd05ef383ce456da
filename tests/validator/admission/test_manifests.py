from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from validator.admission import assign_reducers


def test_parts_are_shared_by_bandwidth():
    assert Counter(assign_reducers([100, 300, 0, 200], 60, round=1)) == {0: 10, 1: 30, 3: 20}


def test_a_boast_draws_at_most_four_times_the_median():
    assert Counter(assign_reducers([100, 100, 1e6], 60, round=1)) == {0: 10, 1: 10, 2: 40}


def test_with_no_open_port_the_coordinator_reduces():
    assert assign_reducers([0, 0], 2, round=1) == (None, None)


def test_everyone_gets_a_turn_when_there_are_few_parts():
    turns = Counter(place for n in range(6) for place in assign_reducers([100] * 12, 4, round=n))
    assert turns == dict.fromkeys(range(12), 2)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=20), st.integers(1, 64), st.integers(0, 99))
def test_every_part_goes_to_a_member_that_offered(bandwidths, parts, round):
    places = assign_reducers(bandwidths, parts, round)
    assert len(places) == parts
    assert all(bandwidths[p] > 0 for p in places) if any(bandwidths) else set(places) == {None}
