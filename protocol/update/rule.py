"""The arithmetic of a sync, on spans of the flat weights.

1. A member `encode`s its progress, and keeps no rounding error.
2. A reducer `reduce`s what the members sent of its part: it clips, averages and rounds again.
3. Every peer takes the outer `step` with the results.

Steps 2 and 3 give the same bits on every machine. So sums are of whole numbers or run in a fixed
order, and each multiplication and addition is an operation of its own, which nothing can fuse.

Running statistics, such as BatchNorm's, are measurements and no steps. A variance of a million may
lie beside one of a thousandth, and momentum would carry it below zero. So members send their values
in float32, and the weighted mean replaces the old ones.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from protocol.base.errors import InvalidError
from protocol.base.reasons import Code
from protocol.update import packing, rounding, sizes
from protocol.update.config import Bits, UpdateConfig
from protocol.update.layout import Layout, Segment, Span
from protocol.update.mean import clipped_mean, shares_of
from protocol.update.packing import Bytes, Kind


class Sent(NamedTuple):
    """One member's payload for one part, and the inner steps that it holds."""

    payload: Bytes
    steps: int


class UpdateRule:
    """Holds no state, so threads may share it. Bad bytes raise `InvalidError`."""

    def __init__(self, config: UpdateConfig, layout: Layout) -> None:
        self.config = config
        self.layout = layout

    def payload_length(self, span: Span) -> int:
        return sum(_length(each, self.config.bits) for each in self.layout.segments(span))

    def result_length(self, span: Span) -> int:
        return sum(_length(each, self.config.result_bits) for each in self.layout.segments(span))

    def piece_length(self, index: int) -> int:
        return self.config.piece_length(self.layout.pieces[index].size)

    def encode(self, span: Span, values: Tensor) -> bytes:
        """Non-finite values give a payload that `check` refuses as non-finite."""
        return b"".join(
            _encode(each, values[each.span.within(span).slice], self.config.bits)
            for each in self.layout.segments(span)
        )

    def check(self, span: Span, payload: Bytes) -> None:
        """Raises unless `reduce` can take it. This reads only the scales."""
        peak = 0.0
        for each, data in self._split(span, payload, self.config.bits):
            if each.is_statistics:
                peak += float(_decode(each, data, self.config.bits).abs().max())
            else:
                peak += float(rounding.read_scales(data, each.shape, self.config.bits).max())
        if not peak:
            raise InvalidError("all of its values are zero; send what training gave", Code.ALL_ZERO)

    def decode(self, span: Span, payload: Bytes) -> Tensor:
        return self._decode(span, payload, self.config.bits)

    def decode_result(self, span: Span, result: Bytes) -> Tensor:
        return self._decode(span, result, self.config.result_bits)

    def reduce(self, span: Span, sent: Sequence[Sent], max_rms: float = math.inf) -> bytes:
        """`sent` comes in roster order. The result is shortened to `max_rms`, if it is longer."""
        config, steps = self.config, [each.steps for each in sent]
        splits = (self._split(span, each.payload, config.bits) for each in sent)
        means = []
        for column in zip(*splits, strict=True):
            segment = column[0][0]
            values = [_decode(segment, data, config.bits) for _, data in column]
            if segment.is_statistics:
                means.append((segment, _mean_of_statistics(values, steps), 0.0))
            else:
                means.append((segment, *clipped_mean(values, steps, config.result_norm)))
        rms = math.sqrt(math.fsum(norm * norm for *_, norm in means) / span.size)
        for segment, mean, _ in means if rms > max_rms else ():
            mean.mul_(1 if segment.is_statistics else max_rms / rms)
        return b"".join(_encode(each, mean, config.result_bits) for each, mean, _ in means)

    def step(self, span: Span, weights: Tensor, momentum: Tensor | None, result: Tensor) -> None:
        """Nesterov's method in place, with the result as the gradient. All three are the span's."""
        beta, trained = self.config.outer_momentum, self._trained(span)
        weights[trained:] = result[trained:]
        for chunk in packing.chunks(trained):
            update = result[chunk]
            if momentum is not None:
                update = (momentum[chunk].mul_(beta).add_(update) * beta).add_(update)
            if self.config.outer_rate != 1:
                update = update * self.config.outer_rate
            weights[chunk].sub_(update)

    def public(self, weights: Tensor, momentum: Tensor | None) -> Tensor:
        """The weights that miners train from, and at which the factors are measured."""
        if momentum is None:
            return weights.clone()
        return (momentum * -self.config.lookahead).add_(weights)

    def piece(self, weights: Tensor, momentum: Tensor | None = None) -> bytes:
        """One piece of the global state. No momentum means zeros."""
        rows = [weights]
        if self.config.outer_momentum:
            rows.append(torch.zeros(len(weights)) if momentum is None else momentum)
        arrays = (row.detach().to("cpu", torch.float32).contiguous().numpy() for row in rows)
        head = packing.header(Kind.PIECE, 32 * len(rows), len(weights))
        return b"".join([head, *(array.data for array in arrays)])

    def open_piece(self, index: int, piece: Bytes) -> tuple[Tensor, Tensor | None]:
        """Copies of the weights and, if the run has any, of the outer momentum."""
        size = self.layout.pieces[index].size
        count = packing.read_header(piece, Kind.PIECE, 64 if self.config.outer_momentum else 32)
        if count != size or len(piece) != self.piece_length(index):
            raise InvalidError(
                f"wrong length: {len(piece)} bytes for {count} weights, "
                f"but this piece takes {self.piece_length(index)} bytes for {size}"
            )
        rows = np.frombuffer(piece, "<f4", offset=sizes.HEADER_BYTES).reshape(-1, size)
        weights, *momentum = (torch.from_numpy(row.copy()) for row in rows)
        return weights, momentum[0] if momentum else None

    def rms(self, span: Span, values: Tensor) -> float:
        """Of a span's trained values. Its last digits differ between machines."""
        return float(torch.linalg.vector_norm(values[: self._trained(span)])) / math.sqrt(span.size)

    def _trained(self, span: Span) -> int:
        return min(max(self.layout.trained - span.start, 0), span.size)

    def _decode(self, span: Span, payload: Bytes, bits: Bits) -> Tensor:
        values = torch.empty(span.size)
        for each, data in self._split(span, payload, bits):
            values[each.span.within(span).slice] = _decode(each, data, bits)
        return values

    def _split(self, span: Span, payload: Bytes, bits: Bits) -> Iterator[tuple[Segment, Bytes]]:
        segments, view = self.layout.segments(span), memoryview(payload)
        lengths = [_length(each, bits) for each in segments]
        if len(view) != sum(lengths):
            raise InvalidError(f"wrong length: {len(view)} bytes, but the part has {sum(lengths)}")
        for segment, length in zip(segments, lengths, strict=True):
            yield segment, view[:length]
            view = view[length:]


def _length(segment: Segment, bits: Bits) -> int:
    if segment.is_statistics:
        return 4 * segment.span.size
    return rounding.payload_bytes(segment.shape, bits)


def _encode(segment: Segment, values: Tensor, bits: Bits) -> bytes:
    if segment.is_statistics:
        return values.cpu().numpy().astype("<f4").tobytes()
    return rounding.encode(values.view(segment.shape), bits)


def _decode(segment: Segment, data: Bytes, bits: Bits) -> Tensor:
    if not segment.is_statistics:
        return rounding.decode(data, segment.shape, bits).view(-1)
    values = torch.from_numpy(np.frombuffer(data, "<f4").copy())
    if not values.isfinite().all():
        raise InvalidError("non-finite values: a statistic is NaN or infinite", Code.DIVERGED)
    return values


def _mean_of_statistics(values: Sequence[Tensor], steps: Sequence[int]) -> Tensor:
    """In float64, so that a value on which all members agree stays exactly what it is."""
    total, shares = torch.zeros(len(values[0]), dtype=torch.float64), shares_of(steps)
    for each, share in zip(values, shares, strict=True):
        total.add_(each.double().mul_(share))
    return total.mul_(1 / math.fsum(shares)).float()
