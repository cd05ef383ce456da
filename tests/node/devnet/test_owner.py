import pytest

from node.devnet.owner import fit_to_devnet
from node.devnet.server import Keys
from node.owner.launching.launch import revise
from node.owner.recipes.demo import demo_spec
from node.system.home import Home

OWN_DEADLINES = {"announce": 3, "collect": 3, "reduce": 4, "anchor": 3, "slot": 18}


@pytest.mark.parametrize(
    ("changes", "blocks", "seats"),
    [
        ({}, 53, 2),
        ({"blocks_per_round": 500}, 53, 2),
        ({"blocks_per_round": 600}, 600, 2),
        ({"blocks_per_round": 22, "deadlines": OWN_DEADLINES}, 22, 1),
    ],
)
def test_the_devnet_keeps_a_pace_that_the_owner_chose(tmp_path, changes, blocks, seats):
    fitted = fit_to_devnet(revise(demo_spec(), **changes), Keys(Home(tmp_path)))
    assert (fitted.blocks_per_round, len(fitted.coordinators)) == (blocks, seats)
