"""The weighted mean of one part of a roster's contributions, added up a member at a time."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from protocol.update import exact
from protocol.update.packing import MAX_VALUE, MIN_SCALE, Floats, Indices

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


class LengthenedMean:
    """A mean in which each matrix is scaled up to a share of a member's typical norm.

    The members' noise cancels in a mean, so the larger the roster, the shorter its mean and the
    further it can be trusted. Scaling it back up is an outer rate that follows the roster: near
    `share` times the root of its size where members differ by noise alone, and 1 where they agree.
    """

    def __init__(
        self, mean: RosterMean, squares: RosterMean, matrices: Iterable[slice], share: float
    ) -> None:
        self._mean = mean
        self._squares = squares
        self._matrices = matrices
        self._share = share

    def add(self, where: slice | Indices, values: Tensor, weight: float) -> None:
        self._squares.add(where, values * values, weight)
        self._mean.add(where, values, weight)

    def finish(self, roster_weight: float) -> Floats:
        mean = torch.from_numpy(self._mean.finish(roster_weight))
        # numpy's root is IEEE's, and torch's need not be.
        typical = torch.from_numpy(np.sqrt(self._squares.finish(roster_weight)))
        for span in self._matrices:
            length, wanted = exact.norm(mean[span]), self._share * exact.norm(typical[span])
            if MIN_SCALE < length < wanted:
                mean[span].mul_(wanted / length).clamp_(-MAX_VALUE, MAX_VALUE)
        return mean.numpy()


def _zeros(size: int, device: Device) -> Tensor:
    """numpy asks for huge pages, which are faster to touch for the first time than torch's."""
    return torch.from_numpy(np.zeros(size, np.float32)).to(device)


def _add_at(total: Tensor, where: slice | Indices, values: Tensor | float) -> None:
    if isinstance(where, slice):
        total[where].add_(values)
    else:
        places = torch.from_numpy(where).to(total.device)
        total.index_copy_(0, places, total.index_select(0, places).add_(values))
