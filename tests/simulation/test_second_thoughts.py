"""The owner withdraws an amendment, extends a run, or rolls it back near its end."""

import pytest

from node.owner.data.folder import read_manifest
from node.owner.data.prepare import prepare
from node.owner.launching.amend import withdraw
from node.owner.launching.commands import _amend
from node.owner.launching.new_data import upload_new_data
from node.tools.download import save_checkpoint
from protocol.base.errors import OperatorError
from protocol.spec import hub_plan
from protocol.state.archive import INDEX, Index
from tests.simulation import invariants
from tests.simulation.services import SimChain, SimHub
from tests.simulation.world import simulate
from validator.publishing import run_repo

WEIGHTS = "model.safetensors"
SPEC = {"blocks_per_round": 60}
"""The shortest round at which the Hub gets each checkpoint of a large model."""


@pytest.fixture(params=["toy", "large"])
def any_size(request, monkeypatch):
    if request.param == "large":  # its files are uploaded as a real model's are
        monkeypatch.setattr(hub_plan, "QUICK_BYTES", 0)


def as_owner(world):
    node = world.nodes.get("owner") or world.add("owner")
    return world.owner, SimHub(world, None), SimChain(world, node)


async def command(world, from_round=None, **changes):
    return await _amend(world.run, changes, from_round, *as_owner(world))


def files_at(world, tag=None):
    repo = world.repos[world.run.repo]
    return repo.commits[repo.tags[tag] if tag else repo.head]


def index_at(world, tag=None):
    return Index.model_validate_json(files_at(world, tag)[INDEX])


async def downloaded(world, revision):
    await save_checkpoint(SimHub(world, None), world.run.repo, revision, world.folder / "out")
    return (world.folder / "out" / WEIGHTS).read_bytes()


@pytest.mark.parametrize("target", [0, 2])
def test_a_run_that_is_rolled_back_at_its_end_ends_on_the_targets_weights(any_size, target):
    async def story(world):
        await command(world, 6, seats=3)
        world.start_all()
        await world.finish_round(4)
        wanted = files_at(world, f"sim.{target}.0")[WEIGHTS]
        assert files_at(world)[WEIGHTS] != wanted
        world.validators[0].freeze()
        said = await command(world, 7, rollback=target, rounds=target)
        assert "run ends on the weights" in said
        assert await downloaded(world, "main") == wanted
        world.validators[0].thaw()
        await world.finish_round(7)
        assert files_at(world)[WEIGHTS] == files_at(world, "final")[WEIGHTS] == wanted
        assert (index_at(world).checkpoint, index_at(world).final) == (target, True)
        assert await downloaded(world, "final") == wanted != await downloaded(world, "sim.4.0")

    simulate(story, validators=1, miners=1, spec=SPEC | {"rounds": 6})


def test_a_finished_run_is_extended_and_then_rolled_back_past_its_first_end(any_size):
    async def story(world):
        world.start_all()
        await world.finish_round(5)
        assert index_at(world, "final").checkpoint == 3
        with pytest.raises(OperatorError, match="has ended with round 3"):
            await command(world, learning_rate=0.001)
        assert "rounds: 3 -> 13" in await command(world, extend=10)
        await world.finish_round(8)
        assert world.statuses(8)["m0"] == "SUCCESS" and not index_at(world).final
        assert world.seal(7).previous.round == 3
        run = world.miners[0].peer.run
        assert run.last_round == 16 and run.rate_factor(8) > 0.5 > run.rate_factor(16) == 0
        invariants.check_safety(world)

        await command(world, rollback=2, rounds=2)
        await world.finish_round(9)
        assert index_at(world).checkpoint == index_at(world, "final").checkpoint == 2
        await command(world, rounds=4)
        await world.finish_round(13)
        assert index_at(world, "final").checkpoint == invariants.chain_head(world).round == 12

    schedule = {"decay": "linear", "decay_rounds": 3, "final_share": 0}
    simulate(story, validators=1, miners=1, spec=SPEC | {"rounds": 3, "schedule": schedule})


def test_a_far_amendment_does_not_delay_a_rollback():
    async def story(world):
        world.start_all()
        await command(world, 900, seats=3)
        await world.finish_round(1)
        await command(world, rollback=0)
        await world.finish_round(4)
        assert world.seal(3).previous.round == 0 and world.statuses(4)["m0"] == "SUCCESS"

    simulate(story, validators=1, miners=1)


def test_running_nodes_drop_what_is_withdrawn_and_take_what_is_put_before_it(tmp_path, caplog):
    caplog.set_level("INFO")
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"{name} " * 5000)
        prepare([str(tmp_path / f"{name}.txt")], tmp_path / name)

    async def story(world):
        def texts():
            corpus, run = world.miners[0].role._shards.corpus, world.run
            shards = (corpus.shards_for("m0", run.boundary(n - 1))[0] for n in (3, 4, 6))
            return [names.get(shard.sha256, "first") for shard in shards]

        world.start_all()
        hub, names, seen = SimHub(world, None), {}, []
        for name, number in (("a", 6), ("b", 4)):
            data = await upload_new_data(world.run, tmp_path / name, hub, tmp_path)
            names[read_manifest(tmp_path / name).train[0].sha256] = name
            await command(world, number, data=data, min_version="99.0.0")
        for number in (None, 4, 6):
            if number:
                await withdraw(world.run, number, *as_owner(world))
            await world.reach(world.block + 12)
            seen.append(texts())
        await world.finish_round(4)
        assert world.statuses(4)["m0"] == "SUCCESS"
        return seen

    seen = simulate(story, validators=1, miners=1)
    assert seen == [["first", "b", "a"], ["first", "first", "a"], ["first"] * 3]
    assert "the owner has withdrawn its amendment from round 4" in caplog.text


def test_a_boundary_that_passes_during_the_command_does_not_refuse_it(monkeypatch):
    async def story(world):
        owner, hub, chain = as_owner(world)
        blocks = iter([world.run.boundary(1) - 1, world.run.boundary(1)])

        async def current_round(run, _):
            return run.round_at(next(blocks))

        for module in ("commands", "amend"):
            monkeypatch.setattr(f"node.owner.launching.{module}.current_round", current_round)
        assert "from round 2" in await _amend(world.run, {"seats": 3}, None, owner, hub, chain)

    simulate(story, validators=1, miners=0)


def test_a_coordinator_that_has_not_yet_read_a_rollback_does_not_prune_its_target(monkeypatch):
    async def story(world):
        world.start_all()
        await world.finish_round(2)
        owner, hub, chain = as_owner(world)
        repo, commit = world.repos[world.run.repo], chain.commit

        async def commit_late(data):
            monkeypatch.undo()
            monkeypatch.setattr(run_repo, "crosses", lambda old, new, _: new > old)
            await world.finish_round(3)
            assert "sim.1.0" in repo.tags
            await commit(data)

        monkeypatch.setattr(chain, "commit", commit_late)
        await _amend(world.run, {"rollback": 1}, 5, owner, hub, chain)
        assert index_at(world, "sim.1.0").checkpoint == 1
        await world.finish_round(9)
        assert world.seal(5).previous.round == 1
        assert "sim.1.0" not in repo.tags

    simulate(story, validators=1, miners=1, spec=SPEC | {"publish": {"max_commits": 2}})


def test_an_extension_from_a_later_round_still_has_all_its_rounds():
    async def story(world):
        assert "rounds: 3 -> 8" in await command(world, 8, extend=5)

    simulate(story, validators=1, miners=0, spec={"rounds": 3})
