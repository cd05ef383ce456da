"""A miner's own state on disk: one safetensors file, replaced whole.

A save survives a kill at once, and a power cut once it is flushed. Until then it lies beside the
last flushed one. So an announcement never waits for a slow disk.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from blake3 import blake3
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from protocol import stored
from protocol.files import replace_durably, replacing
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


def save(saved: Saved, path: Path) -> None:
    tensors = {"ref": saved.ref, "buffer": saved.buffer}
    if saved.local is not saved.ref:
        tensors["local"] = saved.local
    tensors |= {_OPTIMIZER + name: value for name, value in saved.optimizer.items()}
    notes = saved.notes.model_dump_json()
    metadata = {"version": "1", "notes": notes, "digest": _digest(notes, tensors)}
    with replacing(_unflushed(path), durable=False) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"writing {path}: {error}") from None


def flush(path: Path) -> None:
    with suppress(FileNotFoundError):  # nothing was saved since the last flush
        replace_durably(_unflushed(path), path)


def load(path: Path, size: int) -> Saved | None:
    """None if there is no file. A corrupt one is reported and set aside."""
    return _read(_unflushed(path), size) or _read(path, size)


def _unflushed(path: Path) -> Path:
    return path.with_name(f"unflushed-{path.name}")


def _read(path: Path, size: int) -> Saved | None:
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            stored.check_version(path, int(metadata["version"]), 1)
            tensors = {name: file.get_tensor(name) for name in names}
        if _digest(metadata["notes"], tensors) != metadata["digest"]:
            raise ValueError("its content does not match its digest")
        ref, buffer = tensors.pop("ref"), tensors.pop("buffer")
        local = tensors.pop("local", ref)
        if ref.shape != (size,):
            raise ValueError("it is another model's")
        optimizer = {name.removeprefix(_OPTIMIZER): value for name, value in tensors.items()}
        return Saved(Notes.model_validate_json(metadata["notes"]), ref, buffer, local, optimizer)
    except (SafetensorError, KeyError, ValueError) as error:
        stored.set_aside(path, error)
        return None


def _digest(notes: str, tensors: dict[str, Tensor]) -> str:
    hasher = blake3(notes.encode())
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
