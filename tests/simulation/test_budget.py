"""A run spends none of its budget or schedule while nobody trains."""

import json

import pytest

from node.miner.inner_loop import InnerLoop
from node.owner.launching.amend import read_amendments
from node.owner.launching.commands import _amend
from protocol.base.errors import OperatorError
from protocol.state.archive import INDEX, Index
from tests.simulation import invariants
from tests.simulation.services import SimChain, SimHub
from tests.simulation.world import SPEC, simulate

SCHEDULE = {"decay": "linear", "decay_rounds": 4, "final_share": 0}
RUN = {"rounds": 3, "schedule": SCHEDULE, "publish": {"eval_pages": 1, "checkpoint_every": 1}}
ALONE = {"validators": 1, "miners": 1, "spec": RUN}


@pytest.fixture
def rates(monkeypatch):
    """The rate factor of each step."""
    seen, step = [], InnerLoop._train
    monkeypatch.setattr(InnerLoop, "_train", lambda *args: seen.append(args[2]) or step(*args))
    return seen


def sealed(world):
    seals = (each.message for each in world.seals.values())
    return {seal.round: seal.turn for seal in seals if seal.round}


def final(world):
    repo = world.repos[world.run.repo]
    return repo.commits[repo.tags["final"]] if "final" in repo.tags else None


async def amend(world, **changes):
    """As `node amend` does."""
    owner = world.nodes.get("owner") or world.add("owner")
    return await _amend(
        world.run, changes, None, world.owner, SimHub(world, None), SimChain(world, owner)
    )


@pytest.mark.parametrize(("before", "restarts"), [(0, False), (1, True), (2, False), (2, True)])
def test_rounds_with_nobody_present_count_for_nothing(before, restarts, rates):
    async def story(world):
        (validator,), (miner,) = world.validators, world.miners
        validator.start()
        if before:
            miner.start()
            await world.reach(world.run.boundary(before) - 1)
            miner.role.contributor.inner_loop.max_steps = 0  # so that none is for the next round
            await world.reach(world.run.boundary(before) + 30)
            miner.kill()
        await world.finish_round(before + 1)
        if restarts:
            validator.kill()
            await world.finish_round(before + 2)
            validator.start()
        await world.reach(world.run.round(before + 3).end + 1)
        assert final(world) is None and validator.peer.journal.phase != "finished"
        rates.clear()
        miner.start()
        await world.finish_round(7)
        rounds = [*range(1, before + 1), *range(before + 4, 7)]
        assert sealed(world) == dict(zip(rounds, (1, 2, 3), strict=True))
        assert list(dict.fromkeys(rates)) == [0.75, 0.5, 0.25][before:]
        assert miner.peer.journal.phase == validator.peer.journal.phase == "finished"
        invariants.check_safety(world)
        return rounds, final(world)

    rounds, files = simulate(story, **ALONE, step_blocks=10)
    assert Index.model_validate_json(files[INDEX]).checkpoint == 6
    state = json.loads(files["trainer_state.json"])
    logged = {e["step"]: e["learning_rate"] for e in state["log_history"] if "loss" in e}
    peak = SPEC["inner"]["learning_rate"]
    assert logged == pytest.approx({n: peak * (3 - i) / 4 for i, n in enumerate(rounds)})
    assert (state["global_step"], state["max_steps"], state["epoch"]) == (6, 6, 1)


@pytest.mark.parametrize("last", [1, 3])
def test_a_miner_trains_on_at_the_same_rate_after_a_round_that_nobody_sealed(last, rates):
    async def story(world):
        (validator,) = world.validators
        world.when(validator, 1, "manifests", validator.kill)
        world.start_all()
        await world.reach(world.run.round(1).end + 1)
        rates.clear()
        validator.start()
        await world.reach(world.run.boundary(2))
        assert set(rates) == {0.75}
        await world.finish_round(2)
        assert sealed(world) == {2: 1} and bool(final(world)) == (last == 1)

    simulate(story, **ALONE | {"spec": RUN | {"rounds": last}}, step_blocks=5)


def test_the_owner_amends_a_run_that_waits_and_extends_one_that_has_ended():
    async def story(world):
        (validator,), (miner,) = world.validators, world.miners
        validator.start()
        await world.reach(world.run.round(4).end + 1)
        assert "rounds: 3 -> 1" in await amend(world, rounds=1)
        miner.start()
        await world.finish_round(7)
        assert sealed(world) == {5: 1} and final(world)
        with pytest.raises(OperatorError, match="has ended with round 5"):
            await amend(world, seats=3)
        assert "rounds: 1 -> 3" in await amend(world, extend=2)
        await world.finish_round(11)
        assert sealed(world) == {5: 1, 9: 2, 10: 3}
        assert Index.model_validate_json(final(world)[INDEX]).checkpoint == 10

    simulate(story, **ALONE)


@pytest.mark.parametrize("ends", [False, True])
def test_a_rollback_gives_the_void_rounds_back_unless_the_run_is_ended_with_it(ends, rates):
    async def story(world):
        world.start_all()
        await world.reach(world.run.boundary(2) + 30)
        said = await amend(world, rollback=1, **{"rounds": 1} if ends else {})
        assert ("ends on the weights of round 1" if ends else "to end with round 5") in said
        await world.reach(world.block + 12)
        rates.clear()
        await world.finish_round(6)
        assert sealed(world) == {1: 1, 2: 2} | ({} if ends else {4: 2, 5: 3})
        assert list(dict.fromkeys(rates)) == ([] if ends else [0.5, 0.25])
        assert Index.model_validate_json(final(world)[INDEX]).checkpoint == (1 if ends else 5)
        hub, chain = SimHub(world, None), SimChain(world, world.nodes["owner"])
        await read_amendments(world.run, world.owner.ss58_address, hub, chain)
        assert world.run.has_ended

    simulate(story, **ALONE, step_blocks=10)
