"""The syncs of a swarm in one process: the product's rule and bytes, with no network."""

from collections.abc import Mapping

import torch
from torch import Tensor

from protocol.update.config import UpdateConfig
from protocol.update.layout import Layout, Span
from protocol.update.rule import Sent, UpdateRule
from protocol.update.sizes import MIN_PART_VALUES

Tensors = Mapping[str, Tensor]


class Progress:
    """A miner's live weights, and as flat weights the reference from which its progress counts."""

    def __init__(self, weights: Tensors) -> None:
        self._live: list[tuple[Span, Tensor]] = []
        start = 0
        for name in sorted(weights):
            values = weights[name].view(-1)
            self._live.append((Span(start, start := start + len(values)), values))
        self.reference = torch.cat([values for _, values in self._live])

    def send(self, span: Span) -> Tensor:
        """The progress since that span's last send, unrounded, with a gradient's sign."""
        live, reference = torch.cat(self._views(span)), self.reference[span.slice]
        progress = reference - live
        reference.copy_(live)
        return progress

    def apply(self, span: Span, public: Tensor) -> None:
        """Moves to the span's new public weights, and keeps the progress that is not yet sent."""
        views, reference = self._views(span), self.reference[span.slice]
        moved = torch.cat(views).sub_(reference).add_(public)
        torch._foreach_copy_(views, moved.split([len(view) for view in views]))
        reference.copy_(public)

    def _views(self, span: Span) -> list[Tensor]:
        return [
            values[inside.within(own).slice]
            for own, values in self._live
            if (inside := own.overlap(span))
        ]


class Exchange:
    """`members` are their live weights, which start alike. Each reduces an equal part."""

    def __init__(
        self, config: UpdateConfig, members: list[Tensors], *, has_statistics: bool = False
    ) -> None:
        shapes = {name: tuple(values.shape) for name, values in members[0].items()}
        layout = Layout(shapes, 1, config.fragments, has_statistics=has_statistics)
        self.fragments, self._trained = layout.fragments, layout.trained
        self._rule = UpdateRule(config, _cut_into_parts(layout, len(members), has_statistics))
        self._progress = [Progress(each) for each in members]
        self.weights = self._progress[0].reference.clone()
        """The global ones."""
        self.public = self.weights.clone()
        self._momentum = torch.zeros_like(self.weights) if config.outer_momentum else None
        self.first_progress = torch.zeros_like(self.weights)
        """What the first member last sent, before rounding."""
        self.bytes_moved = 0
        """By a member that is in every sync: its contributions, and the results."""
        self._sent_at = {span: [0] * len(members) for span in self.fragments}
        self._results: dict[Span, bytes] = {}

    def send(self, span: Span, steps: list[int]) -> None:
        """`steps` are each member's so far. One that has taken none since its last send skips."""
        sent = []
        for progress, now, then in zip(self._progress, steps, self._sent_at[span], strict=True):
            if now > then:
                values, first = progress.send(span), max(self._trained, span.start)
                values[first - span.start :] = progress.reference[first : span.stop]
                if progress is self._progress[0]:
                    self.first_progress[span.slice] = values
                sent.append(Sent(self._rule.encode(span, values), now - then))
        self._sent_at[span] = list(steps)
        if sent:
            self._results[span] = self._rule.reduce(span, sent)
            self.bytes_moved += len(sent[0].payload) + len(self._results[span])

    def apply(self, span: Span) -> None:
        """The result of that fragment's last send, if it is still on its way."""
        if result := self._results.pop(span, None):
            weights = self.weights[span.slice]
            momentum = None if self._momentum is None else self._momentum[span.slice]
            self._rule.step(span, weights, momentum, self._rule.decode_result(span, result))
            self.public[span.slice] = self._rule.public(weights, momentum)
            for progress in self._progress:
                progress.apply(span, self.public[span.slice])

    def finish(self, steps: list[int]) -> Tensor:
        """The global weights, once all that is still in the members' weights has been merged."""
        for span in self.fragments:
            self.apply(span)
            self.send(span, steps)
            self.apply(span)
        return self.weights


def _cut_into_parts(layout: Layout, members: int, has_statistics: bool) -> Layout:
    """The same values, with each tensor split where a part ends.

    A reducer clips and lengthens what it has of a tensor. So on this layout one reduction of a
    whole fragment does the work of all its reducers, and a member encodes once and not for each.
    """
    segments = [
        segment
        for span in layout.fragments
        for part in layout.cut(span, [1] * max(min(members, span.size // MIN_PART_VALUES), 1))
        for segment in layout.segments(part)
    ]
    shapes = {f"{each.span.start:020}": each.shape for each in segments if not each.is_statistics}
    statistics = {"~": (layout.size - layout.trained,)} if has_statistics else {}
    return Layout(shapes | statistics, 1, has_statistics=has_statistics)
