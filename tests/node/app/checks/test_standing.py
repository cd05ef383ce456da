import pytest

from node.app.checks.findings import ok, warn
from node.app.checks.standing import check_registration
from node.system.settings import RoleName
from protocol.base.interfaces import Neuron
from tests.protocol.runs import address, run_of


@pytest.mark.parametrize(("stake", "kind"), [(0.0, warn), (5000.0, ok)])
def test_a_coordinator_with_no_stake_is_warned_of_eviction(stake, kind):
    me = address("first")
    neurons = {me: Neuron(3, me, 0, stake, True)}
    found = check_registration(run_of(), neurons, me, RoleName.VALIDATOR, 1)
    assert found.level == kind("", "").level
