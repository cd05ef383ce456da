"""The validator's one model, which replays and all measurements take turns to use."""

import asyncio
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import ParamSpec, TypeVar

from torch import Tensor

from protocol.base.errors import UnavailableError
from protocol.messages import Quality, Seal
from protocol.state.global_state import GlobalState
from protocol.training.config import InnerConfig
from protocol.training.data.pages import VALIDATORS, Corpus
from protocol.training.evaluator import Scorer
from protocol.training.parallel import ShardedScorer, trainer_beside
from protocol.training.steps import ReplayTrainer

P = ParamSpec("P")
T = TypeVar("T")


class ModelWorker:
    def __init__(self, state: GlobalState, evaluator: Scorer, corpus: Corpus) -> None:
        self._state = state
        self._evaluator = evaluator
        self._corpus = corpus
        self._stopwatch = asyncio.get_running_loop().time
        self._turn = threading.Lock()
        self._trainer: ReplayTrainer | None = None
        self._is_replaying = False
        self._parked: Tensor | None = None
        """A replay's weights, while the model is needed for something else."""

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `work`, which loads weights into the model, on a thread and with nobody else.

        If the caller gives up, so does the work, within one pass: sealing never waits for an audit
        or an evaluation whose time has run out.
        """
        abandoned, evaluator = threading.Event(), self._evaluator

        def in_turn() -> T:
            with self._turn:
                evaluator.is_abandoned = abandoned.is_set
                try:
                    evaluator.check_wanted()
                    if self._is_replaying and self._parked is None:
                        room = self._state.scratch.empty(self._state.rule.layout.size)
                        evaluator.read_weights(room)
                        self._parked = room
                    return work(*args, **kwargs)
                finally:
                    evaluator.is_abandoned = lambda: False

        try:
            return await asyncio.to_thread(in_turn)
        finally:
            abandoned.set()

    async def with_model(self, work: Callable[[Scorer], T]) -> T:
        return await self.run(work, self._evaluator)

    async def with_trainer(self, inner: InnerConfig, work: Callable[[ReplayTrainer], T]) -> T:
        """One step of a replay, with the weights as its last step left them. Other work goes in
        between, so it waits for one step at most."""

        def in_turn() -> T:
            with self._turn:
                ours = self._evaluator
                self._trainer = self._trainer or trainer_beside(ours, inner)
                if self._parked is not None:
                    ours.write_weights(self._parked)
                self._is_replaying, self._parked = True, None
                return work(self._trainer)

        return await asyncio.to_thread(in_turn)

    def release_trainer(self) -> None:
        """The replay has ended."""
        self._is_replaying, self._parked = False, None

    async def close(self) -> None:
        """Send the other ranks home, if there are any, once their work has ended."""
        if isinstance(self._evaluator, ShardedScorer):
            self.release_trainer()
            await self.run(self._evaluator.trainer.close)

    async def evaluate(
        self, seal: Seal, pages: int, entropy: str
    ) -> tuple[Quality | None, Quality | None]:
        """The sealed model on so many held-out pages, and on a few training pages."""

        def evaluate() -> tuple[Quality | None, Quality | None]:
            if not pages:
                return None, None
            if not all(map(self._corpus.has, self._corpus.manifest.held_out)):
                raise UnavailableError("the held-out shards have not been fetched yet")
            page = partial(self._corpus.fresh_page, VALIDATORS, seal.block, entropy)
            self._state.give_weights(seal, self._evaluator.write_weights)
            train = [page(counter) for counter in range(max(pages // 8, 1))]
            return self._held_out(pages), self._quality(train)

        return await self.run(evaluate)

    def _held_out(self, pages: int) -> Quality | None:
        """A mixture's sources share the pages evenly, and count by their share of the corpus."""
        sources = [source for source in self._corpus.manifest.sources if source.held_out]
        if not sources:
            return self._quality(self._corpus.held_out(pages))
        found = {}
        for source in sources:
            quality = self._quality(self._corpus.held_out(max(pages // len(sources), 1), source))
            if quality is None:
                return None
            found[source.name] = quality
        weights = [source.tokens for source in sources]
        return Quality(
            loss=fmean((each.loss for each in found.values()), weights),
            entropy=fmean((each.entropy for each in found.values()), weights),
            accuracy=fmean((each.accuracy for each in found.values()), weights),
            tokens=sum(each.tokens for each in found.values()),
            seconds=sum(each.seconds for each in found.values()),
            sources={name: each.loss for name, each in found.items()},
        )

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
