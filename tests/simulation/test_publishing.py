"""Short rounds within the Hub's limits on writes and bytes."""

import json

import pytest

from protocol.base.errors import OperatorError
from protocol.spec import hub_plan
from protocol.state.archive import INDEX, Index
from tests.simulation import invariants
from tests.simulation.short_rounds import SHORT, on_a_budget, simulate_short
from tests.simulation.world import SPEC, simulate


@pytest.fixture
def large_model(monkeypatch):
    """The toy's files are uploaded as a real model's are."""
    monkeypatch.setattr(hub_plan, "QUICK_BYTES", 0)


def newest(world):
    repo = world.repos[world.run.repo]
    return repo.commits[repo.head]


def index(world):
    return Index.model_validate_json(newest(world)[INDEX])


def is_large(path):
    return path.endswith(".safetensors")


def check_bytes(world):
    plan, repo = world.validators[0].peer.hub_plan, world.repos[world.run.repo]
    days = world.now / 86_400
    sent = [(path, size) for time, path, size in repo.uploads if time > 60]
    large = sum(size for path, size in sent if is_large(path))
    assert large / days <= plan.bytes_per_day - plan.records_per_day
    assert (sum(size for _, size in sent) - large) / days <= plan.records_per_day
    return large / days / (plan.bytes_per_day - plan.records_per_day)


def test_every_repo_stays_under_30_writes_an_hour_and_gets_every_round():
    async def story(world):
        first = world.validators[0]
        world.when(first, 9, "manifests", first.kill)
        world.start_all()
        await world.finish_round(12)
        first.start()
        await world.finish_round(20)
        invariants.check_rates(world)
        check_bytes(world)
        for number in range(1, 21):
            assert f"rounds/{number}/seal.json" in newest(world)
            assert world.statuses(number)["m0"] == "SUCCESS"
        assert [each.round for each in world.miners[0].role.publisher.reports] >= [17, 18]
        for repo in world.repos.values():
            assert len(list(repo.history(repo.head))) <= 7, "the history is not squashed"
            assert "sim.0.0" not in repo.tags and "sim.2.0" not in repo.tags

    publish = SPEC["publish"] | {"max_commits": 4}
    simulate_short(story, miners=1, spec=SHORT | {"publish": publish}, step_blocks=6)


def test_on_a_budget_the_hub_gets_some_weights_and_a_newcomer_reaches_the_head():
    async def story(world):
        late, plan = world.miners[0], hub_plan.hub_plan(world.run.spec, 10_800)
        for node in (*world.validators, world.miners[1]):
            node.start()
        assert plan.checkpoint_every == 12
        await world.finish_round(17)
        late.start()  # the checkpoint is older than any round that peers keep
        await world.finish_round(20)
        assert world.statuses(20)["m0"] == "SUCCESS" and index(world).checkpoint == 12
        stored = {path.split("/")[-1] for path in newest(world) if path.startswith("rounds/")}
        assert stored == {"seal.json", "verdicts.json"}
        invariants.check_rates(world)
        invariants.check_safety(world)
        assert check_bytes(world) > 0.3

    simulate_short(story, miners=2, spec=on_a_budget(3.7e6))


def test_a_budget_that_nothing_fits_is_refused_at_the_launch():
    with pytest.raises(OperatorError, match=r"raise publish\.gb_per_day"):
        simulate(None, spec={"publish": {"gb_per_day": 0.001}})


def test_the_hub_gets_every_seal_after_an_outage_longer_than_peers_keep_them():
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        world.validators[0].faults.update(["hub down"])
        await world.finish_round(7)
        world.validators[0].faults.clear()
        await world.finish_round(8)
        assert all(f"rounds/{number}/seal.json" in newest(world) for number in range(9))

    simulate_short(story, miners=1, validators=1, spec=SHORT | {"publish": {"keep_rounds": 2}})


def test_verdicts_do_not_wait_for_an_upload_that_passes_the_next_boundary(large_model):
    async def story(world):
        world.validators[0].hub_bytes_a_second = 96  # a checkpoint takes a round and a quarter
        world.start_all()
        await world.finish_round(1)
        assert (index(world).judged, index(world).checkpoint) == (1, 0)
        await world.finish_round(3)
        assert index(world).judged == 3
        repo = world.repos[world.run.repo]
        files = repo.commits[repo.tags["sim.1.0"]]
        assert json.loads(files["config.json"])["last_allreduce_block"] == world.run.boundary(1)
        assert not list(world.validators[1].folder.glob("outbox/*/*"))

    publish = {"eval_pages": 0}
    simulate(story, miners=1, spec={"blocks_per_round": 60, "publish": publish})


def test_a_coordinator_that_restarts_goes_on_with_its_upload(large_model):
    async def story(world):
        coordinator = world.validators[0]
        coordinator.hub_bytes_a_second = 1
        world.start_all()
        await world.finish_round(2)
        coordinator.kill()
        coordinator.hub_bytes_a_second = 1e9
        coordinator.start()
        await world.reach(world.block + 4)
        assert index(world).checkpoint == 2

    simulate(story, miners=1, validators=1, spec={"blocks_per_round": 60})


@pytest.mark.parametrize("sealer_survives", [True, False])
def test_a_run_on_a_budget_ends_with_its_last_weights(sealer_survives, large_model):
    async def story(world):
        if not sealer_survives:
            world.when(world.validators[0], 3, "judge", world.validators[0].kill)
        world.start_all()
        await world.finish_round(4 if sealer_survives else 29)
        repo = world.repos[world.run.repo]
        final = Index.model_validate_json(repo.commits[repo.tags["final"]][INDEX])
        assert final == Index(round=3, checkpoint=3, judged=final.judged, final=True)
        assert index(world).judged == 3

    simulate_short(story, miners=1, spec=on_a_budget(3.7e6) | {"rounds": 3})


@pytest.mark.parametrize("apart", [True, False])
def test_a_full_quota_squashes_and_lets_verdicts_through(apart, request, caplog):
    if apart:
        request.getfixturevalue("large_model")

    async def story(world):
        world.start_all()
        await world.finish_round(2)
        repo = world.repos[world.run.repo]
        repo.quota = repo.stored()
        await world.finish_round(4)
        assert (index(world).judged, index(world).checkpoint) == (4, 2)
        assert len(list(repo.history(repo.head))) <= 2 and "sim.0.0" not in repo.tags
        repo.quota *= 10
        await world.finish_round(6)
        assert index(world).checkpoint == 6

    simulate(story, miners=1, validators=1, spec={"blocks_per_round": 60})
    assert "storage space. We squash the history" in caplog.text


def test_a_commit_that_lands_after_our_timeout_is_tagged():
    async def story(world):
        coordinator = world.validators[0]
        world.when(
            coordinator, 1, "judge", lambda: coordinator.faults.update(["hub loses replies"])
        )
        world.start_all()
        await world.finish_round(1)
        repo = world.repos[world.run.repo]
        assert repo.tags["sim.1.0"] == repo.head

    simulate(story, miners=1, validators=1)


@pytest.mark.soak
def test_days_of_short_rounds_stay_within_the_planned_bytes():
    async def story(world):
        world.start_all()
        await world.finish_round(3 * 288)
        plan, repo = world.validators[0].peer.hub_plan, world.repos[world.run.repo]
        invariants.check_rates(world)
        used = check_bytes(world)
        large = sum(size for _, path, size in repo.uploads if is_large(path))
        allowed = plan.bytes_stored - plan.records_stored
        print(f"{used:.0%} of the daily bytes, {repo.most_large / allowed:.0%} of those stored")
        assert repo.most_large <= allowed < large * 1.5
        assert repo.most_stored - repo.most_large <= plan.records_stored

    simulate_short(story, miners=2, validators=1, spec=on_a_budget(3e6))
