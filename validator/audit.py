"""The audit: does a contribution fit the pages that its miner claims better than other pages?"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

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
from validator.history import History
from validator.probe import Probe

NUDGE = 0.25


class Auditor:
    def __init__(
        self, spec: RunSpec, rule: UpdateRule, evaluator: Evaluator, corpus: Corpus
    ) -> None:
        self._spec = spec
        self._rule = rule
        self._corpus = corpus
        self._probe = Probe(rule, evaluator, corpus)

    def draw(self, round: int, members: Sequence[str], history: History, entropy: str) -> list[str]:
        order = sorted(members, key=lambda hotkey: chance(entropy, round, hotkey))
        return order[: self._spec.incentives.audits]

    def audit(
        self,
        round: int,
        base: Base,
        contribution: Contribution,
        claims: Sequence[Claim],
        entropy: str,
        history: History | None = None,
    ) -> Audit:
        hotkey = contribution.hotkey
        if not any(claim.pages for claim in claims):
            return Audit(hotkey=hotkey, passed=False, reason="it claims no pages")
        own = self._own_rows(hotkey, claims, entropy)
        rows = torch.cat([own, self._probe.fresh_rows(hotkey, claims[0].block, entropy, len(own))])

        def losses(step: float) -> Tensor:
            def weights(index: int) -> Tensor:
                values = self._rule.decode(index, contribution.payload(index))
                return self._probe.base_weights(base, index).sub_(values, alpha=step)

            return self._probe.losses(weights, rows).mean(1)

        try:
            gains = ((losses(-NUDGE) - losses(NUDGE)) / (2 * NUDGE)).nan_to_num(0, 0, 0).double()
        except InvalidError as error:
            return Audit(hotkey=hotkey, passed=False, reason=as_reason(error))
        mine, control = gains.chunk(2)
        extra = float(mine.mean() - control.mean())
        spread = math.sqrt(float(mine.var() + control.var()) / len(own))
        passed = len(own) < 16 or extra >= -5 * spread
        return Audit(
            hotkey=hotkey,
            passed=passed,
            reason=f"it gains {extra:.3g} nats a token more on its own pages than on others",
            rows=len(own),
            gain=float(control.mean()),
            extra_gain=extra,
            error=spread,
        )

    def _own_rows(self, hotkey: str, claims: Sequence[Claim], entropy: str) -> Tensor:
        ends, rows = list(accumulate(claim.pages for claim in claims)), []
        for sample in range(self._spec.incentives.audit_rows):
            page, row = divmod(draw(entropy, hotkey, sample), self._corpus.batch_size)
            page %= ends[-1]
            place = bisect_right(ends, page)
            claim = claims[place]
            counter = page - (ends[place] - claim.pages)
            rows.append(self._corpus.page(hotkey, claim.block, claim.block_hash, counter)[row])
        return torch.stack(rows)
