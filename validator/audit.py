"""The audit: does a contribution fit the pages that its miner claims better than other pages?"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, count

import torch
from torch import Tensor

from protocol.errors import InvalidError
from protocol.incentives import Audit
from protocol.messages import as_reason
from protocol.spec import RunSpec
from protocol.training.evaluator import Evaluator
from protocol.training.pages import Corpus
from protocol.update.rule import UpdateRule
from validator.draws import chance, draw
from validator.evidence import Base, Claim, Contribution
from validator.history import Finding, History
from validator.probe import Probe
from validator.standing import DOUBT_LIMIT, doubt, expected_fit

MIN_ROWS = 8
"""With fewer of the miner's rows, an audit measures but expects nothing."""
STRETCHES = 4
"""Each quarter of a row is ranked on its own, so that training on one earns only a quarter."""
SUSPECT_ODDS = 4
"""How much likelier the lot falls on a miner that was never audited, or is in doubt."""


class Auditor:
    """One call at a time: it loads weights into the evaluator."""

    def __init__(
        self, spec: RunSpec, rule: UpdateRule, evaluator: Evaluator, corpus: Corpus
    ) -> None:
        self._knobs = spec.incentives
        self._rule = rule
        self._evaluator = evaluator
        self._corpus = corpus

    def draw(self, round: int, members: Sequence[str], history: History, entropy: str) -> list[str]:
        """In order of priority: by turns the member that has waited longest, and one by lot.

        The first reaches everyone in time. The second leaves nobody safe just after an audit.
        """

        def lot(hotkey: str) -> float:
            record = history.miners.get(hotkey)
            suspect = not (record and record.findings) or doubt(record) > 1
            odds = SUSPECT_ODDS if suspect else 1
            return -math.log(chance("audit", entropy, round, hotkey)) / odds

        def waiting_since(hotkey: str) -> float:
            record = history.miners.get(hotkey)
            return record.waiting_since if record else math.inf

        by_lot = sorted(set(members), key=lot)
        queues, drawn = (sorted(by_lot, key=waiting_since), by_lot), list[str]()
        for place in range(min(self._knobs.audits, len(by_lot))):
            queue = queues[(history.turn + place) % 2]
            drawn.append(next(hotkey for hotkey in queue if hotkey not in drawn))
        return drawn

    def audit(
        self,
        round: int,
        base: Base,
        contribution: Contribution,
        claims: Sequence[Claim],
        entropy: str,
        history: History | None = None,
    ) -> Audit:
        """`history` is that from before this round. Without it no fit is expected."""
        hotkey, history = contribution.hotkey, history or History()
        if flaw := self._flaw(contribution, claims):
            return Audit(hotkey=hotkey, passed=False, reason=flaw)
        own, control = self._rows(hotkey, claims, f"{entropy}/{round}")
        probe = Probe(self._rule, self._evaluator, base, torch.stack([*own, *control]))
        gains = probe.gains(contribution)
        fit, error = fit_of(gains, len(own))
        expected = expected_fit(history, hotkey, contribution.tokens) if len(own) >= MIN_ROWS else 0
        finding = Finding(passed=True, fit=fit, error=error, expected=expected)
        passed = doubt(history.miners.get(hotkey), finding) < DOUBT_LIMIT
        gain = float(gains[len(own) :].mean())
        return Audit(
            hotkey=hotkey,
            passed=passed,
            reason=_reason(finding, passed),
            rows=len(own),
            gain=gain,
            extra_gain=float(gains[: len(own)].mean()) - gain,
            fit=fit,
            error=error,
            expected=expected,
        )

    def _flaw(self, contribution: Contribution, claims: Sequence[Claim]) -> str | None:
        if not any(claim.pages for claim in claims):
            return "it claims no pages"
        try:
            for index in range(self._rule.layout.parts):
                self._rule.decode(index, contribution.payload(index))
        except InvalidError as error:
            return as_reason(error)
        return None

    def _rows(
        self, hotkey: str, claims: Sequence[Claim], entropy: str
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Distinct rows of the claimed pages, and control rows from the very same shards."""
        batch, wanted = self._corpus.batch_size, self._knobs.audit_rows
        ends = list(accumulate(claim.pages * batch for claim in claims))
        picks = (draw("row", entropy, hotkey, attempt) % ends[-1] for attempt in count())
        own, sources = [], []
        for pick in _first_distinct(picks, min(wanted, ends[-1])):
            place = bisect_right(ends, pick)
            claim = claims[place]
            page, row = divmod(pick - ends[place] + claim.pages * batch, batch)
            own.append(self._corpus.page(hotkey, claim.block, claim.block_hash, page)[row].clone())
            sources.append(claim.block)
        control = [
            self._corpus.page(hotkey, sources[n % len(own)], f"control/{entropy}", n)[0].clone()
            for n in range(wanted)
        ]
        return own, control


def fit_of(gains: Tensor, own: int) -> tuple[float, float]:
    """The rank-biserial correlation of the first `own` rows against the rest, and its error.

    Ranks bound what one row can add, so a few rows learned by heart do not stand in for many.
    The error is the spread that the fit has if the rows are dealt to the two sides at random.
    """
    stretches = torch.stack([stretch.mean(1) for stretch in gains.chunk(STRETCHES, dim=1)])
    ranks = (stretches[:, :, None] - stretches[:, None, :]).sign().mean(dim=(0, 2))
    fit = float(ranks[:own].mean() - ranks[own:].mean())
    # The spread is least when the stretches are independent; ties must not feign precision.
    spread = max(float(ranks.std()), math.sqrt(1 / (3 * len(stretches))))
    return min(max(fit, -1.0), 1.0), spread * math.sqrt(1 / own + 1 / (len(gains) - own))


def _first_distinct(values: Iterable[int], number: int) -> Iterator[int]:
    seen: set[int] = set()
    for value in values:
        if len(seen) == number:
            return
        if value not in seen:
            seen.add(value)
            yield value


def _reason(finding: Finding, passed: bool) -> str:
    measured = f"its fit to the pages it claims is {finding.fit:.2f} +/- {finding.error:.2f}"
    if not finding.expected:
        return f"{measured}; there is too little yet to compare that with"
    compared = f"{measured}, where other miners' work calls for {finding.expected:.2f}"
    if passed:
        return compared
    return f"{compared}; its audits show too little training on them. Train on every page claimed"
