"""With the sparse codec, no miner moves more bytes than an all-gather would."""

from functools import partial

import pytest

from benchmarks.traffic import Case, measure
from protocol.base.errors import NotFoundError, RefusedError
from protocol.swarm.requests import Kind, Request
from tests.simulation import invariants
from tests.simulation.world import SPEC, simulate

MODEL = SPEC["model"] | {"hidden_size": 128, "intermediate_size": 256}
SPARSE = {"model": MODEL, "update": {"codec": "sparse", "k": 512}}


def received(node, number):
    return next(e.bytes_received for e in node.peer.journal.entries if e.round == number)


@pytest.mark.parametrize(("model", "miners"), [("2M", 3), ("150k", 8)])
def test_the_busiest_miner_stays_within_an_all_gather(model, miners):
    (counted,) = measure(Case(model, "sparse", miners, rounds=1))
    assert counted["most"] <= counted["all-gather"]


def test_members_reduce_as_many_parts_as_their_bytes_allow():
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        invariants.check_safety(world)
        invariants.check_recovery(world, 1)
        return world.seal(1).reducers

    spec = SPARSE | {"update": SPARSE["update"] | {"k": 1024, "parts": 24}}
    assert set(simulate(story, validators=1, miners=3, spec=spec)) == {None}
    assert {None, 0} <= set(simulate(story, validators=1, miners=7, spec=spec))
    assert None not in simulate(story, validators=1, miners=3, spec=spec | {"version": 1})


def test_a_pair_reduces_the_contributions_and_needs_no_result():
    async def story(world):
        world.start_all()
        await world.finish_round(2)
        invariants.check_safety(world)
        invariants.check_recovery(world, 2)
        result = sum(ref.length for ref in world.seal(2).reduced)
        assert all(received(node, 2) < result for node in world.miners)

    simulate(story, validators=1, miners=2, spec=SPARSE)


@pytest.mark.parametrize("fault", ["serves wrong bytes", "truncates"])
def test_a_bad_bundle_costs_only_its_miner(fault):
    async def story(world):
        spoil = partial(world.nodes["m0"].faults.update, [fault])
        world.when(world.validators[0], 1, "collect", spoil)
        world.start_all()
        await world.finish_round(1)
        statuses = world.statuses(1)
        assert statuses.pop("m0") == "FAIL"
        assert set(statuses.values()) == {"SUCCESS"}

    simulate(story, validators=1, miners=3, spec=SPARSE)


@pytest.mark.parametrize(
    ("version", "error", "text"),
    [(2, NotFoundError, "is for validators"), (1, RefusedError, "takes no parts requests")],
)
@pytest.mark.filterwarnings("error")  # it ends as validators begin to agree, before a first step
def test_a_bundle_is_as_private_as_its_parts_and_unknown_to_version_1(version, error, text):
    async def story(world):
        owner, other = world.miners
        world.when(world.validators[0], 1, "manifests", world.validators[0].freeze)
        world.start_all()
        await world.reach(world.run.boundary(1) + 2)
        request = Request(Kind.PARTS, owner.role.contributor.pending.ref.digest)
        with pytest.raises(error, match=text):
            await other.peer.rpc.ask(owner.address, request, 2**20)

    simulate(story, validators=1, miners=2, spec=SPARSE | {"version": version})
