"""What a model makes of some rows, for weights that are put together part by part."""

from collections.abc import Callable

from torch import Tensor

from protocol.training.data.batch import trained_tokens
from protocol.training.evaluator import Evaluator
from protocol.update.rule import UpdateRule
from validator.measuring.cores import Cores
from validator.measuring.inputs import Base, Contribution
from validator.measuring.whitening import Whitener

NUDGE = 0.25
"""Gains hardly depend on it from 0.02 to 0.6. A small one would be lost in bfloat16."""


class RowLosses:
    """Losses and gains are in nats, one for each token of each row.

    Under a loss mask they are scaled up, so that their mean is still that of a trained token.
    """

    def __init__(
        self,
        rule: UpdateRule,
        evaluator: Evaluator,
        base: Base,
        rows: Tensor,
        cores: Cores | None = None,
    ) -> None:
        self._each_part = cores.map if cores else map
        self._rule = rule
        self._evaluator = evaluator
        self._base = base
        self._rows = rows

    def before(self) -> Tensor:
        return self._losses(self._weights)

    def after(self, piece: Callable[[int], bytes]) -> Tensor:
        """With the weights of another state, given by its pieces."""
        return self._losses(lambda index: self._rule.open_piece(index, piece(index))[0])

    def moved(self, contribution: Contribution, step: float) -> Tensor:
        """With `step` times this one contribution applied."""

        def weights(index: int) -> Tensor:
            values = self._rule.decode(index, contribution.payload(index))
            return self._weights(index).sub_(values, alpha=step)

        return self._losses(weights)

    def gains(self, contribution: Contribution, scale: float = 1.0) -> Tensor:
        """How fast the loss falls along `scale` times the contribution.

        Stepping both ways cancels the curvature, which says nothing of where it was trained.
        """
        back, forth = (self.moved(contribution, way * NUDGE * scale) for way in (-1, 1))
        return ((back - forth) / (2 * NUDGE)).nan_to_num(0, 0, 0)

    def marks(self, contribution: Contribution, whitener: Whitener) -> Tensor:
        """Gains along the whitened contribution, on a scale of their own."""
        layout, evaluator = self._rule.layout, self._evaluator
        for index in range(layout.parts):
            values = self._rule.decode(index, contribution.payload(index))
            evaluator.load_span(layout.span(index), values)
        whitener.whiten()
        # With no second copy of the model: from D to W + D, and from there to 2W - (W + D).
        for index in range(layout.parts):
            evaluator.add_span(layout.span(index), self._weights(index), 1)
        back = self._token_losses()
        for index in range(layout.parts):
            evaluator.add_span(layout.span(index), self._weights(index).mul_(2), -1)
        return (back - self._token_losses()).nan_to_num(0, 0, 0)

    def _weights(self, index: int) -> Tensor:
        return self._rule.open_piece(index, self._base.piece(index))[0]

    def _losses(self, weights: Callable[[int], Tensor]) -> Tensor:
        def load(index: int) -> None:
            self._evaluator.load_span(self._rule.layout.span(index), weights(index))

        list(self._each_part(load, range(self._rule.layout.parts)))
        return self._token_losses()

    def _token_losses(self) -> Tensor:
        losses = self._evaluator.token_losses(self._rows).double()
        return losses * (losses.numel() / max(trained_tokens(self._rows), 1))


def load_base(rule: UpdateRule, evaluator: Evaluator, base: Base) -> None:
    for index in range(rule.layout.parts):
        evaluator.load_span(rule.layout.span(index), rule.open_piece(index, base.piece(index))[0])
