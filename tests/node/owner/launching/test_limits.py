from dataclasses import replace

import pytest

from node.owner.launching.limits import check_limits
from protocol.base.errors import OperatorError
from protocol.base.interfaces import SubnetRules
from tests.protocol.runs import address, spec_of

FINNEY = SubnetRules(address("owner"), 12.0, 360, 3100, 100, 5000, commit_reveal=True)


@pytest.mark.parametrize(
    ("blocks", "rules", "changes", "complaint"),
    [
        (50, replace(FINNEY, weights_rate_limit=10), {}, "quota covers 7 anchors"),
        (99, FINNEY, {}, "only every 100 blocks"),
        (1394, FINNEY, {}, "may need 5002 blocks to earn"),
        (500, FINNEY, {"coordinators": [address("owner")]}, "coordinate with another hotkey"),
    ],
)
def test_a_spec_that_the_subnet_cannot_carry_is_refused(blocks, rules, changes, complaint):
    check_limits(spec_of(blocks_per_round=1393), rules)
    with pytest.raises(OperatorError, match=complaint):
        check_limits(spec_of(blocks_per_round=blocks, **changes), rules)
