import pytest

from protocol.base.errors import OperatorError
from protocol.spec import MAX_COORDINATORS, Deadlines, fit_deadlines


def test_fitted_deadlines_are_valid_for_any_round_and_any_number_of_coordinators():
    for blocks in range(21, 1500):
        for coordinators in range(1, MAX_COORDINATORS + 1):
            slots = fit_deadlines(blocks, coordinators).slots_in(blocks)
            assert slots >= min(coordinators, 1 if blocks < 37 else 2 if blocks < 54 else 3)


def test_the_default_deadlines_are_those_of_three_coordinators():
    assert fit_deadlines(500, 3) == Deadlines()


def test_a_round_too_short_for_a_slot_names_the_shortest():
    with pytest.raises(OperatorError, match="give it 21 or more"):
        fit_deadlines(20)
