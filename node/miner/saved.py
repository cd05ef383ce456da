"""A miner's own state on disk: one safetensors file, replaced whole.

A save survives a kill at once, and a power cut once it is flushed. Until then it lies beside the
last flushed one. So an announcement never waits for a slow disk. The one that it replaces is
kept as a spare, for the next save to overwrite.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from blake3 import blake3
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor

from protocol import stored
from protocol.files import draft_beside, overwrite, replace_durably, replacing
from protocol.messages import Anchor

_OPTIMIZER = "optimizer."
_DTYPES = {torch.float32: "F32"}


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
    with replacing(_unflushed(path), durable=False, spare=_spare(path)) as draft:
        overwrite(draft, _as_safetensors(tensors, metadata))


def flush(path: Path) -> None:
    with suppress(FileNotFoundError):  # nothing was saved since the last flush
        replace_durably(_unflushed(path), path, _spare(path))


def load(path: Path, size: int) -> Saved | None:
    """None if there is no file. A corrupt one is reported and set aside."""
    return _read(_unflushed(path), size) or _read(path, size)


def _unflushed(path: Path) -> Path:
    return path.with_name(f"unflushed-{path.name}")


def _spare(path: Path) -> Path:
    return draft_beside(path, "spare")


def _as_safetensors(tensors: dict[str, Tensor], metadata: dict[str, str]) -> list[memoryview]:
    """The file's pieces, with no copy. The library's writer can only start a file afresh."""
    header: dict[str, object] = {"__metadata__": metadata}
    values, start = [], 0
    for name, tensor in tensors.items():
        values.append(_bytes_of(tensor))
        offsets = (start, start := start + tensor.nbytes)
        header[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *values]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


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
        hasher.update(_bytes_of(tensors[name]))
    return hasher.hexdigest()
