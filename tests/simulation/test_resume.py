"""A restart loses only what was not yet sent, and the disk's troubles are survived."""

import errno
import json

import pytest

from protocol.base import stored
from protocol.base.errors import OperatorError
from protocol.state import blobs
from tests.simulation import invariants
from tests.simulation.virtual import PROCESS
from tests.simulation.world import simulate
from validator.history import History


@pytest.mark.parametrize("step", ["sending", "reducing", "contribute", "seal", "apply"])
def test_a_killed_miner_keeps_what_was_merged_and_is_paid_again_in_the_next_round(step):
    async def story(world):
        node = world.miners[0]
        world.when(node, 1, step, lambda: (node.kill(), node.start()))
        world.start_all()
        await world.finish_round(2)
        assert not world.triggers
        assert world.statuses(1)["m1"] == "SUCCESS"
        invariants.check_safety(world)
        invariants.check_recovery(world, 2)

    simulate(story, miners=2, validators=1, step_blocks=10)


def test_a_validator_keeps_its_scores_and_publishes_what_it_had_not():
    async def story(world):
        validator = world.validators[0]
        world.when(validator, 2, "manifests", lambda: validator.faults.update(["hub down"]))
        world.start_all()
        await world.finish_round(2)
        history = validator.role.records.history
        assert world.report(2) is None
        validator.kill()
        validator.faults.clear()
        validator.start()
        await world.reach(world.block + 2)
        assert validator.role.records.history == history
        assert history.round == 2
        await world.finish_round(3)
        assert world.report(2) is not None

    simulate(story, miners=2, validators=1)


@pytest.mark.parametrize("damage", [b"", b"{", b"\xff" * 64])
def test_every_corrupt_file_is_reported_and_recovered_from(damage, caplog):
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        for node in (world.nodes["v0"], world.nodes["m0"]):
            node.kill()
            for path in [path for path in node.folder.rglob("*") if path.is_file()]:
                path.write_bytes(damage)
            node.start()
        await world.finish_round(3)
        invariants.check_safety(world)
        invariants.check_recovery(world, 3)

    simulate(story, miners=2)
    for name in ("history.json", "head.json", "signed.json", "tip.json"):
        assert f"{name} is corrupt" in caplog.text


@pytest.mark.parametrize("name", ["m0", "v0"])
def test_a_full_disk_is_reported_and_recovered_from(name, monkeypatch, caplog):
    honest = blobs.write_atomically

    def write(*args, **options):
        if (process := PROCESS.get()) and process.node.has("full disk"):
            raise OSError(errno.ENOSPC, "No space left on device")
        honest(*args, **options)

    monkeypatch.setattr(blobs, "write_atomically", write)
    monkeypatch.setattr(stored, "write_atomically", write)

    async def story(world):
        world.start_all()
        await world.finish_round(1)
        world.nodes[name].faults.update(["full disk"])
        await world.finish_round(2)
        world.nodes[name].faults.clear()
        assert world.statuses(2)["m1"] == "SUCCESS"
        await world.finish_round(4)
        invariants.check_safety(world)
        invariants.check_recovery(world, 4)

    simulate(story, miners=2)
    assert "free some space" in caplog.text


def test_disk_use_is_bounded():
    async def story(world):
        def blobs_held():
            return [len(list((node.folder / "blobs").iterdir())) for node in world.nodes.values()]

        world.start_all()
        await world.finish_round(6)
        early = blobs_held()
        await world.finish_round(12)
        assert all(now <= 1.2 * then for now, then in zip(blobs_held(), early, strict=True))

    # Replays keep some hundreds of steps more, which these slow miners would take 100 rounds for.
    simulate(story, miners=2, validators=1, spec={"incentives": {"audits": 0, "check_rows": 0}})


def test_state_from_a_newer_release_is_left_alone(tmp_path):
    path = tmp_path / "history.json"
    path.write_text(json.dumps({"version": 99}))
    with pytest.raises(OperatorError, match="newer swarm-node"):
        stored.load(History, path)
    assert path.exists()
