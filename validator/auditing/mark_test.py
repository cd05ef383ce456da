"""The audit: does a contribution fit the pages that its miner claims better than other pages?"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, cycle

import torch
from torch import Tensor

from protocol.base.errors import InvalidError
from protocol.base.schema import as_reason
from protocol.messages import Audit
from protocol.spec import RunSpec
from protocol.training.data.pages import VALIDATORS, Corpus, Place
from protocol.training.data.stretches import taken
from protocol.training.evaluator import Evaluator
from protocol.update.rule import UpdateRule
from validator.history import History, Record
from validator.history.credit import believed_tokens
from validator.history.standing import MIN_ROWS, doubt
from validator.measuring.inputs import Base, Claim, Contribution
from validator.measuring.row_losses import RowLosses, load_base
from validator.measuring.sampling import chance, distinct_draws
from validator.measuring.whitening import Whitener

STRETCHES = 4
"""Each quarter of a row is ranked on its own, so that training on one earns only a quarter."""
SUSPECT_ODDS = 4
"""How much likelier the lot falls on a miner that is in doubt."""
NEWCOMER_ODDS = 256
"""A miner that was never audited is drawn at once, so that a short career cannot slip through."""
ROWS_A_PASS = 4
"""The whitening takes one backward pass for so many of `audit_rows`."""
UNSENT_ERROR = 0.15
"""Where unsent progress stays in the weights, a contribution is largely earlier rounds' work. An
honest fit then swings from round to round, for several rounds on end, beyond its sampling error."""
WHITENING_TOKENS = 256
"""In each of those passes, or one row if that is longer."""


class Auditor:
    """One call at a time: it loads weights into the evaluator."""

    def __init__(
        self, spec: RunSpec, rule: UpdateRule, evaluator: Evaluator, corpus: Corpus
    ) -> None:
        self._config = spec.incentives
        self._blocks_per_round = spec.blocks_per_round
        self._newcomer_odds = NEWCOMER_ODDS if spec.has_receipts else SUSPECT_ODDS
        self._rule = rule
        self._evaluator = evaluator
        self._corpus = corpus
        self._whiteners: dict[tuple[int, str], Whitener] = {}

    def draw(self, round: int, members: Sequence[str], history: History, entropy: str) -> list[str]:
        """In order of priority: by turns the member that has waited longest, and one by lot.

        The first reaches everyone in time. The second leaves nobody safe just after an audit.
        """

        def lot(hotkey: str) -> float:
            record = history.miners.get(hotkey)
            if record and record.findings:
                odds = SUSPECT_ODDS if _is_in_doubt(record) else 1
            else:
                odds = self._newcomer_odds
            return -math.log(chance("audit", entropy, round, hotkey)) / odds

        def waiting_since(hotkey: str) -> float:
            record = history.miners.get(hotkey)
            return record.waiting_since if record else math.inf

        by_lot = sorted(set(members), key=lot)
        queues, drawn = (sorted(by_lot, key=waiting_since), by_lot), list[str]()
        for place in range(min(self._config.audits, len(by_lot))):
            queue = queues[(history.turn + place) % 2]
            drawn.append(next(hotkey for hotkey in queue if hotkey not in drawn))
        return drawn

    def measure(
        self,
        round: int,
        base: Base,
        contribution: Contribution,
        claims: Sequence[Claim],
        entropy: str,
        rows: Tensor | None = None,
    ) -> Audit:
        """It expects no fit yet, and so fails only what cannot be measured. `judge` comes next.

        `rows` are those at the audit's `places`. Without them, they are read from the corpus.
        """
        hotkey = contribution.hotkey
        if flaw := self._flaw(contribution, claims):
            return Audit(hotkey=hotkey, passed=False, reason=flaw)
        if rows is None:
            rows = self._corpus.read(self.places(round, hotkey, claims, entropy))
        own, control = rows[: -self._config.audit_rows], rows[-self._config.audit_rows :]
        whitener = self._whitener_for(round, base, f"{entropy}/{round}")
        marks = self._row_losses(base, [*own, *control]).marks(contribution, whitener)
        fit, error = fit_of(marks, len(own))
        if self._rule.config.unsent == "weights":
            error = math.hypot(error, UNSENT_ERROR)
        few = min(max(len(control) // 4, MIN_ROWS), len(own))
        gains = self._row_losses(base, [*own[:few], *control[:few]]).gains(contribution)
        gain = float(gains[few:].mean())
        return Audit(
            hotkey=hotkey,
            passed=True,
            reason="",
            rows=len(own),
            gain=gain,
            extra_gain=float(gains[:few].mean()) - gain,
            fit=fit,
            error=error,
        )

    def _row_losses(self, base: Base, rows: Sequence[Tensor]) -> RowLosses:
        return RowLosses(self._rule, self._evaluator, base, torch.stack(list(rows)))

    def _whitener_for(self, round: int, base: Base, entropy: str) -> Whitener:
        """One serves all of a round's audits."""
        key = (base.round, entropy)
        if key not in self._whiteners:
            self._whiteners.clear()
            corpus, block = self._corpus, round * self._blocks_per_round
            size = max(WHITENING_TOKENS // corpus.sequence_length, 1)
            wanted = size * math.ceil(self._config.audit_rows / ROWS_A_PASS)
            pages = range(math.ceil(wanted / corpus.batch_size))
            rows = torch.cat([corpus.fresh_page(VALIDATORS, block, entropy, n) for n in pages])
            load_base(self._rule, self._evaluator, base)
            self._whiteners[key] = Whitener(self._evaluator, rows[:wanted].split(size))
        return self._whiteners[key]

    def _flaw(self, contribution: Contribution, claims: Sequence[Claim]) -> str | None:
        if not any(claim.pages for claim in claims):
            return "it claims no pages"
        try:
            for index in range(self._rule.layout.parts):
                self._rule.decode(index, contribution.payload(index))
        except InvalidError as error:
            return as_reason(error)
        return None

    def places(self, round: int, hotkey: str, claims: Sequence[Claim], entropy: str) -> list[Place]:
        """Distinct rows of the claimed pages, and then control rows from the very same shards."""
        entropy = f"{entropy}/{round}"
        corpus, batch, wanted = self._corpus, self._corpus.batch_size, self._config.audit_rows
        ends = list(accumulate(claim.pages * batch for claim in claims))
        own, sources = [], []
        for pick in distinct_draws(wanted, ends[-1], "row", entropy, hotkey):
            place = bisect_right(ends, pick)
            claim = claims[place]
            page, row = divmod(pick - ends[place] + claim.pages * batch, batch)
            own.append(corpus.places(hotkey, claim.block, claim.block_hash, page, claim.rows)[row])
            dealt = taken(claim.rows, 1, after=page * batch + row)
            sources.append((corpus.shards_for(hotkey, claim.block, dealt), claim.block))
        control = [
            corpus.drawn(shards, hotkey, block, f"control/{entropy}", n)[0]
            for n, (shards, block) in zip(range(wanted), cycle(sources))
        ]
        return own + control


def _is_in_doubt(record: Record) -> bool:
    """A claim that is not believed in full needs audits, be it a liar's or a fast miner's."""
    return doubt(record) > 1 or believed_tokens(record)[-1] < record.entries[-1].tokens / 2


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
