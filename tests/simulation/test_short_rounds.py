"""Rounds of five minutes, within the real chain's default limits."""

import pytest

from protocol.spec import fit_deadlines
from tests.protocol.runs import address
from tests.simulation import invariants
from tests.simulation.world import simulate

FINNEY = {"tempo": 360, "commitment_quota": 3100, "weights_rate_limit": 100}
BLOCKS = 25


def short_rounds(coordinators):
    spec = {
        "blocks_per_round": BLOCKS,
        "deadlines": fit_deadlines(BLOCKS, coordinators).model_dump(),
        "coordinators": [address(f"v{n}") for n in range(coordinators)],
    }
    return {"spec": spec, "validators": coordinators, "rules": FINNEY}


@pytest.mark.parametrize("coordinators", [1, pytest.param(3, marks=pytest.mark.soak)])
def test_no_round_is_lost_and_no_write_refused_in_more_than_two_tempos(coordinators):
    rounds = 2 * FINNEY["tempo"] // BLOCKS + 2

    async def story(world):
        for node in world.validators:  # as long as a real peer id
            node.peer_id = node.address + "Peer"
            world.by_peer_id[node.peer_id] = node
        world.start_all()
        weights_set_at = set()
        for number in range(1, rounds + 1):
            await world.finish_round(number)
            assert invariants.chain_head(world).round == number
            weights_set_at.add(world.ledger.weights_set_at(0))
        assert not world.refused
        assert len(weights_set_at - {0}) >= rounds * BLOCKS // 110
        assert all(node.chain_requests < 0.2 * world.now for node in world.nodes.values())
        invariants.one_chain_of_seals(world)

    simulate(story, miners=1, **short_rounds(coordinators))


def test_a_coordinator_that_is_down_delays_only_its_own_turns():
    async def story(world):
        world.start_all()
        world.nodes["v1"].kill()
        await world.finish_round(4)
        sealed = [world.seal(number) for number in (1, 2, 3, 4)]
        sealers = [seal and world.by_address[seal.hotkey].name for seal in sealed]
        assert sealers == ["v0", None, "v2", "v0"]
        invariants.check_safety(world)

    simulate(story, miners=1, **short_rounds(3))


def test_a_new_miner_with_no_port_finds_the_coordinator_by_its_short_anchor():
    async def story(world):
        world.miners[0].inbound = False
        world.start_all()
        await world.finish_round(2)
        newcomer = world.add("newcomer", inbound=False)
        await world.reach(world.block + 3)
        newcomer.start()
        await world.finish_round(5)
        assert newcomer.address in world.seal(5).members

    simulate(story, miners=1, **short_rounds(1))
