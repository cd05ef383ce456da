"""The weighted mean of one part of a roster's contributions, added up a member at a time."""

import numpy as np
import torch
from torch import Tensor

from protocol.update.packing import MAX_VALUE, Floats, Indices

Device = torch.device | str


class RosterMean:
    """The plain mean: a coordinate that a member left out counts as its zero."""

    def __init__(self, size: int, device: Device) -> None:
        self._total = _zeros(size, device)

    def add(self, where: slice | Indices, values: Tensor, weight: float) -> None:
        """Overwrites `values`."""
        _add_at(self._total, where, values.mul_(weight))

    def finish(self, roster_weight: float) -> Floats:
        mean = self._total.mul_(1 / (roster_weight or 1))
        return mean.clamp_(-MAX_VALUE, MAX_VALUE).cpu().numpy()


class SendersMean(RosterMean):
    """Each coordinate's mean over the members who sent it."""

    def __init__(self, size: int, device: Device) -> None:
        super().__init__(size, device)
        self._weights = _zeros(size, device)

    def add(self, where: slice | Indices, values: Tensor, weight: float) -> None:
        super().add(where, values, weight)
        _add_at(self._weights, where, weight)

    def finish(self, roster_weight: float) -> Floats:
        total, weights = self._total.cpu().numpy(), self._weights.cpu().numpy()
        sent = np.flatnonzero(total != 0)
        total[sent] = (total[sent] / weights[sent]).clip(-MAX_VALUE, MAX_VALUE)
        return total


def _zeros(size: int, device: Device) -> Tensor:
    """numpy asks for huge pages, which are faster to touch for the first time than torch's."""
    return torch.from_numpy(np.zeros(size, np.float32)).to(device)


def _add_at(total: Tensor, where: slice | Indices, values: Tensor | float) -> None:
    if isinstance(where, slice):
        total[where].add_(values)
    else:
        places = torch.from_numpy(where).to(total.device)
        total.index_copy_(0, places, total.index_select(0, places).add_(values))
