"""The coordinator works on a round while it is still downloading it."""

from tests.simulation import invariants
from tests.simulation.world import SPEC, simulate


def test_most_parts_are_reduced_before_the_last_byte_and_none_twice():
    async def story(world):
        coordinator, reduced_in = world.validators[0], []
        world.start_all()
        await world.reach(world.run.boundary(1) - 2)
        peer, reduce = coordinator.peer, coordinator.peer.rule.reduce
        coordinator.bytes_a_second = 3e4
        peer.rule.reduce = lambda *args: (reduced_in.append(peer.journal.phase), reduce(*args))[1]
        await world.finish_round(1)
        assert len(world.seal(1).roster) == 4
        assert len(reduced_in) == 8
        assert reduced_in.count("collect") >= 4
        invariants.check_safety(world)

    model = SPEC["model"] | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
    simulate(story, validators=1, spec={"model": model})
