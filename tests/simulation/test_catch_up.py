"""Joining late, and repairing oneself."""

import asyncio
import logging

import pytest

from protocol.base.errors import NotFoundError
from protocol.swarm.requests import Kind, Request
from tests.simulation import invariants
from tests.simulation.network import SimTransport
from tests.simulation.services import SimHub
from tests.simulation.world import BLOCK_SECONDS, SPEC, simulate

PACKET = 4096


def received(node):
    journal = node.peer.journal
    return sum(entry.bytes_received for entry in (*journal.entries, journal.current))


def state_bytes(node):
    rule = node.peer.rule
    return sum(map(rule.piece_length, range(len(rule.layout.pieces))))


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
        await world.finish_round(4)
        assert "checkpoint of round 2" in caplog.text
        assert late.peer.state.applied.round == 4 and received(late) < state_bytes(late)
        await world.finish_round(5)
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
        await world.finish_round(3)
        stale.faults.update(["hub down"])
        stale.start()
        await world.reach(world.block + 12)
        assert stale.peer.state.applied.round >= 3
        assert received(stale) < state_bytes(stale)
        invariants.check_safety(world)

    simulate(story, miners=3, validators=1)


@pytest.fixture
def thin_links(monkeypatch):
    """Every reply, and the Hub's checkpoint, takes its turn on the caller's link."""
    from_hub = SimHub.download

    async def from_peer(transport, length):
        for _ in range(0, length, PACKET):
            async with transport._link:
                await asyncio.sleep(min(length, PACKET) / transport.node.bytes_a_second)
            length -= PACKET

    async def download(hub, repo, commit, path, to, limit):
        await from_hub(hub, repo, commit, path, to, limit)
        if path.endswith(".safetensors"):
            await from_peer(hub.node.process.transport, to.stat().st_size)

    monkeypatch.setattr(SimTransport, "_download", from_peer)
    monkeypatch.setattr(SimHub, "download", download)


async def rounds_to_be_merged(world, node):
    """From its start, until a record names its work."""

    def is_merged():
        entries = world.validators[0].peer.log.entries
        return any(node.address in each.members() for each in entries)

    began, length = world.block, world.run.spec.blocks_per_round
    node.start()
    while not is_merged() and world.block < began + 12 * length:
        await world.reach(world.block + 1)
    return (world.block - began) / length


def simulate_on_links(story, download_rounds, checkpoint_every=4):
    """Each link carries the state in so many rounds, and sets the syncs' pace."""

    async def begin(world):
        for node in (*world.validators, *world.miners[1:]):
            node.start()
        await world.reach(world.run.start_block)
        seconds = download_rounds * world.run.spec.blocks_per_round * BLOCK_SECONDS
        for node in world.nodes.values():
            node.bytes_a_second = state_bytes(world.validators[0]) / seconds
        found = await story(world)
        await world.finish_round(world.run.round_at(world.block + 1))
        invariants.check_safety(world)
        return found

    # Wider contributions load the links of two reducers about as those of a large roster are.
    spec = {
        "model": SPEC["model"] | {"hidden_size": 64, "intermediate_size": 128},
        "inner": SPEC["inner"] | {"optimizer": "adamw"},
        "update": {"fragments": 2, "parts": 32, "bits": 4},
        "deadlines": {"announce": 4, "collect": 14, "reduce": 14, "anchor": 4, "slot": 40},
        "publish": SPEC["publish"] | {"checkpoint_every": checkpoint_every},
    }
    options = {"validators": 1, "coordinators": 1, "miners": 3, "step_blocks": 1}
    return simulate(begin, spec=spec, **options)


@pytest.mark.parametrize(
    ("download_rounds", "checkpoint_every", "offset", "most"),
    [
        (0.5, 4, 30, 2),
        pytest.param(1, 4, 30, 4, marks=pytest.mark.soak),
        pytest.param(3, 4, 20, 8, marks=pytest.mark.soak),
    ],
)
def test_a_newcomer_on_the_others_link_catches_up_while_syncs_flow(
    thin_links, download_rounds, checkpoint_every, offset, most
):
    async def story(world):
        await world.reach(world.run.boundary(1) + offset)
        rounds = await rounds_to_be_merged(world, world.miners[0])
        seals = [world.seal(number) for number in range(1, world.run.round_at(world.block))]
        assert all(len(seal.roster) == 2 and seal.outer_steps >= 2 for seal in seals)
        return rounds

    assert download_rounds < simulate_on_links(story, download_rounds, checkpoint_every) <= most


def test_a_killed_miner_catches_up_while_syncs_flow(thin_links):
    async def story(world):
        node = world.miners[1]
        world.miners[0].start()
        await world.reach(world.run.boundary(1) - 10)
        node.kill()
        await world.reach(world.run.boundary(1) + 30)
        return await rounds_to_be_merged(world, node)

    assert simulate_on_links(story, 0.5) <= 2


def test_restarted_peers_still_serve_the_results_that_a_stale_one_needs():
    async def story(world):
        stale = world.miners[0]
        world.start_all()
        await world.finish_round(1)
        stale.kill()
        await world.reach(world.run.boundary(2) + 30)
        for node in (*world.validators, world.miners[1]):
            node.kill()
            node.start()
        await world.reach(world.run.boundary(3) + 30)
        stale.faults.update(["hub down"])
        stale.start()
        await world.reach(world.block + 10)
        assert stale.peer.state.applied.round == 3
        assert received(stale) < state_bytes(stale)

    simulate(story, miners=2, validators=1)


def test_a_follower_whose_missed_results_are_lost_goes_on_from_the_next_seal():
    async def story(world):
        late = await late_joiner(world, 1)
        await world.reach(world.run.boundary(2) + 35)
        lost = [each for entry in world.miners[1].peer.log.entries[:2] for each in entry.blobs]
        for node in (*world.validators, world.miners[1]):
            for digest in lost:
                node.peer.store.remove(digest)
        late.start()
        await world.finish_round(4)
        assert late.address not in world.seal(3).members
        invariants.check_safety(world)
        invariants.check_recovery(world, 4)

    simulate(story, miners=2, validators=1, step_blocks=8)


def test_disks_and_logs_stop_growing_while_no_round_is_sealed():
    async def story(world):
        def held():
            logs = (node.peer.log for node in world.nodes.values())
            return [sum(len(entry.outcomes) for entry in log.entries) for log in logs]

        (validator,) = world.validators
        world.start_all()
        await world.reach(world.run.start_block)
        anchor = validator.peer.committer.anchor
        validator.peer.committer.anchor = lambda *_: asyncio.sleep(0)
        await world.finish_round(5)
        early, files = held(), len(list(validator.folder.glob("blobs/*")))
        await world.finish_round(7)
        assert held() == early and min(early) > 0
        assert len(list(validator.folder.glob("blobs/*"))) < files + 12
        validator.peer.committer.anchor = anchor
        await world.finish_round(9)
        assert world.seal(8).turn == 1 and world.seal(9).outer_steps > 1
        invariants.check_safety(world)
        invariants.check_recovery(world, 9)

    simulate(story, miners=2, validators=1)


@pytest.mark.parametrize("name", ["m0", "v0"])
def test_a_running_peer_whose_state_rots_repairs_itself(name, caplog):
    async def story(world):
        node = world.nodes[name]
        world.start_all()
        await world.finish_round(1)
        piece = node.folder / "blobs" / node.peer.state.head.message.pieces[1]
        piece.write_bytes(b"\0" + piece.read_bytes()[1:])
        with pytest.raises(NotFoundError):
            await world.nodes["m1"].peer.rpc.ask(
                node.address, Request(Kind.BLOB, piece.name), 2**20
            )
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
