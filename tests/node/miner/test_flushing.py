"""A save counts at once, and the one before it stays until it has been flushed."""

import torch

from node.miner import state_file
from protocol.base.files import remove_drafts
from protocol.messages import Anchor


def save(round, path, size=4):
    base = Anchor(round=round, digest="0" * 64)
    notes = state_file.Notes(base=base, claims={}, digests={}, pending=None)
    ref, optimizer = torch.zeros(4), {"steps": torch.tensor(7.0), "mean": torch.ones(2, size)}
    state_file.save(state_file.Saved(notes, ref, torch.ones(4), ref, optimizer), path)


def test_a_save_that_was_not_flushed_survives_a_kill(tmp_path):
    path = tmp_path / "miner.safetensors"
    save(1, path)
    state_file.flush(path)
    save(2, path)
    assert state_file.load(path, 4).notes.base.round == 2
    state_file.flush(path)
    state_file.flush(path)
    remove_drafts(tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    assert state_file.load(path, 4).notes.base.round == 2


def test_a_power_cut_before_the_flush_leaves_the_save_before(tmp_path):
    path = tmp_path / "miner.safetensors"
    save(1, path)
    state_file.flush(path)
    save(2, path)
    (torn,) = set(tmp_path.iterdir()) - {path}
    torn.write_bytes(torn.read_bytes()[:-8] + b"\1" * 8)
    assert state_file.load(path, 4).notes.base.round == 1


def test_saves_take_turns_on_two_files_and_leave_nothing_of_a_longer_one(tmp_path):
    path, first = tmp_path / "state" / "miner.safetensors", tmp_path / "first"
    for round, size in enumerate([900, 800, 3, 2, 1000], 1):
        save(round, path, size)
        state_file.flush(path)
        if round == 1:
            first.hardlink_to(path)
        found = state_file.load(path, 4)
        assert (found.notes.base.round, found.optimizer["mean"].shape) == (round, (2, size))
        assert found.optimizer["steps"].shape == ()
        assert path.samefile(first) == (round % 2 == 1)
    assert len(list(path.parent.iterdir())) == 2
