import pytest

from node.owner.launching.edits import changes_from, describe_changes
from protocol.base.errors import OperatorError
from protocol.messages import Amendment
from tests.protocol.runs import run_of, spec_of


def amendment_from(run, **edits):
    return Amendment(from_round=5, **changes_from(run, spec_of(**edits))[0])


def test_an_edited_rate_and_seats_are_amended_shown_and_followed():
    run = run_of()
    amendment = amendment_from(run, inner={"learning_rate": 0.003}, roster={"seats": 3})
    assert describe_changes(run, amendment) == ["learning_rate: 0.012 -> 0.003", "seats: 64 -> 3"]
    run.amendments = [amendment]
    assert [run.rate_factor(number) for number in (4, 5)] == [1, 0.25]
    assert [run.spec_for(number).roster.seats for number in (4, 5)] == [64, 3]


def test_a_file_that_changes_nothing_is_refused():
    run = run_of()
    with pytest.raises(OperatorError, match="would change nothing"):
        describe_changes(run, amendment_from(run))


@pytest.mark.parametrize(
    ("edit", "key"), [({"inner": {"batch_size": 7}}, "inner.batch_size"), ({"seed": 99}, "seed")]
)
def test_an_edit_of_what_is_fixed_is_refused(edit, key):
    with pytest.raises(OperatorError, match=f"^{key} cannot be amended"):
        amendment_from(run_of(), **edit)


@pytest.mark.parametrize("limit", [9, None])
def test_the_limit_on_steps_is_fixed(limit):
    with pytest.raises(OperatorError, match=r"^max_steps_per_round cannot be amended"):
        amendment_from(run_of(max_steps_per_round=5), max_steps_per_round=limit)


def test_a_difference_that_a_launch_may_have_made_is_named():
    edited = spec_of(publish={"eval_pages": 3})
    assert changes_from(run_of(), edited)[1] == ["publish.eval_pages"]
