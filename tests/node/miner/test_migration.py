"""What the release left in a home, at each moment at which it could have been killed."""

import json

import pytest
import torch

from node.miner import state_file, tensor_files
from node.miner.migration import migrate

MOMENTS = {"w/mean": torch.full((2, 2), 0.5), "w/steps": torch.tensor(1001.0)}


def released(path, round, *, whole=True):
    base = {"round": round, "digest": "0" * 64}
    notes = {"version": 1, "base": base, "claims": {}, "digests": {}, "pending": f"of {round}"}
    tensors = {"buffer": torch.full((4,), float(round))}
    if whole:
        notes["claims"] = {"7": round}
        tensors |= {"ref": torch.ones(4), "local": torch.full((4,), 1.0 + round)}
        tensors |= {f"optimizer.{name}": value for name, value in MOMENTS.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_files, "VERSION", 1)
        tensor_files.write(path, json.dumps(notes), tensors)


@pytest.mark.parametrize(
    ("unflushed", "torn", "cut", "newest"),
    [(None, False, None, 2), (3, False, 3, 3), (3, True, None, 2), (None, False, 3, 3)],
)
def test_the_newest_whole_state_is_kept_and_the_old_files_go(
    tmp_path, unflushed, torn, cut, newest
):
    released(tmp_path / "miner.safetensors", 2)
    if unflushed:
        released(path := tmp_path / "unflushed-miner.safetensors", unflushed)
        path.write_bytes(path.read_bytes()[: -1 if torn else None])
    if cut:
        released(tmp_path / "cut-miner.safetensors", cut, whole=False)

    for _ in range(2):
        migrate(tmp_path)

    buffer, progress = torch.zeros(4), torch.zeros(4)
    notes = state_file.load(tmp_path / state_file.CUT, buffer)
    since = state_file.load(tmp_path / state_file.PROGRESS, progress)
    assert (notes.pending, notes.claims, buffer[0]) == (f"of {newest}", {}, newest)
    if cut and not unflushed:
        assert since is None
    else:
        assert (since.cut, since.claims, progress[0]) == (notes.cut, {7: newest}, newest)
    torch.testing.assert_close(state_file.load_optimizer(tmp_path), MOMENTS, rtol=0, atol=0)
    ours = {state_file.CUT, state_file.PROGRESS, state_file.OPTIMIZER}
    assert {path.name for path in tmp_path.glob("*.safetensors")} <= ours
