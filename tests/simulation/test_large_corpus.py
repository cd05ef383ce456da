"""A corpus of many shards, of which a node's cache holds a fraction."""

import pytest

from tests.simulation import invariants
from tests.simulation.world import simulate
from validator.auditing.replays import Replays

LARGE = {"shard_tokens": 400, "cache_bytes": 10_000, "miners": 2}
SPEC = {
    "incentives": {"audits": 2, "check_rows": 8},
    "publish": {"eval_pages": 1},
}


def shards_of(node):
    return {path.name for path in (node.folder / "data").glob("train-*")}


@pytest.mark.parametrize("trouble", ["hub hangs", "hub down", "hub lies"])
def test_sealing_verdicts_and_weights_need_no_hub(trouble, monkeypatch):
    monkeypatch.setattr("protocol.training.data.pages.WINDOW_BLOCKS", 46)
    monkeypatch.setattr("validator.measuring.pinning.WINDOW_BLOCKS", 46)

    async def story(world):
        validator = world.validators[0]
        world.start_all()
        await world.finish_round(1)
        validator.faults.update([trouble])
        await world.finish_round(4)  # beyond the windows that it has pinned
        reports = [each.message for each in validator.role.records.reports]
        assert [report.round for report in reports] == [1, 2, 3, 4]
        assert all(set(each.scores.values()) == {"SUCCESS"} and each.held_out for each in reports)
        assert all(audit.passed for report in reports for audit in report.audits)
        assert world.ledger.weights()[0] == pytest.approx(reports[-1].shares, abs=1e-4)
        invariants.check_safety(world)

    simulate(story, validators=1, spec=SPEC, **LARGE)


def test_audits_read_their_rows_and_no_shard():
    async def story(world):
        world.start_all()
        await world.reach(world.run.boundary(1) - 1)
        pinned = shards_of(world.validators[0])
        await world.finish_round(2)
        assert {e.outcome for n in (1, 2) for e in world.report(n).audits} == {"passed"}
        assert shards_of(world.validators[0]) == pinned
        assert not shards_of(world.miners[0]) <= pinned

    simulate(story, validators=1, spec=SPEC, **LARGE)


def test_a_validator_that_dies_in_an_audit_publishes_its_verdicts_when_it_is_back(monkeypatch):
    async def story(world):
        validator, run = world.validators[0], Replays.idle

        async def die(*_, **__):
            monkeypatch.setattr(Replays, "idle", run)
            validator.kill()
            await world.reach(world.block + 1)

        monkeypatch.setattr(Replays, "idle", die)
        world.start_all()
        end = world.run.boundary(2)
        await world.ticked.wait_for(lambda: validator.process is None or world.block >= end)
        assert validator.process is None
        validator.start()
        await world.finish_round(2)
        for repo in (None, validator):
            assert set(world.statuses(1, repo).values()) == {"SUCCESS"}

    simulate(story, validators=1, miners=1)
