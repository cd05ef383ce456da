"""The screening: which contributions are merged, and how far each may move the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from protocol.spec import RunSpec
from protocol.training.evaluator import Evaluator
from protocol.training.pages import Corpus
from protocol.update.rule import Share, Stretch, UpdateRule
from validator.entrants import Entrant, Usual, caps, misfits
from validator.evidence import Base, Contribution
from validator.history import History
from validator.likeness import Likeness
from validator.outline import Floats, outlines_of
from validator.probe import Probe
from validator.standing import barred_for, lately_caught
from validator.trial import MIN_ROWS, RUINOUS_RISE, TOLERATED_RISE, Trial

MAX_SEARCHES = 2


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


class Groundwork(NamedTuple):
    """What needs no contribution, and so can be done while they are still arriving."""

    trial: Trial | None
    result_sketch: Floats | None


class Screener:
    """Keep one for the run, since it remembers what could be replayed. One call at a time."""

    def __init__(
        self,
        spec: RunSpec,
        rule: UpdateRule,
        evaluator: Evaluator,
        corpus: Corpus,
        *,
        secret: str = "",
    ) -> None:
        self._spec = spec
        self._rule = rule
        self._evaluator = evaluator
        self._corpus = corpus
        self._secret = secret
        self._likeness = Likeness()

    def prepare(self, round: int, base: Base, entropy: str) -> Groundwork:
        return Groundwork(self._trial(round, base, entropy), self._result_sketch(base))

    def screen(
        self,
        round: int,
        base: Base,
        contributions: Sequence[Contribution],
        entropy: str,
        history: History,
        groundwork: Groundwork | None = None,
    ) -> Screening:
        """The roster keeps the order of `contributions`."""
        rejections = _barred(contributions, history)
        entrants, flaws = self._read([c for c in contributions if c.hotkey not in rejections])
        rejections |= flaws

        def left() -> list[Entrant]:
            return [entrant for entrant in entrants if entrant.hotkey not in rejections]

        trial, result_sketch = groundwork or self.prepare(round, base, entropy)
        rejections |= misfits(left(), after_skip=base.round < round - 1)
        if trial:
            rejections |= trial.useless(left(), lately_caught(history))
        rejections |= self._likeness.copies(left(), base.round, result_sketch)
        screening = self._merge(left(), rejections)
        if trial and screening.accepted:
            screening = self._without_harm(screening, left(), trial)
        merged = {member.hotkey for member in screening.accepted}
        self._likeness.note(round, [entrant for entrant in entrants if entrant.hotkey in merged])
        return screening

    def _read(self, contributions: Sequence[Contribution]) -> tuple[list[Entrant], dict[str, str]]:
        updates = {c.hotkey: partial(_read, self._rule.stretches, c.payload) for c in contributions}
        outlines, flaws = outlines_of(self._rule.layout, updates, self._secret)
        flaws |= {
            hotkey: "all of its values are zero; send the update that training gave"
            for hotkey, outline in outlines.items()
            if not outline.norm
        }
        entrants = [
            Entrant(each, outlines[each.hotkey], each.tokens / self._spec.inner.page_tokens)
            for each in contributions
            if each.hotkey not in flaws
        ]
        return entrants, flaws

    def _result_sketch(self, base: Base) -> Floats | None:
        if base.result is None:
            return None
        updates = {base.round: partial(_read, self._rule.result_stretches, base.result)}
        outlines, _ = outlines_of(self._rule.layout, updates, self._secret)
        return outlines[base.round].sketch if outlines else None

    def _trial(self, round: int, base: Base, entropy: str) -> Trial | None:
        wanted = self._spec.incentives.check_rows
        if wanted < MIN_ROWS:
            return None
        block, pages = round * self._spec.blocks_per_round, -(-wanted // self._corpus.batch_size)
        rows = torch.cat([self._corpus.page("trial", block, entropy, n) for n in range(pages)])
        return Trial(Probe(self._rule, self._evaluator, base, rows[:wanted]))

    def _merge(self, entrants: Sequence[Entrant], rejections: Mapping[str, str]) -> Screening:
        if not entrants:
            return Screening((), rejections)
        usual, limits = Usual.among(entrants), caps(entrants)
        accepted = tuple(Accepted(e.hotkey, usual.weight(e), usual.clip(e)) for e in entrants)

        def reduce(index: int) -> bytes:
            shares = (
                Share(entrant.contribution.payload(index), member.weight, member.clip)
                for entrant, member in zip(entrants, accepted, strict=True)
            )
            return self._rule.reduce(index, shares, limits)

        reduced = [reduce(index) for index in range(self._rule.layout.parts)]
        return Screening(accepted, rejections, limits, reduced)

    def _without_harm(self, whole: Screening, entrants: list[Entrant], trial: Trial) -> Screening:
        """Culprits are blamed only if the merge is much better without them."""
        rise, screening = trial.rise(whole.reduced), whole
        for _ in range(MAX_SEARCHES if rise > TOLERATED_RISE else 0):
            if not (culprits := trial.culprits(entrants)):
                break
            entrants = [entrant for entrant in entrants if entrant.hotkey not in culprits]
            screening = self._merge(entrants, {**screening.rejections, **culprits})
            if trial.rise(screening.reduced) < min(rise / 4, RUINOUS_RISE):
                return screening
        return whole if rise < RUINOUS_RISE else replace(whole, accepted=(), caps=(), reduced=())


def _read(
    decode: Callable[[int, bytes | memoryview], Iterable[Stretch]],
    payload: Callable[[int], bytes | memoryview],
    index: int,
) -> Iterable[Stretch]:
    return decode(index, payload(index))


def _barred(contributions: Sequence[Contribution], history: History) -> dict[str, str]:
    return {
        each.hotkey: f"it failed an audit, and is left out of {rounds} more sealed round(s)"
        for each in contributions
        if (rounds := barred_for(history, history.miners.get(each.hotkey)))
    }
