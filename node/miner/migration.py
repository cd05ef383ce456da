"""Version 1 of a miner's state, rewritten as today's files.

It was one file with the buffer, the optimizer, the local weights and `ref`. Beside it could lie a
newer one that had not been flushed, and a newer cut. Each step here can be repeated after a kill.
"""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel
from torch import Tensor

from node.miner import state_file, tensor_files
from node.miner.state_file import Notes, Saved
from protocol.messages import Anchor

_OPTIMIZER = "optimizer."


class _Notes(BaseModel):
    base: Anchor
    claims: dict[int, int]
    digests: dict[int, str]
    pending: str | None


class _File(NamedTuple):
    notes: Notes
    buffer: Tensor
    others: dict[str, Tensor]


def migrate(folder: Path) -> None:
    path = folder / state_file.CUT
    unflushed_path, cut_path = folder / f"unflushed-{path.name}", folder / f"cut-{path.name}"
    if _read(unflushed_path):
        unflushed_path.replace(path)
    whole = _read(path) if tensor_files.version_of(path) == 1 else None
    cut = _read(cut_path)
    if whole:
        names = (name for name in whole.others if name.startswith(_OPTIMIZER))
        optimizer = {name.removeprefix(_OPTIMIZER): whole.others[name] for name in names}
        state_file.save_optimizer(folder, optimizer)
    if cut and (whole is None or _is_newer(cut.notes, whole.notes)):
        state_file.save_cut(folder, Saved(cut.notes, cut.buffer))
    elif whole:
        cut_path.unlink(missing_ok=True)
        state_file.save_cut(
            folder, Saved(whole.notes.model_copy(update={"claims": {}}), whole.buffer)
        )
        if "local" in whole.others:
            progress = whole.others["local"] - whole.others["ref"]
            state_file.save_progress(folder, Saved(whole.notes, progress))
    cut_path.unlink(missing_ok=True)


def _is_newer(cut: Notes, whole: Notes) -> bool:
    return cut.pending != whole.pending and cut.base.round >= whole.base.round


def _read(path: Path) -> _File | None:
    def build(text: str, tensors: dict[str, Tensor]) -> _File:
        notes = Notes(cut="migrated", **dict(_Notes.model_validate_json(text)))
        return _File(notes, tensors.pop("buffer"), tensors)

    return tensor_files.read(path, build)
