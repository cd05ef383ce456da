"""What a miner's log says while it trains, which may be for an hour between two rounds."""

import asyncio
import logging
import math

from node.miner.inner_loop import InnerLoop, LocalWork
from node.miner.training_thread import TrainingThread
from protocol.run import Run
from protocol.state.clock import Clock
from protocol.training.steps import StepStats
from protocol.training.trainer import Trainer

log = logging.getLogger(__name__)

LINE_SECONDS = 60.0


class ProgressLog:
    def __init__(
        self, run: Run, clock: Clock, inner_loop: LocalWork, thread: TrainingThread
    ) -> None:
        self.trouble: str | None = None
        """Set while none of our steps has a finite gradient."""
        self.unit = "tokens" if isinstance(inner_loop, InnerLoop) else "steps"
        """An own loop's batches are not ours to count."""
        self._run = run
        self._clock = clock
        self._inner_loop = inner_loop
        self._thread = thread

    async def run(self) -> None:
        if isinstance(trainer := self._inner_loop.trainer, Trainer):
            text = "training on %s: a step has %d row(s), and a pass holds %d"
            log.info(text, trainer.device, self._run.spec.inner.batch_size, trainer.micro_batch)
        now = asyncio.get_running_loop().time
        since = now()
        while True:
            await asyncio.sleep(LINE_SECONDS)
            stats = await self._thread.between_steps(self._inner_loop.take_recent_stats)
            if stats.steps:
                self._tell(stats, now() - since)
            if stats.steps or self._inner_loop.is_resting or not self._inner_loop.is_training:
                since = now()

    def _tell(self, stats: StepStats, seconds: float) -> None:
        coming = self._run.round_at(self._clock.block) + 1
        if self._run.is_over(coming):
            return  # The run's summary is the last word.
        has_failed = stats.skipped == stats.steps
        boundary = f"round {coming}'s boundary is {self._clock.when(self._run.boundary(coming))}"
        log.info(
            "step %s: loss %s, %s; %s",
            f"{self._inner_loop.steps:,}",
            "nan" if has_failed else "unknown" if math.isnan(stats.loss) else f"{stats.loss:.3f}",
            f"{stats.tokens / seconds:,.0f} tokens/s"
            if self.unit == "tokens"
            else f"{stats.steps / seconds:,.1f} steps/s",
            boundary,
        )
        problem = (
            f"{stats.skipped} of our last {stats.steps} steps had a gradient that is not finite, "
            "and changed nothing. If it goes on, try --no-compile, undo any overclocking or change "
            "the GPU; if other miners see it too, the run's learning rate is too high"
        )
        self.trouble = problem if has_failed else None
        if stats.skipped:
            log.warning("%s", problem)
