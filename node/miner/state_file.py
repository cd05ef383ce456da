"""A miner's own state on disk: three safetensors files, each replaced whole.

- The **cut** is the error buffer and the manifest that was last taken out of it. It is written at a
  boundary, before the manifest is announced.
- The **progress** is how far the local weights have moved since that cut, and which pages moved
  them. The global weights are on disk anyway, so the two together give the local ones.
- The **optimizer's** moments are kept in bfloat16. Older ones still fit, so they are written last.

Replacing a file needs room for two. As one file, the state would need up to ten times the model.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from node.miner import tensor_files
from protocol.messages import Anchor
from protocol.training.data.stretches import Stretches

CUT = "miner.safetensors"
PROGRESS = "progress-miner.safetensors"
OPTIMIZER = "optimizer-miner.safetensors"


class Notes(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    version: Literal[2] = 2
    cut: str
    """A name for the cut, so that progress is never added to another one."""
    base: Anchor
    """The last seal that was applied."""
    claims: dict[int, int] = {}
    receipts: bytes = b""
    """Those of `claims`."""
    digests: dict[int, str]
    dealt: dict[int, Stretches] = {}
    """For each block of `claims`, its rows."""
    pending: str | None = None
    """The signed manifest of a contribution whose round had not been applied."""


@dataclass(frozen=True)
class Saved:
    notes: Notes
    flat: Tensor


def save_cut(folder: Path, cut: Saved) -> None:
    """It includes the progress so far, so it is written over that file, which is as long.

    An announcement waits for this, and therefore nothing waits for the disk to flush it.
    """
    notes, tensors = cut.notes.model_dump_json(), {"flat": cut.flat}
    tensor_files.write(folder / CUT, notes, tensors, durable=False, spare=folder / PROGRESS)


def save_progress(folder: Path, progress: Saved) -> None:
    tensor_files.write(folder / PROGRESS, progress.notes.model_dump_json(), {"flat": progress.flat})


def save_optimizer(folder: Path, state: dict[str, Tensor]) -> None:
    """Rounds `state` in place. Counts of steps, which are scalars, stay exact."""
    for key, value in state.items():
        state[key] = value.to(torch.bfloat16) if value.ndim else value
    tensor_files.write(folder / OPTIMIZER, "", state)


def load(path: Path, out: Tensor) -> Notes | None:
    """Copy a cut or a progress into `out`. None if there is none; a corrupt one is set aside."""

    def build(text: str, tensors: dict[str, Tensor]) -> Notes:
        notes = Notes.model_validate_json(text)
        if tensors["flat"].shape != out.shape:
            raise ValueError("it is another model's")
        out.copy_(tensors["flat"])
        return notes

    return tensor_files.read(path, build)


def load_optimizer(folder: Path) -> dict[str, Tensor] | None:
    return tensor_files.read(folder / OPTIMIZER, lambda _, s: {k: v.float() for k, v in s.items()})
