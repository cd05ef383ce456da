"""A run's update rule: encode, reduce and the outer step, one part at a time.

`reduce` and `step` are pure functions of bytes, and give the same bytes on every machine and
device. So each multiplication and addition below is an operation of its own, which nothing can
fuse, and nothing is divided by a scalar, which CUDA turns into a multiplication.
"""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from protocol.base.errors import InvalidError
from protocol.update import exact, packing, sizes
from protocol.update.codec import Stretch
from protocol.update.config import UpdateConfig
from protocol.update.layout import Layout
from protocol.update.means import Device, LengthenedMean, RosterMean, SendersMean
from protocol.update.packing import MAX_VALUE, Bytes, Floats, Indices, Kind

__all__ = ["Device", "Stretch", "UpdateRule", "WeightedPayload", "tensor_spans"]

MAX_WEIGHT = 2.0**60
MIN_WEIGHT = 2.0**-60


class WeightedPayload(NamedTuple):
    """One member's payload for one part, and what the seal says of that member."""

    payload: Bytes
    weight: float
    """Its weight in the mean. Only the ratios matter."""
    clip: float
    """The factor, from 0 to 1, that its values are multiplied by."""


class UpdateRule:
    """Holds no state, so threads may share it. Bad bytes raise `InvalidError`."""

    def __init__(self, config: UpdateConfig, layout: Layout) -> None:
        self.config = config
        self.layout = layout
        self.codec = config.make_codec()

    def max_payload(self, index: int) -> int:
        return self.config.max_payload(self.layout.length(index))

    def max_result(self, index: int) -> int:
        return self.config.max_result(self.layout.length(index))

    def piece_length(self, index: int) -> int:
        return self.config.piece_length(self.layout.length(index))

    def encode(self, index: int, values: Tensor) -> bytes:
        """Non-finite values give a payload that `decode` refuses as non-finite."""
        return self.codec.encode(self._array(index, values))

    def decode(self, index: int, payload: Bytes) -> Tensor:
        return self._gather(index, self.stretches(index, payload))

    def stretches(self, index: int, payload: Bytes) -> Iterable[Stretch]:
        """What a payload sends, without the cost of spreading it over a whole part."""
        return self.codec.decode(payload, self.layout.length(index))

    def reduce(
        self,
        index: int,
        shares: Iterable[WeightedPayload],
        caps: Sequence[float],
        device: Device = "cpu",
    ) -> bytes:
        """The weighted mean of each coordinate's clipped and capped values.

        `shares` come in roster order. `caps` has one entry for each of the layout's tensors.
        """
        ends, limits = self._caps(index, caps)
        mean = self._mean(index, device)
        roster_weight = 0.0
        for share in shares:
            check_weights(share)
            roster_weight += share.weight
            for where, array in self.stretches(index, share.payload):
                values = torch.from_numpy(array).to(device)
                if share.clip != 1:
                    values.mul_(share.clip)
                for place, span in tensor_spans(where, len(values), ends):
                    values[span].clamp_(-limits[place], limits[place])
                mean.add(where, values, share.weight)
        return self.codec.encode_result(mean.finish(roster_weight))

    def decode_result(self, index: int, result: Bytes) -> Tensor:
        return self._gather(index, self.result_stretches(index, result))

    def result_stretches(self, index: int, result: Bytes) -> Iterable[Stretch]:
        return self._result_chunks(index, result)

    def first_piece(self, index: int, weights: Tensor) -> bytes:
        return self.piece(index, weights, None)

    def piece(self, index: int, weights: Tensor, momentum: Tensor | None) -> bytes:
        """One part of the global state, from that part's values. No momentum means zeros."""
        arrays = [self._array(index, weights)]
        if self.config.outer_momentum:
            momentum = torch.zeros(len(weights)) if momentum is None else momentum
            arrays.append(self._array(index, momentum))
        head = packing.header(Kind.PIECE, 32 * len(arrays), len(weights))
        return b"".join([head, *(array.data for array in arrays)])

    def open_piece(self, index: int, piece: Bytes) -> tuple[Tensor, Tensor | None]:
        """Copies of the weights and, if the run has any, of the outer momentum."""
        weights, *momentum = (torch.from_numpy(row.copy()) for row in self._rows(index, piece))
        return weights, momentum[0] if momentum else None

    def step(self, index: int, piece: Bytes, result: Bytes, device: Device = "cpu") -> bytes:
        """The piece after one step of Nesterov's method, with the result as the gradient."""
        old = self._rows(index, piece)
        # A BytesIO hands over its bytes without a copy, which a bytearray cannot.
        new = io.BytesIO(bytes(len(piece)))
        new.write(piece[: sizes.HEADER_BYTES])
        for chunk, width, gradient in self._gradients(index, result, device):
            state = torch.from_numpy(old[:, chunk].copy()).to(device)
            if self.config.outer_momentum:
                momentum = state[1].mul_(self.config.outer_momentum).add_(gradient)
                gradient.add_(momentum * self.config.outer_momentum)
            if width:
                gradient = exact.orthogonalise(gradient.view(-1, width)).reshape(-1)
            state[0].sub_(gradient.mul_(self.config.outer_rate))
            for row, values in enumerate(state.cpu().numpy()):
                new.seek(sizes.HEADER_BYTES + 4 * (row * old.shape[1] + chunk.start))
                new.write(values)
        return new.getvalue()

    def _array(self, index: int, values: Tensor) -> Floats:
        if values.shape != (self.layout.length(index),):
            raise ValueError(
                f"part {index} has {self.layout.length(index)} values, not {tuple(values.shape)}"
            )
        return values.detach().to("cpu", torch.float32).contiguous().numpy()

    def _gather(self, index: int, stretches: Iterable[Stretch]) -> Tensor:
        values = np.zeros(self.layout.length(index), np.float32)
        for where, array in stretches:
            values[where] = array
        return torch.from_numpy(values)

    def _caps(self, index: int, caps: Sequence[float]) -> tuple[list[int], list[float]]:
        """Where each of the part's tensors ends, and its cap."""
        if len(caps) != len(self.layout.names):
            raise InvalidError(f"{len(caps)} caps for {len(self.layout.names)} tensors")
        segments = self.layout.segments(index)
        limits = [min(caps[segment.tensor], MAX_VALUE) for segment in segments]
        if any(math.isnan(limit) or limit < 0 for limit in limits):
            raise InvalidError("a cap is negative or not a number")
        return [segment.span.stop for segment in segments], limits

    def _mean(self, index: int, device: Device) -> RosterMean | LengthenedMean:
        size, config = self.layout.length(index), self.config
        over_senders = config.mean == "senders" and not self.codec.sends_every_value
        mean = (SendersMean if over_senders else RosterMean)(size, device)
        if not config.result_norm:
            return mean
        matrices = [
            span for tensor, span in self.layout.segments(index) if self.layout.widths[tensor]
        ]
        return LengthenedMean(mean, RosterMean(size, device), matrices, config.result_norm)

    def _gradients(
        self, index: int, result: Bytes, device: Device
    ) -> Iterator[tuple[slice, int | None, Tensor]]:
        """A result in spans. A span with a width is a band of rows to orthogonalise."""
        if self.config.orthogonalise:
            values = self.decode_result(index, result).to(device)
            yield from ((span, width, values[span]) for span, width in self.layout.bands(index))
        else:
            for chunk, array in self._result_chunks(index, result):
                yield chunk, None, torch.from_numpy(array).to(device)

    def _result_chunks(self, index: int, result: Bytes) -> Iterator[tuple[slice, Floats]]:
        if len(result) > self.max_result(index):
            raise InvalidError(f"wrong length: {len(result)} bytes, over {self.max_result(index)}")
        return self.codec.decode_result(result, self.layout.length(index))

    def _rows(self, index: int, piece: Bytes) -> Floats:
        """A read-only view of a piece: a row of weights, then perhaps one of momentum."""
        size = self.layout.length(index)
        count = packing.read_header(piece, Kind.PIECE, 64 if self.config.outer_momentum else 32)
        if count != size or len(piece) != self.piece_length(index):
            raise InvalidError(
                f"wrong length: {len(piece)} bytes for {count} weights, "
                f"but this piece takes {self.piece_length(index)} bytes for {size}"
            )
        return np.frombuffer(piece, "<f4", offset=sizes.HEADER_BYTES).reshape(-1, size)


def check_weights(share: WeightedPayload) -> None:
    if not (share.weight == 0 or MIN_WEIGHT <= share.weight <= MAX_WEIGHT):
        raise InvalidError(f"merge weight {share.weight} is neither 0 nor within 2^-60 to 2^60")
    if not 0 <= share.clip <= 1:
        raise InvalidError(f"clip factor {share.clip} is not between 0 and 1")


def tensor_spans(
    where: slice | Indices, count: int, ends: Sequence[int]
) -> Iterator[tuple[int, slice]]:
    """Which of a stretch's `count` values lie in each of the tensors that have these ends."""
    if isinstance(where, slice):
        stops = [min(max(end - where.start, 0), count) for end in ends]
    else:
        stops = where.searchsorted(ends).tolist()
    for place, (start, stop) in enumerate(pairwise([0, *stops])):
        if stop > start:
            yield place, slice(start, stop)
