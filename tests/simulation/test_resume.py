"""A restart loses nothing, and the disk's troubles are survived."""

import errno
import json
from types import SimpleNamespace

import pytest
import torch

from node.miner.contributor import Contributor
from protocol.base import stored
from protocol.base.errors import OperatorError
from protocol.state import blobs
from tests.simulation import invariants
from tests.simulation.virtual import PROCESS
from tests.simulation.world import simulate
from validator.history import History


def own_state(node):
    contributor = node.role.contributor
    trainer, local = contributor.inner_loop.trainer, torch.empty_like(contributor.feedback.ref)
    trainer.read_weights(local)
    optimizer = trainer.optimizer_state()
    return SimpleNamespace(
        buffer=contributor.feedback.buffer.clone(),
        progress=local - contributor.feedback.ref,
        claims=dict(contributor.inner_loop.claims),
        optimizer=optimizer,
    )


def restart(node, seen):
    """Kills it, and notes its state as soon as it is back, before it trains."""

    async def begin(contributor, number):
        patch.undo()
        seen["after"] = own_state(node)
        await contributor.begin(number)

    patch, original = pytest.MonkeyPatch(), Contributor.begin
    patch.setattr(
        Contributor,
        "begin",
        lambda self, number: (begin if self is node.role.contributor else original)(self, number),
    )
    node.kill()
    node.start()


@pytest.mark.parametrize("round", [1, 2])
def test_a_miner_killed_mid_round_has_its_buffer_and_contribution_back(round):
    async def story(world):
        node, seen = world.miners[0], {}

        def kill():
            seen.update(before=own_state(node), manifest=node.role.contributor.pending)
            restart(node, seen)

        world.when(node, round, "seal", kill)
        world.start_all()
        await world.finish_round(round)
        before, after = seen["before"], seen["after"]
        assert before.buffer.any()
        assert torch.equal(before.buffer, after.buffer)
        # The progress that it had saved went into that contribution, and must not count twice.
        assert not after.progress.any() and not after.claims
        assert round == 1 or any(value.any() for value in after.optimizer.values())
        member = next(each for each in world.seal(round).roster if each.hotkey == node.address)
        assert member.manifest == seen["manifest"].ref
        await world.finish_round(round + 1)
        invariants.check_recovery(world, round + 1)

    simulate(story, miners=2)


@pytest.mark.parametrize("skipped", [False, True])
def test_a_miner_that_saved_goes_on_with_its_progress_pages_and_optimizer(skipped):
    async def story(world):
        node, seen = world.miners[0], {}
        if skipped:
            world.when(node, 1, "contribute", world.validators[0].kill)
        world.start_all()
        await world.reach(world.run.boundary(2) - 3)
        contributor = node.role.contributor
        await contributor.thread.between_steps(contributor.inner_loop.pause)
        await contributor.save()
        before = own_state(node)
        restart(node, seen)
        await world.finish_round(1)
        after = seen["after"]
        assert (world.seal(1) is None) == skipped
        assert before.progress.any() and before.claims
        assert torch.equal(after.buffer, before.buffer)
        assert after.claims == before.claims
        torch.testing.assert_close(after.progress, before.progress, rtol=0, atol=2e-7)
        torch.testing.assert_close(after.optimizer, before.optimizer, rtol=2**-8, atol=0)

    simulate(story, miners=2, validators=1)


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
    for name in ("miner.safetensors", "history.json", "head.json", "signed.json"):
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
        await world.finish_round(9)
        assert blobs_held() == early
        repo = world.repos[world.run.repo]
        files = repo.commits[repo.head]
        assert sum(path.endswith("reduced.bin") for path in files) == 4
        assert sum(path.endswith("contributions.bin") for path in files) == 2

    simulate(story, miners=2)


def test_state_from_a_newer_release_is_left_alone(tmp_path):
    path = tmp_path / "history.json"
    path.write_text(json.dumps({"version": 99}))
    with pytest.raises(OperatorError, match="newer swarm-node"):
        stored.load(History, path)
    assert path.exists()
