"""The global weights and the outer momentum, on the host."""

from collections.abc import Callable, Iterator

from torch import Tensor

from protocol.update.layout import Span
from protocol.update.packing import Bytes
from protocol.update.rule import UpdateRule, empty


class OuterState:
    """Its values are arbitrary until `load`. It copies no more than it is asked for."""

    def __init__(self, rule: UpdateRule, allocate: Callable[[int], Tensor] = empty) -> None:
        self._rule, size = rule, rule.layout.size
        self._rows = allocate(size * (2 if rule.config.outer_momentum else 1)).split(size)

    def load(self, piece: Callable[[int], bytes]) -> None:
        for index, span in enumerate(self._rule.layout.pieces):
            stored = self._rule.open_piece(index, piece(index))
            for ours, values in zip(self._view(span), stored, strict=True):
                if ours is not None and values is not None:
                    ours.copy_(values)

    def piece(self, span: Span) -> bytes:
        return self._rule.piece(*self._view(span))

    def step(self, span: Span, result: Bytes) -> None:
        self._rule.apply(span, result, span, *self._view(span))

    def public(self, span: Span) -> Tensor:
        """A copy."""
        return self._rule.public(*self._view(span))

    def stretches(self, span: Span) -> Iterator[tuple[Span, Tensor]]:
        """The public weights of a span of any size, a little at a time."""
        return ((each, self.public(each)) for each in span.stretches())

    def _view(self, span: Span) -> tuple[Tensor, Tensor | None]:
        weights, *momentum = (row[span.slice] for row in self._rows)
        return weights, momentum[0] if momentum else None
