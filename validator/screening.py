"""The screening: which contributions are merged, and how far each may move the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from protocol.errors import InvalidError
from protocol.messages import as_reason
from protocol.spec import RunSpec
from protocol.training.evaluator import Evaluator
from protocol.training.pages import Corpus
from protocol.update.rule import Share, UpdateRule
from validator.evidence import Base, Contribution
from validator.history import History
from validator.outline import outline_of


class Accepted(NamedTuple):
    hotkey: str
    weight: float
    clip: float


@dataclass(frozen=True)
class Screening:
    accepted: tuple[Accepted, ...]
    """In roster order. With nobody, the round is skipped."""
    rejections: Mapping[str, str]
    caps: tuple[float, ...] = ()
    reduced: Sequence[bytes] = ()


class Screener:
    def __init__(
        self,
        spec: RunSpec,
        rule: UpdateRule,
        evaluator: Evaluator,
        corpus: Corpus,
        *,
        secret: str = "",
    ) -> None:
        self._rule = rule

    def screen(
        self,
        round: int,
        base: Base,
        contributions: Sequence[Contribution],
        entropy: str,
        history: History,
    ) -> Screening:
        rejections, members, outlines = {}, [], []
        for each in contributions:
            try:
                outline = outline_of(self._rule, each)
            except InvalidError as error:
                rejections[each.hotkey] = as_reason(error)
                continue
            if not outline.norm:
                rejections[each.hotkey] = "all of its values are zero"
                continue
            members.append(each)
            outlines.append(outline)
        if not members:
            return Screening((), rejections)
        norm, tokens = median(o.norm for o in outlines), median(m.tokens for m in members)
        accepted = tuple(
            Accepted(m.hotkey, min(m.tokens / tokens, 1.5), min(1.5 * norm / o.norm, 1.0))
            for m, o in zip(members, outlines, strict=True)
        )
        peaks = np.median([o.peaks for o in outlines], axis=0)
        caps = tuple((2 * np.maximum(peaks, np.median(peaks))).tolist())
        reduced = [
            self._rule.reduce(
                index,
                (
                    Share(m.payload(index), a.weight, a.clip)
                    for m, a in zip(members, accepted, strict=True)
                ),
                caps,
            )
            for index in range(self._rule.layout.parts)
        ]
        return Screening(accepted, rejections, caps, reduced)
