"""The update rule of a model with running statistics, such as BatchNorm's.

They are measurements, and no steps. A variance of a million may lie beside one of a thousandth, so
a codec's shared scale would lose the small one, and outer momentum would carry it below zero. So
they have the last part to themselves. Members send their values, not their changes, in float32,
and the weighted mean replaces the old values. It always lies among the members' own.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from protocol.base.errors import InvalidError
from protocol.base.reasons import Code
from protocol.update import packing, sizes
from protocol.update.config import UpdateConfig
from protocol.update.layout import Layout
from protocol.update.packing import Bytes, Floats, Kind
from protocol.update.rule import Device, Stretch, UpdateRule, WeightedPayload, check_weights

_BITS = 32


class _Layout(Layout):
    def __init__(self, shapes: Mapping[str, tuple[int, ...]], parts: int | None) -> None:
        super().__init__(shapes, parts)
        trained = self.size - math.prod(shapes[self.names[-1]])
        self._bounds = [
            *sizes.part_bounds(trained, min(self.parts, sizes.MAX_PARTS - 1)),
            self.size,
        ]
        self.parts = len(self._bounds) - 1


class RuleWithStatistics(UpdateRule):
    """The statistics are the last of `shapes`, by name."""

    def __init__(self, config: UpdateConfig, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(config, _Layout(shapes, config.parts))
        self._last = self.layout.parts - 1
        self._length = sizes.HEADER_BYTES + 4 * self.layout.length(self._last)

    def max_payload(self, index: int) -> int:
        return self._length if index == self._last else super().max_payload(index)

    def max_result(self, index: int) -> int:
        return self._length if index == self._last else super().max_result(index)

    def encode(self, index: int, values: Tensor) -> bytes:
        if index != self._last:
            return super().encode(index, values)
        return packing.header(Kind.DENSE, _BITS, len(values)) + self._array(index, values).tobytes()

    def stretches(self, index: int, payload: Bytes) -> Iterable[Stretch]:
        """Statistics are checked, but are no part of an update. Honest members' are nearly the
        same, and may be so large that every update would look like a copy."""
        if index != self._last:
            return super().stretches(index, payload)
        self._read(payload)
        return ()

    def result_stretches(self, index: int, result: Bytes) -> Iterable[Stretch]:
        is_last = index == self._last
        return self.stretches(index, result) if is_last else super().result_stretches(index, result)

    def reduce(
        self,
        index: int,
        shares: Iterable[WeightedPayload],
        caps: Sequence[float],
        device: Device = "cpu",
    ) -> bytes:
        if index != self._last:
            return super().reduce(index, shares, caps, device)
        # In float64, so that a value on which all members agree stays exactly what it is.
        total, roster_weight = np.zeros(self.layout.length(index)), 0.0
        for share in shares:
            check_weights(share)
            total += self._read(share.payload).astype(np.float64) * share.weight
            roster_weight += share.weight
        return self.encode(index, torch.from_numpy(total / (roster_weight or 1)))

    def step(self, index: int, piece: Bytes, result: Bytes, device: Device = "cpu") -> bytes:
        if index != self._last:
            return super().step(index, piece, result, device)
        return self.first_piece(index, torch.from_numpy(self._read(result).copy()))

    def _read(self, payload: Bytes) -> Floats:
        count = packing.read_header(payload, Kind.DENSE, _BITS)
        if (count, len(payload)) != (self.layout.length(self._last), self._length):
            raise InvalidError(
                f"wrong length: {len(payload)} bytes, but the statistics take {self._length}"
            )
        values = np.frombuffer(payload, "<f4", offset=sizes.HEADER_BYTES)
        if not np.isfinite(values).all():
            raise InvalidError("non-finite values: a statistic is NaN or infinite", Code.DIVERGED)
        return values
