"""Whether a round has harmed the model: by who reduced it, and by the loss on rows that no miner
could foresee."""

import math
from collections.abc import Container, Iterable, Sequence

import torch
from torch import Tensor

from protocol.messages import Seal
from protocol.spec import RunSpec
from protocol.state.global_state import GlobalState
from protocol.sync.log import Entry
from protocol.training.data.pages import Corpus
from protocol.training.evaluator import Scorer
from validator.measuring.worker import ModelWorker

MIN_ROWS = 8
RUINOUS_RISE = 0.5
"""A share of the loss. Outer momentum overshoots, so honest rounds may raise it a little."""
SURE_ERRORS = 3


class HarmCheck:
    def __init__(
        self,
        spec: RunSpec,
        state: GlobalState,
        worker: ModelWorker,
        corpus: Corpus,
        distrusted: Container[str],
    ) -> None:
        self.distrusted = distrusted
        """The reducers that have signed something false."""
        self._spec = spec
        self._state = state
        self._worker = worker
        self._corpus = corpus

    def is_falsified(self, entries: Iterable[Entry]) -> bool:
        """Whether proven liars reduced most of it, as a lying coordinator can arrange."""
        moved = [each for entry in entries for each in entry.outcomes if each.members]
        theirs = sum(each.span.size for each in moved if each.reducer in self.distrusted)
        return 2 * theirs > sum(each.span.size for each in moved)

    async def rise(self, base: Seal, seal: Seal, entropy: str) -> float:
        """The share by which `seal`'s state surely raises the loss; 0 if the run tries no rows."""
        wanted, corpus = self._spec.incentives.check_rows, self._corpus
        if wanted < MIN_ROWS:
            return 0.0

        def measure(evaluator: Scorer) -> Sequence[Tensor]:
            block, pages = seal.round * self._spec.blocks_per_round, -(-wanted // corpus.batch_size)
            rows = torch.cat([corpus.fresh_page("trial", block, entropy, n) for n in range(pages)])
            losses = []
            for each in (base, seal):
                self._state.give_weights(each, evaluator.write_weights)
                losses.append(evaluator.token_losses(rows[:wanted]).mean(1))
            return losses

        with self._state.store.holding([*base.pieces, *seal.pieces]):
            before, after = await self._worker.with_model(measure)
        rises = after - before
        surely = float(rises.mean() - SURE_ERRORS * rises.std() / math.sqrt(len(rises)))
        # Under one nat, a share of the loss would make much of nothing.
        return surely / max(float(before.mean()), 1) if math.isfinite(surely) else math.inf
