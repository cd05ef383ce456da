import pytest

from node.owner.launching.amend import rates_from
from protocol.base.errors import OperatorError
from protocol.messages import Amendment
from tests.protocol.runs import run_of, spec_of

SLOWER = {"inner": {"learning_rate": 0.003}}


def test_an_edited_rate_is_amended_shown_and_followed():
    run = run_of(version=2)
    assert rates_from(run, spec_of(version=2)).keys() == {"schedule"}
    run.amendments = [Amendment(from_round=5, **rates_from(run, spec_of(version=2, **SLOWER)))]
    assert "learning_rate 0.003" in run.amendments[0].describe()
    assert [run.rate_factor(number) for number in (4, 5)] == [1, 0.25]


@pytest.mark.parametrize(
    ("version", "edit", "key"),
    [(1, SLOWER, "inner.learning_rate"), (2, {"roster": {"seats": 3}}, "roster.seats")],
)
def test_an_edit_that_would_change_nothing_is_refused(version, edit, key):
    with pytest.raises(OperatorError, match=f"^{key} cannot be amended"):
        rates_from(run_of(version=version), spec_of(version=version, **edit))
