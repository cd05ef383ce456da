import pytest

from node.host.pace import default_round_seconds, fit_to_host
from node.owner.launching.launch import revise
from protocol.spec import RunSpec
from tests.protocol.clients.p2p.peers import ss58
from tests.rig.runs import MODEL

PLAIN = RunSpec(name="a", model=MODEL)
DEADLINES = {"announce": 4, "collect": 6, "reduce": 6, "anchor": 5, "slot": 20}
PLANNED = revise(PLAIN, blocks_per_round=25, deadlines=DEADLINES)


@pytest.mark.parametrize(
    ("spec", "parameters", "seconds"),
    [(PLAIN, 1e5, 10), (PLANNED, 1e5, 10), (PLAIN, 1.1e9, 450), (PLANNED, 1.1e9, 300)],
)
def test_a_round_suits_the_model_unless_it_was_planned(spec, parameters, seconds):
    assert default_round_seconds(spec, parameters) == seconds


@pytest.mark.parametrize(
    ("spec", "seconds", "blocks"),
    [
        (PLAIN, 10, 40),
        (PLAIN, 6000, 500),
        (PLANNED, 10, 25),
        (PLANNED, 300, 25),
        (PLANNED, 301, 40),
    ],
)
def test_blocks_last_from_a_quarter_of_a_second_to_twelve(spec, seconds, blocks):
    fitted = fit_to_host(spec, ss58(1), seconds)

    assert fitted.blocks_per_round == blocks
    assert fitted.deadlines.slots_in(blocks) == 1
    assert (fitted.version, fitted.repo, fitted.coordinators) == (3, "host/a", (ss58(1),))
