"""Two reducers that wait for each other's results must still get each other's contributions."""

from protocol.swarm import fetching
from tests.simulation.world import BLOCK_SECONDS, simulate


def test_waiting_for_results_does_not_take_the_streams_that_contributions_need(monkeypatch):
    monkeypatch.setattr(fetching, "STREAMS_A_PEER", 1)  # As with four parts for each reducer.

    async def story(world):
        world.start_all()
        await world.finish_round(1)
        return {name: now for round, node, name, now in world.trace if (round, node) == (1, "m0")}

    began = simulate(story, miners=2, validators=1, spec={"update": {"parts": 2}})
    assert began["anchor"] - began["all-reduce"] < BLOCK_SECONDS / 2
