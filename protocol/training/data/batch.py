"""What a model is given for some rows of a page: inputs, targets, and where examples begin.

A page is stored, sent and hashed as one int64 tensor, in which each token carries the flags of
`shards`. So rows can be picked, stacked and split like any tensor without losing their loss mask.
Only a `Batch` takes a row apart.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from protocol.base.platform.gpu import upload
from protocol.training.data.shards import FIRST, TOKEN_ID, UNTRAINED


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    """Token ids: `[rows, sequence_length]`."""
    targets: Tensor
    """The ids to predict, in one dimension: one for each input that `trained` names."""
    trained: Tensor | None
    """Indices into the flattened inputs of those whose next token has a loss. None means all."""
    positions: Tensor | None
    """Each input's place in its example, if some row packs several. None sees another."""
    starts: Tensor | None
    """With `positions`: where each example begins in the flattened inputs, and then their count,
    in int32."""

    @classmethod
    def of(cls, rows: Tensor, device: torch.device | None = None) -> Self:
        """`rows` are on the CPU, where their flags can be read without waiting for the device."""
        device = device or rows.device
        mask, is_first = loss_mask(rows), rows.numpy()[:, :-1] & FIRST != 0
        rows = upload(rows, device)
        inputs, targets = rows[:, :-1] & TOKEN_ID, (rows[:, 1:] & TOKEN_ID).flatten()
        trained = positions = starts = None
        if not mask.all():
            trained = upload(torch.from_numpy(np.flatnonzero(mask)), device)
            targets = targets[trained]
        if is_first[:, 1:].any():
            is_first[:, 0] = True
            bounds = np.append(np.flatnonzero(is_first), is_first.size)
            places = np.arange(is_first.size) - np.repeat(bounds[:-1], np.diff(bounds))
            positions = upload(torch.from_numpy(places).view(inputs.shape), device)
            starts = upload(torch.from_numpy(bounds).int(), device)
        return cls(inputs, targets, trained, positions, starts)

    def pick(self, values: Tensor) -> Tensor:
        """From a value for each input, in one dimension, those that have a target."""
        return values if self.trained is None else values[self.trained]


def loss_mask(rows: Tensor) -> npt.NDArray[np.bool_]:
    """Whether each input's next token has a loss: `[rows, sequence_length]`."""
    mask: npt.NDArray[np.bool_] = rows.numpy()[:, 1:] & (UNTRAINED | FIRST) == 0
    return mask


def trained_tokens(rows: Tensor) -> int:
    return int(loss_mask(rows).sum())


def loss_share(rows: Tensor, page: Tensor) -> float:
    """The weight of these rows' mean loss in the mean loss of their page."""
    return trained_tokens(rows) / max(trained_tokens(page), 1)
