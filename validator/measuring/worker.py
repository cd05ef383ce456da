"""The validator's model, and what it puts on it: screening, audits and held-out loss."""

import asyncio
import math
import threading
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from protocol.messages import Audit, Manifest, Quality, Seal
from protocol.messages.reduction import payload_of
from protocol.peer import Peer
from protocol.training.data.pages import Corpus
from protocol.training.evaluator import Evaluator
from validator.auditing.mark_test import Auditor
from validator.history import History
from validator.measuring.inputs import Base, Claim, Contribution
from validator.screening.screener import Screener, Screening, ScreeningBaseline


class ModelWorker:
    """Call it from worker threads. There is one model, so calls take turns."""

    def __init__(self, peer: Peer, evaluator: Evaluator, corpus: Corpus) -> None:
        spec = peer.run.spec
        self.auditor = Auditor(spec, peer.rule, evaluator, corpus)
        self._screener = Screener(spec, peer.rule, evaluator, corpus, secret=peer.secret("sketch"))
        self._peer = peer
        self._evaluator = evaluator
        self._corpus = corpus
        self._stopwatch = asyncio.get_running_loop().time
        self._turn = threading.Lock()

    def prepare(self, round: int, base: Seal, entropy: str) -> ScreeningBaseline:
        with self._turn:
            return self._screener.prepare(round, self._base(base), entropy)

    def screen(
        self,
        round: int,
        base: Seal,
        manifests: Sequence[Manifest],
        entropy: str,
        history: History,
        baseline: ScreeningBaseline,
    ) -> Screening:
        contributions = [self._contribution(manifest) for manifest in manifests]
        with self._turn:
            return self._screener.screen(
                round, self._base(base), contributions, entropy, history, baseline
            )

    def audit(self, base: Seal, manifest: Manifest, claims: Sequence[Claim], entropy: str) -> Audit:
        contribution = self._contribution(manifest)
        with self._turn:
            return self.auditor.measure(
                manifest.round, self._base(base), contribution, claims, entropy
            )

    def measure(self, seal: Seal, entropy: str) -> tuple[Quality | None, Quality | None]:
        """The sealed model on held-out pages, and on a few training pages."""
        count = self._peer.run.spec.publish.eval_pages
        if not count:
            return None, None
        page = partial(self._corpus.page, "validator", seal.block, entropy)
        with self._turn:
            self._evaluator.load(self._peer.state.weights(seal))
            train = [page(counter) for counter in range(max(count // 8, 1))]
            return self._quality(self._corpus.held_out(count)), self._quality(train)

    def _quality(self, pages: Sequence[Tensor]) -> Quality | None:
        began = self._stopwatch()
        found = self._evaluator.metrics(pages)
        if not math.isfinite(found.loss + found.entropy):
            return None
        return Quality(
            loss=found.loss,
            entropy=found.entropy,
            accuracy=found.accuracy,
            tokens=found.tokens,
            seconds=self._stopwatch() - began,
        )

    def _contribution(self, manifest: Manifest) -> Contribution:
        payload = partial(payload_of, manifest, read=self._peer.store.get)
        return Contribution(manifest.hotkey, manifest.tokens, payload)

    def _base(self, seal: Seal) -> Base:
        store = self._peer.store
        has_result = seal.round > 0 and all(store.has(ref.digest) for ref in seal.reduced)
        return Base(
            seal.round,
            lambda index: store.get(seal.pieces[index]),
            (lambda index: store.get(seal.reduced[index].digest)) if has_result else None,
        )
