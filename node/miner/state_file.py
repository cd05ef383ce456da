"""A miner's own state on disk: one safetensors file, replaced whole.

A save survives a kill at once, and a power cut once it is flushed. Until then it lies beside the
last flushed one. The one that it replaces is kept as a spare, for the next save to overwrite.

An announcement waits for none of this, only for the **cut**: the manifest, and the buffer that it
was taken out of. That is a quarter of the bytes, and stands in until the whole save is written.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from torch import Tensor

from node.miner import tensor_files
from protocol.base.files import draft_beside, replace_durably
from protocol.messages import Anchor

_OPTIMIZER = "optimizer."


class Notes(BaseModel):
    version: Literal[1] = 1
    base: Anchor
    """The seal that `ref` was last brought to."""
    claims: dict[int, int]
    digests: dict[int, str]
    pending: str | None
    """The signed manifest of a contribution whose round had not been applied."""


@dataclass(frozen=True)
class Saved:
    notes: Notes
    ref: Tensor
    buffer: Tensor
    local: Tensor
    optimizer: dict[str, Tensor]


@dataclass(frozen=True)
class Cut:
    notes: Notes
    buffer: Tensor

    def is_newer_than(self, saved: Saved) -> bool:
        ours, theirs = self.notes, saved.notes
        return ours.pending != theirs.pending and ours.base.round >= theirs.base.round


def save(saved: Saved, path: Path) -> None:
    tensors = {"ref": saved.ref, "buffer": saved.buffer}
    if saved.local is not saved.ref:
        tensors["local"] = saved.local
    tensors |= {_OPTIMIZER + name: value for name, value in saved.optimizer.items()}
    tensor_files.write(_unflushed(path), saved.notes.model_dump_json(), tensors, _spare(path))
    with suppress(FileNotFoundError):
        _cut(path).replace(_spare(_cut(path)))


def save_cut(cut: Cut, path: Path) -> None:
    notes = cut.notes.model_dump_json()
    tensor_files.write(_cut(path), notes, {"buffer": cut.buffer}, _spare(_cut(path)))


def flush(path: Path) -> None:
    with suppress(FileNotFoundError):  # nothing was saved since the last flush
        replace_durably(_unflushed(path), path, _spare(path))


def load(path: Path, size: int) -> Saved | None:
    """None if there is no file. A corrupt one is reported and set aside."""

    def build(notes: str, tensors: dict[str, Tensor]) -> Saved:
        ref, buffer = _fitting(tensors.pop("ref"), size), tensors.pop("buffer")
        local = tensors.pop("local", ref)
        optimizer = {name.removeprefix(_OPTIMIZER): value for name, value in tensors.items()}
        return Saved(Notes.model_validate_json(notes), ref, buffer, local, optimizer)

    return tensor_files.read(_unflushed(path), build) or tensor_files.read(path, build)


def load_cut(path: Path, size: int) -> Cut | None:
    def build(notes: str, tensors: dict[str, Tensor]) -> Cut:
        return Cut(Notes.model_validate_json(notes), _fitting(tensors["buffer"], size))

    return tensor_files.read(_cut(path), build)


def _fitting(flat: Tensor, size: int) -> Tensor:
    if flat.shape != (size,):
        raise ValueError("it is another model's")
    return flat


def _unflushed(path: Path) -> Path:
    return path.with_name(f"unflushed-{path.name}")


def _cut(path: Path) -> Path:
    return path.with_name(f"cut-{path.name}")


def _spare(path: Path) -> Path:
    return draft_beside(path, "spare")
