"""Requests that break the rules are refused, and cheaply."""

import asyncio

import pytest

from protocol.base.errors import RefusedError
from protocol.messages import Manifest, PeerRecord, sign
from protocol.swarm.requests import REQUEST_LIMIT, Kind, Request, open_reply
from protocol.swarm.rpc import BURST_SECONDS, STRANGER_REQUESTS_A_SECOND
from tests.protocol.runs import key
from tests.simulation.world import simulate


def at_the_close(check):
    """Calls `check(world)` when the manifests are in, but nothing is sealed."""

    async def story(world):
        world.start_all()
        await world.reach(world.run.boundary(1) + 2)
        await check(world)
        await world.finish_round(1)
        assert world.statuses(1)["m0"] == "SUCCESS"

    simulate(story, miners=3)


async def send(target, peer_id, data):
    transport = target.process.transport
    assert len(data) <= transport.gate(peer_id)
    return open_reply(await transport.handler(peer_id, data))


def record_of(world, hotkey, peer_id, run=None):
    fields = {"block": 1, "multiaddrs": (), "repo": None, "bandwidth": 0.0}
    address = hotkey.ss58_address
    record = PeerRecord(run=run or world.run.id, hotkey=address, peer_id=peer_id, **fields)
    return sign(record, hotkey).blob


def test_a_part_goes_only_to_its_reducer_and_validators_and_inputs_only_to_validators():
    async def check(world):
        owner, validator = world.nodes["m0"], world.validators[1]
        sync = [e for e in owner.peer.follower.syncs.values() if e.kept_until and e.inputs][-1]
        (ours,) = sync.inputs
        other = next(node for node in world.miners if node is not owner)
        for kind, cause in ((Kind.CONTRIBUTION, "another reducer's"), (Kind.INPUTS, "validators")):
            request = Request(kind, sync.plan.id, ours)
            assert await validator.peer.rpc.ask(owner.address, request, 2**20)
            with pytest.raises(RefusedError, match=cause):
                await other.peer.rpc.ask(owner.address, request, 2**20)
        for kind in (Kind.CONTRIBUTION, Kind.RESULT):
            with pytest.raises(RefusedError, match="no such part"):
                await other.peer.rpc.ask(owner.address, Request(kind, sync.plan.id, 999), 2**20)

    at_the_close(check)


def test_unregistered_replayed_and_malformed_requests_are_refused():
    async def check(world):
        target, validator = world.nodes["m0"], world.nodes["v0"]
        probe = Request(Kind.PROBE, callee=target.address)
        genuine = probe.encode(validator.peer.rpc.record)
        assert await send(target, validator.peer_id, genuine)
        refused = {
            "not registered": probe.encode(record_of(world, key("nobody"), "Stranger")),
            "another peer": genuine,
            "another run": probe.encode(record_of(world, validator.hotkey, "Stranger", "1" * 64)),
            "signature": probe.encode(
                validator.peer.rpc.record.replace(f'{validator.peer_id}"'.encode(), b'Stranger"')
            ),
            "malformed": b"\1\xff",
            "version 9": b"\x09" + genuine[1:],
            "not a signed message": probe.encode(b"{}"),
        }
        for reason, data in refused.items():
            with pytest.raises(RefusedError, match=reason):
                await send(target, "Stranger", data)

    at_the_close(check)


def test_a_flood_of_strangers_is_cut_off_unread_and_starves_nobody():
    async def check(world):
        gate = world.nodes["m0"].process.transport.gate
        allowed = [gate(f"Stranger{n}") for n in range(5000)]
        assert set(allowed) == {REQUEST_LIMIT, 0}
        assert sum(map(bool, allowed)) <= STRANGER_REQUESTS_A_SECOND * BURST_SECONDS + 1
        assert gate(world.nodes["v0"].peer_id) == REQUEST_LIMIT

    at_the_close(check)


def test_claiming_anothers_address_gets_nothing_served_in_ones_name():
    async def check(world):
        victim, validator = world.nodes["m0"], world.nodes["v0"]
        request = Request(Kind.PROBE, callee=world.nodes["m1"].address)
        with pytest.raises(RefusedError, match="another hotkey's"):
            await send(victim, validator.peer_id, request.encode(validator.peer.rpc.record))

    at_the_close(check)


def test_a_miner_cannot_offer_a_seal():
    async def check(world):
        with pytest.raises(RefusedError, match="may not seal"):
            await world.nodes["m1"].peer.rpc.ask(
                world.nodes["m0"].address, Request(Kind.OFFER, "1" * 64, 1), 1
            )

    at_the_close(check)


def test_a_greedy_peer_runs_out_of_bytes_and_the_validators_do_not(monkeypatch):
    monkeypatch.setattr("protocol.swarm.serving.SLACK_BYTES", 2**20)

    async def check(world):
        target, greedy = world.nodes["m0"], world.nodes["m1"]
        request = Request(
            Kind.BLOB, target.peer.state.head.message.pieces[0], callee=target.address
        )
        data = request.encode(greedy.peer.rpc.record)
        with pytest.raises(RefusedError, match="has served its bytes"):
            for _ in range(1000):
                await send(target, greedy.peer_id, data)

    at_the_close(check)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"base": "1" * 64}, "trained from state"),
        ({"round": 7}, "another round"),
        ({"tokens": 10**9}, "do not add up"),
        ({"block_list": (10**6,)}, "only blocks from"),
        ({"trace": None}, "must name a trace"),
        ("late", "after the manifests had closed"),
        ("garbage", "not a signed message"),
    ],
)
def test_a_bad_manifest_becomes_a_verdict(change, reason):
    async def story(world):
        liar = world.nodes["m1"]
        world.start_all()
        await world.reach(world.run.boundary(1) - 2)

        async def announce(round, manifest):
            peer, update = liar.peer, change if isinstance(change, dict) else {}
            await peer.clock.reach(round.close + 1 if change == "late" else round.boundary + 1)
            forged = sign(Manifest(**dict(manifest.message) | update), liar.hotkey).blob
            digest = await peer.store.add(b"garbage" if change == "garbage" else forged)
            request = Request(Kind.ANNOUNCE, digest, round.number)
            await asyncio.gather(*(peer.rpc.ask(v.address, request, 0) for v in world.validators))

        liar.role.announce = announce
        await world.finish_round(1)
        verdicts = world.verdicts(1)
        assert (verdicts["m1"].status, verdicts["m0"].status) == ("FAIL", "SUCCESS")
        assert reason in verdicts["m1"].reason

    simulate(story, miners=2)
