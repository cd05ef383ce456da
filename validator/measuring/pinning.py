"""Keeping on disk the shards that sealing and measuring read, so that neither needs the Hub."""

from protocol.base.retry import BackgroundJob
from protocol.run import Run
from protocol.state.clock import Clock
from protocol.state.shard_cache import ShardCache
from protocol.training.data.pages import VALIDATORS, WINDOW_BLOCKS


class ShardPins:
    """The validators' shards of this window and the next, and the held-out ones."""

    def __init__(self, run: Run, clock: Clock, shards: ShardCache) -> None:
        self.job = BackgroundJob("fetch data", self._fetch, clock.block_seconds)
        self.job.request()
        self._run = run
        self._clock = clock
        self._shards = shards

    async def held_out_ready(self) -> None:
        corpus = self._shards.corpus
        while not all(map(corpus.has, corpus.manifest.held_out)):
            await self._clock.pause()

    async def _fetch(self) -> None:
        corpus, run = self._shards.corpus, self._run
        block = run.round_at(self._clock.block) * run.spec.blocks_per_round
        aheads = (0, run.spec.blocks_per_round, WINDOW_BLOCKS)  # the next round may have new data
        now, soon, later = (corpus.shards_for(VALIDATORS, block + ahead) for ahead in aheads)
        held_out = corpus.manifest.held_out if run.spec.publish.eval_pages else ()
        await self._shards.keep_ready(dict.fromkeys([*now, *held_out, *soon, *later]))
