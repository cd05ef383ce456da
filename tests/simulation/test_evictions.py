"""The chain deletes an evicted or swapped hotkey's commitment, and with it any anchor."""

import pytest

from protocol.commitments import Commitment, find_head
from protocol.messages import Anchor
from tests.simulation import invariants
from tests.simulation.world import simulate


async def evict(world, node):
    """Somebody takes its UID, and it stops. It has a new UID when this returns."""
    world.add(f"after-{node.name}", replace=node.uid)
    await world.reach(world.block + 15)
    assert "deregistered" in str(node.error)
    node.error, node.uid = None, world.ledger.register(node.address, stake=1e4, permit=True)
    await world.reach(world.ledger.head)


@pytest.mark.parametrize("disk", ["kept", "lost"])
def test_the_run_goes_on_from_its_true_head_when_its_one_coordinator_is_evicted(disk):
    async def story(world):
        coordinator, fresh = world.validators[0], world.add("fresh")
        for node in (coordinator, *world.miners):
            node.start()
        await world.finish_round(2)
        await evict(world, coordinator)
        assert find_head(world.run, world.ledger.commitments(world.block)).round == 0
        if disk == "lost":
            coordinator.wipe()
        fresh.start()
        await world.finish_round(3)
        assert fresh.peer.state.applied.round == 2
        coordinator.start()
        await world.finish_round(5)
        assert fresh.address in world.seal(5).members
        invariants.one_chain_of_seals(world)

    simulate(story, validators=1, miners=2)


def test_a_head_that_one_miner_makes_up_is_denied_by_the_others_before_a_newcomer_believes_it():
    async def story(world):
        coordinator, liar, fresh = world.validators[0], world.add("liar"), world.add("fresh")
        for node in (coordinator, *world.miners):
            node.start()
        await world.finish_round(1)
        await evict(world, coordinator)
        await world.finish_round(2)
        ghost = Anchor(round=2, digest="f" * 64)
        claim = Commitment(peer_id="Peer", multiaddrs=(), repo=None, head=ghost)
        world.ledger.submit_commitment(liar.address, claim.encode(world.run))
        await world.reach(world.ledger.head + 1)
        fresh.start()
        heads = set()
        while world.block < world.run.boundary(5):
            await world.reach(world.block + 1)
            heads |= {node.peer.view.head for node in (fresh, *world.miners)}
        assert ghost not in heads and fresh.peer.state.applied.round == 1

    simulate(story, validators=1, miners=2)


def test_a_miners_pay_follows_its_hotkey_swap():
    async def story(world):
        miner = world.miners[0]
        world.start_all()
        await world.finish_round(3)
        before = world.report(3).shares[miner.uid]
        world.swap_hotkey(miner, "swapped")
        await world.finish_round(4)
        assert world.statuses(4)[miner.name] == "NOT_ALIVE"
        assert world.report(4).shares[miner.uid] > 0.7 * before

    simulate(story, validators=1, miners=2)
