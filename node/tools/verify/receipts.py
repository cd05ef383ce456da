"""Repeating a validator's published check of one member's receipts."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from node.monitor.observer import Observer
from protocol.base.errors import InvalidError, NotFoundError, UnavailableError
from protocol.messages import Manifest, ReceiptCheck, Seal
from protocol.state.frozen_base import BASE_FILE, fetch_base, model_config
from protocol.state.shard_cache import open_corpus
from protocol.training.config import LocalConfig
from protocol.training.evaluator import Evaluator
from protocol.update.rule import UpdateRule
from validator.auditing.receipt_aspects import BAR, HIGHEST_COSINE
from validator.auditing.receipt_sample import FALSE_SHARE, SECOND_LOOK, Sample
from validator.auditing.receipt_scores import load_midpoint, questions, score
from validator.auditing.round_audit import audit_entropy, claims_of

ROUNDING = 0.05
"""Cards differ by less than this in a mean cosine."""


class ReceiptReplay:
    """`open` it, give it each part of the round's outer step, and then call `repeat`."""

    def __init__(self, observer: Observer, rule: UpdateRule, scratch: Path) -> None:
        self._observer = observer
        self._rule = rule
        self._scratch = scratch

    async def open(self) -> None:
        run, hub = self._observer.run, self._observer.archive.hub
        await fetch_base(run.spec, hub, run.repo, self._scratch / BASE_FILE)

    @cached_property
    def _evaluator(self) -> Evaluator:
        config = model_config(self._observer.run.spec, self._scratch / BASE_FILE)
        return Evaluator(config, LocalConfig())

    def note_step(self, index: int, before: bytes, after: bytes) -> None:
        load_midpoint(self._rule, self._evaluator, index, before, after)

    async def repeat(
        self, seal: Seal, manifests: Sequence[Manifest], read: Callable[[str], bytes]
    ) -> str | None:
        """Of a member that lost pay by it, if there is one; otherwise of one at random."""
        observer, run = self._observer, self._observer.run
        try:
            report = await observer.report(await observer.archive.latest(), seal.round)
        except NotFoundError:
            return None
        checks = [each for each in report.receipts if each.rows and each.hotkey in seal.members]
        if report.checks is None or not checks:
            return None
        check = secrets.choice([each for each in checks if each.paid < 1] or checks)
        manifest = next(each for each in manifests if each.hotkey == check.hotkey)
        assert manifest.receipts
        count = run.spec.incentives.receipt_rows
        count *= SECOND_LOOK if check.rows > count else 1
        try:
            shards = await open_corpus(run, observer.archive.hub, self._scratch / "data")
            claims = await claims_of(manifest, observer.clock)
            entropy = await audit_entropy(seal, report.checks.block, observer.clock)
            committed = read(manifest.receipts.digest)
            asked = questions(shards.corpus, check.hotkey, claims, committed, entropy, count)
            rows = await shards.rows([each.place for each in asked])
        except UnavailableError as error:
            raise NotFoundError(f"its rows cannot be rebuilt: {error}") from None
        scores = await asyncio.to_thread(score, self._evaluator, asked, rows)
        ours = Sample(run.spec.incentives, scores, manifest.tokens, is_whole=True)
        return compare(check, ours, checks)


def compare(check: ReceiptCheck, ours: Sample, checks: Sequence[ReceiptCheck]) -> str:
    subject, drawn = f"{check.hotkey}'s receipts", len(ours.scores)
    if drawn != check.rows:
        raise InvalidError(f"the chain drew {drawn} of {subject}, and not {check.rows}")
    if max(abs(ours.cosine - check.cosine), abs(ours.trace - check.trace)) > ROUNDING:
        raise InvalidError(
            f"{subject} match at {ours.cosine:.2f}, with a trace of {ours.trace:.2f}; the "
            f"validator published {check.cosine:.2f} and {check.trace:.2f}"
        )
    if check.paid < 1 and not _could_cost_pay(ours, checks):
        raise InvalidError(f"the validator cut the pay for {subject}, and they hold")
    return (
        f"{check.rows} of {subject} match at {ours.cosine:.2f}, as the validator published "
        f"({check.outcome})"
    )


def _could_cost_pay(ours: Sample, checks: Sequence[ReceiptCheck]) -> bool:
    """Whether any row misses the highest bar that the other members could have set."""
    best, best_trace = max(each.cosine for each in checks), max(each.trace for each in checks)
    cosine = max(FALSE_SHARE * max(ours.level, best), BAR * HIGHEST_COSINE) + ours.control
    return any(
        each.cosine < cosine + ROUNDING
        or each.weakest < BAR * ours.level + ROUNDING
        or min(each.traces or [1]) < BAR * best_trace
        for each in ours.scores
    )
