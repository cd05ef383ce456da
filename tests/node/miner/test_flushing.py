"""A save counts at once, and the one before it stays until it has been flushed."""

import torch

from node.miner import saved
from protocol.messages import Anchor


def save(round, path):
    base = Anchor(round=round, digest="0" * 64)
    notes = saved.Notes(base=base, claims={}, digests={}, pending=None)
    ref = torch.zeros(4)
    saved.save(saved.Saved(notes, ref, torch.ones(4), ref, {}), path)


def test_a_save_that_was_not_flushed_survives_a_kill(tmp_path):
    path = tmp_path / "miner.safetensors"
    save(1, path)
    saved.flush(path)
    save(2, path)
    assert saved.load(path, 4).notes.base.round == 2
    saved.flush(path)
    saved.flush(path)
    assert list(tmp_path.iterdir()) == [path]
    assert saved.load(path, 4).notes.base.round == 2


def test_a_power_cut_before_the_flush_leaves_the_save_before(tmp_path):
    path = tmp_path / "miner.safetensors"
    save(1, path)
    saved.flush(path)
    save(2, path)
    (torn,) = set(tmp_path.iterdir()) - {path}
    torn.write_bytes(torn.read_bytes()[:-8] + b"\1" * 8)
    assert saved.load(path, 4).notes.base.round == 1
