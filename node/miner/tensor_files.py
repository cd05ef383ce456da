"""Safetensors files of tensors and a text, under one digest."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
from blake3 import blake3
from safetensors import SafetensorError, safe_open
from torch import Tensor

from protocol.base import stored
from protocol.base.files import overwrite, replacing

T = TypeVar("T")

VERSION = 2
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16"}


def write(
    path: Path,
    notes: str,
    tensors: dict[str, Tensor],
    *,
    durable: bool = True,
    spare: Path | None = None,
) -> None:
    """Atomically.

    `safetensors.torch.save_file` always makes a new file. A miner saves before it announces, and
    writing over `spare`, whose pages are cached, is several times as fast. So we write the header.
    """
    metadata = {"version": str(VERSION), "notes": notes, "digest": _digest(notes, tensors)}
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        kind = _DTYPES[tensor.dtype]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path, durable=durable, spare=spare) as draft:
        overwrite(draft, [len(text).to_bytes(8, "little"), text, *map(_bytes, tensors.values())])


def read(path: Path, build: Callable[[str, dict[str, Tensor]], T]) -> T | None:
    """None if there is no file. One that is corrupt, or that `build` refuses, is set aside."""
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            stored.check_version(path, int(metadata["version"]), VERSION)
            tensors = {name: file.get_tensor(name) for name in names}
        if _digest(metadata["notes"], tensors) != metadata["digest"]:
            raise ValueError("its content does not match its digest")
        return build(metadata["notes"], tensors)
    except (SafetensorError, KeyError, ValueError) as error:
        stored.set_aside(path, error)
        return None


def version_of(path: Path) -> int | None:
    """None if the file is missing, or is for `read` to report."""
    with suppress(OSError, SafetensorError, KeyError, ValueError), safe_open(path, "pt") as file:
        return int((file.metadata() or {})["version"])
    return None


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _digest(notes: str, tensors: dict[str, Tensor]) -> str:
    hasher = blake3(notes.encode())
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(_bytes(tensors[name]))
    return hasher.hexdigest()
