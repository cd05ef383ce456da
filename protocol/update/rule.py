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
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from protocol.base.errors import InvalidError
from protocol.base.platform import gpu
from protocol.base.reasons import Code
from protocol.update import mean, packing, rounding, sizes
from protocol.update.config import Bits, UpdateConfig
from protocol.update.layout import Layout, Span
from protocol.update.packing import MAX_VALUE, Bytes, Floats, Kind
from protocol.update.rounding import Blocks, Chunk, Rounded

T = TypeVar("T")


class Sent(NamedTuple):
    """One member's payload for one part, and the inner steps that it holds."""

    payload: Bytes
    steps: int


class UpdateRule:
    """Holds no state, so threads may share it. Bad bytes raise `InvalidError`."""

    def __init__(self, config: UpdateConfig, layout: Layout) -> None:
        self.config = config
        self.layout = layout
        self.card: torch.device | None = None
        """Where `encode` and `apply` do their work, a chunk at a time. The values stay on the host,
        so a model of any size takes the same small room there."""

    def payload_length(self, span: Span) -> int:
        return self._length(span, self.config.bits)

    def result_length(self, span: Span) -> int:
        return self._length(span, self.config.result_bits)

    def piece_length(self, index: int) -> int:
        return self.config.piece_length(self.layout.pieces[index].size)

    def encode(self, span: Span, values: Tensor) -> bytes:
        """Non-finite values give a payload that `check` refuses as non-finite."""
        values = values.detach().float()
        return self._on_card(partial(self._encode, span, values, self.config.bits), values.device)

    def check(self, span: Span, payload: Bytes) -> None:
        """Raises unless `reduce` can take it. This reads only the scales."""
        trained, statistics = self._open(span, payload, self.config.bits)
        if not (trained.scales.any() or statistics.any()):
            raise InvalidError("all of its values are zero; send what training gave", Code.ALL_ZERO)

    def decode(self, span: Span, payload: Bytes) -> Tensor:
        return self._decode(span, payload, self.config.bits)

    def decode_result(self, span: Span, result: Bytes) -> Tensor:
        return self._decode(span, result, self.config.result_bits)

    def reduce(self, span: Span, sent: Sequence[Sent], max_rms: float = math.inf) -> bytes:
        """`sent` comes in roster order. The decoded result is no longer than `max_rms`."""
        blocks, shares = _blocks(self.layout, span), mean.shares_of([each.steps for each in sent])
        opened = [self._open(span, each.payload, self.config.bits) for each in sent]
        result = np.zeros(span.size, np.float32)
        self._merge([each for each, _ in opened], shares, blocks, result[: blocks.size])
        result[blocks.size :] = _mean_of_statistics([each for _, each in opened], shares)
        while True:
            encoded = self._encode(span, torch.from_numpy(result), self.config.result_bits)
            # Rounding adds noise, and so length: the limit is for what peers will decode.
            rms = self.rms(span, encoded) if max_rms < math.inf else 0
            if rms <= max_rms or not rms:
                return encoded
            result[: blocks.size] *= 0.99 * max_rms / rms

    def step(self, span: Span, weights: Tensor, momentum: Tensor | None, result: Tensor) -> None:
        """Nesterov's method in place, with the result as the gradient. All three are the span's."""
        beta, rate, trained = (
            self.config.outer_momentum,
            self.config.outer_rate,
            self._trained(span),
        )
        if trained < span.size:
            weights[trained:] = result[trained:]
        room = weights.new_empty(min(trained, most := rounding.chunk_values(weights.device)))
        for start in range(0, trained, most):
            chunk = slice(start, min(start + most, trained))
            update, spare = result[chunk].to(weights.device), room[: chunk.stop - start]
            if momentum is not None:
                moved = momentum[chunk].mul_(beta).add_(update)
                update = torch.mul(moved, beta, out=spare).add_(update)
            weights[chunk].sub_(update if rate == 1 else torch.mul(update, rate, out=spare))

    def apply(
        self, span: Span, result: Bytes, held: Span, weights: Tensor, momentum: Tensor | None
    ) -> None:
        """`step` with a span's result, where it overlaps the `held` weights and momentum. A chunk
        of them changes only once its step is whole."""
        trained, statistics = self._open(span, result, self.config.result_bits)
        blocks, state = (
            _blocks(self.layout, span),
            [e for e in (weights, momentum) if e is not None],
        )

        def step(chunk: Chunk | None, device: torch.device) -> None:
            inside = chunk.values if chunk else slice(blocks.size, span.size)
            whole = Span(span.start + inside.start, span.start + inside.stop)
            if both := whole.overlap(held):
                values = trained.decoded(chunk, device) if chunk else torch.tensor(statistics)
                ours = [each[both.within(held).slice] for each in state]
                there = [each.to(device) for each in ours]
                moving = None if momentum is None else there[1]
                self.step(both, there[0], moving, values[both.within(whole).slice])
                for own, stepped in zip(ours, there, strict=True):
                    own.copy_(stepped)

        for chunk in blocks.chunks(self.card or weights.device):
            self._on_card(partial(step, chunk), weights.device)
        step(None, weights.device)

    def public(self, weights: Tensor, momentum: Tensor | None) -> Tensor:
        """The weights that miners train from, and at which the factors are measured."""
        public = empty(len(weights)) if weights.is_cpu else torch.empty_like(weights)
        if momentum is None:
            return public.copy_(weights)
        for start in range(0, len(weights), most := rounding.chunk_values(weights.device)):
            chunk = slice(start, start + most)
            torch.mul(momentum[chunk], -self.config.lookahead, out=public[chunk]).add_(
                weights[chunk]
            )
        return public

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

    def rms(self, span: Span, result: Bytes) -> float:
        """Of a result's trained values. It checks the result, and keeps nothing of it."""
        norms = self._open(span, result, self.config.result_bits)[0].norms()
        return _total(norms) / math.sqrt(max(span.size, 1))

    def _on_card(self, work: Callable[[torch.device], T], otherwise: torch.device) -> T:
        """Training may have left the card no room. The bits are the same either way."""
        if self.card:
            with suppress(torch.OutOfMemoryError), gpu.beside_training(self.card):
                return work(self.card)
        return work(otherwise)

    def _trained(self, span: Span) -> int:
        return min(max(self.layout.trained - span.start, 0), span.size)

    def _merge(
        self, members: Sequence[Rounded], shares: Sequence[float], blocks: Blocks, total: Floats
    ) -> None:
        """Makes `total`, which comes as zeros, the clipped and lengthened mean of each tensor."""
        norms = [member.norms() for member in members]
        clipped = mean.clipped(norms, shares)
        for member, before, after in zip(members, norms, clipped, strict=True):
            member.add_to(total, _ratios(after, before))
        of_sum = rounding.norms(torch.from_numpy(total), blocks)
        wanted = [
            mean.wanted_norm(norm, added, shares, self.config.result_norm)
            for norm, *added in zip(of_sum, *clipped, strict=True)
        ]
        factors = blocks.spread(_ratios(wanted, of_sum))
        for chunk in blocks.chunks():
            rows = total[chunk.values].reshape(-1, chunk.width)
            rows *= factors[chunk.blocks, None]
            rows.clip(-MAX_VALUE, MAX_VALUE, out=rows)

    def _length(self, span: Span, bits: Bits) -> int:
        blocks = _blocks(self.layout, span)
        return sizes.HEADER_BYTES + blocks.payload_bytes(bits) + 4 * (span.size - blocks.size)

    def _encode(
        self, span: Span, values: Tensor, bits: Bits, card: torch.device | None = None
    ) -> bytes:
        blocks, head = _blocks(self.layout, span), packing.header(Kind.ROWS, bits, span.size)
        statistics = values[blocks.size : span.size].cpu().numpy().astype("<f4").tobytes()
        return b"".join([head, rounding.encode(values, blocks, bits, card), statistics])

    def _open(self, span: Span, payload: Bytes, bits: Bits) -> tuple[Rounded, Floats]:
        """The trained values and the statistics, once all is checked."""
        blocks, view, length = (
            _blocks(self.layout, span),
            memoryview(payload),
            self._length(span, bits),
        )
        if len(view) != length:
            raise InvalidError(f"wrong length: {len(view)} bytes, but the part has {length}")
        if (count := packing.read_header(view, Kind.ROWS, bits)) != span.size:
            raise InvalidError(f"wrong length: {count} values, but the part has {span.size}")
        stop = sizes.HEADER_BYTES + blocks.payload_bytes(bits)
        statistics = np.frombuffer(view[stop:], "<f4")
        if not np.isfinite(statistics).all():
            raise InvalidError("non-finite values: a statistic is NaN or infinite", Code.DIVERGED)
        return Rounded(view[sizes.HEADER_BYTES : stop], blocks, bits), statistics

    def _decode(self, span: Span, payload: Bytes, bits: Bits) -> Tensor:
        (trained, statistics), values = self._open(span, payload, bits), empty(span.size)
        trained.decode(array := values.numpy())
        array[self._trained(span) :] = statistics
        return values


@lru_cache(4096)
def _blocks(layout: Layout, span: Span) -> Blocks:
    """Those of the span's trained values."""
    return Blocks(each.shape for each in layout.segments(span) if not each.is_statistics)


def empty(size: int) -> Tensor:
    """numpy asks the kernel for huge pages, which are much quicker to fill for the first time."""
    return torch.from_numpy(np.empty(size, np.float32))


def _total(norms: Sequence[float]) -> float:
    return math.sqrt(math.fsum(each * each for each in norms))


def _ratios(wanted: Sequence[float], norms: Sequence[float]) -> list[float]:
    return [each / norm if norm else 0.0 for each, norm in zip(wanted, norms, strict=True)]


def _mean_of_statistics(values: Sequence[Floats], shares: Sequence[float]) -> Floats:
    """In float64, so that a value on which all members agree stays exactly what it is."""
    total = np.zeros(len(values[0]))
    for each, share in zip(values, shares, strict=True):
        total += each.astype(np.float64) * share
    return (total / math.fsum(shares)).astype(np.float32)
