"""Joining late, and repairing oneself."""

import logging

import pytest

from protocol.messages import anchor_of
from tests.simulation import invariants
from tests.simulation.world import simulate


def received(node):
    journal = node.peer.journal
    return sum(entry.bytes_received for entry in (*journal.entries, journal.current))


def state_bytes(node):
    rule = node.peer.rule
    return sum(map(rule.piece_length, range(rule.layout.parts)))


async def late_joiner(world, rounds):
    for node in (*world.validators, *world.miners[1:]):
        node.start()
    await world.finish_round(rounds)
    return world.miners[0]


def test_a_newcomer_loads_the_hubs_checkpoint_and_replays_the_rest(caplog):
    caplog.set_level(logging.INFO)

    async def story(world):
        late = await late_joiner(world, 3)
        caplog.clear()
        late.start()
        await world.finish_round(5)
        assert "checkpoint of round 2" in caplog.text
        assert received(late) < state_bytes(late)
        invariants.check_recovery(world, 5)

    simulate(story, miners=3, validators=1)


@pytest.mark.parametrize("trouble", ["hub down", "hub lies"])
def test_a_newcomer_gets_the_state_from_peers_when_the_hub_fails(trouble):
    async def story(world):
        late = await late_joiner(world, 2)
        world.when(late, 2, "opened", lambda: late.faults.update([trouble]))
        late.start()
        await world.reach(world.run.boundary(3) + 30)
        assert late.has(trouble)
        assert received(late) > state_bytes(late)
        assert late.peer.state.applied.round == 3
        invariants.check_safety(world)

    simulate(story, miners=3, validators=1)


def test_a_stale_peer_replays_updates_rather_than_download_the_state():
    async def story(world):
        stale = world.miners[0]
        world.start_all()
        await world.finish_round(1)
        stale.kill()
        await world.finish_round(4)
        stale.faults.update(["hub down"])
        stale.start()
        await world.reach(world.block + 12)
        assert stale.peer.state.applied.round >= 4
        assert received(stale) < state_bytes(stale)
        invariants.check_safety(world)

    simulate(story, miners=3, validators=1)


def test_a_download_that_takes_longer_than_a_round_still_ends():
    async def story(world):
        late = await late_joiner(world, 1)
        world.when(late, 1, "opened", lambda: late.faults.update(["hub down"]))
        # Each piece takes most of a round, one at a time, and its holders then move on.
        late.bytes_a_second = 32_768 / (30 * 12)
        began = world.block
        late.start()
        await world.reach(began + 1)
        await world.ticked.wait_for(lambda: late.peer.state.recent or world.block > began + 600)
        assert world.block - began > 2 * world.run.spec.blocks_per_round
        assert late.peer.state.recent
        await world.finish_round(world.run.round_at(world.block) + 1)
        assert anchor_of(late.peer.state.head) == invariants.chain_head(world)
        invariants.check_safety(world)

    simulate(story, miners=3, validators=1, spec={"publish": {"eval_pages": 0}})


@pytest.mark.parametrize("name", ["m0", "v0"])
def test_a_running_peer_whose_state_rots_repairs_itself(name, caplog):
    async def story(world):
        node = world.nodes[name]
        world.start_all()
        await world.finish_round(1)
        piece = node.folder / "blobs" / node.peer.state.head.message.pieces[1]
        piece.write_bytes(b"\0" + piece.read_bytes()[1:])
        await world.finish_round(3)
        assert world.statuses(2)["m1"] == "SUCCESS"
        invariants.check_safety(world)
        invariants.check_recovery(world, 3)

    simulate(story, miners=3)
    assert "is corrupt or gone" in caplog.text


@pytest.mark.parametrize("order", [1, -1])
def test_peers_start_in_any_order(order):
    async def story(world):
        for node in list(world.nodes.values())[::order]:
            node.start()
            await world.reach(world.block + 12)
        await world.finish_round(2)
        invariants.check_recovery(world, 2)

    simulate(story, miners=2)
