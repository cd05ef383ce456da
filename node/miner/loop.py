"""The miner's round."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from node.miner import unmerged
from node.miner.contributor import Contributor
from node.miner.own_hand import rows_by_block
from node.miner.progress import ProgressLog
from node.miner.publishing import MinerPublisher
from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.retry import BackgroundJob, retry
from protocol.base.tasks import all_of, both
from protocol.messages import Manifest, Seal, Signed
from protocol.peer import Peer
from protocol.run import Round
from protocol.state.factor_rows import factor_rows
from protocol.state.shard_cache import ShardCache
from protocol.swarm.discovery import manifest_topic
from protocol.swarm.requests import Kind, Request

log = logging.getLogger(__name__)

HAND_OVER_SECONDS = 5.0
"""How long a miner that is told to stop stays for its last steps to be merged."""


class Miner:
    def __init__(
        self,
        peer: Peer,
        contributor: Contributor,
        shards: ShardCache,
        *,
        publish_weights: bool = False,
    ) -> None:
        self.peer = peer
        self.contributor = contributor
        self.publisher = MinerPublisher(
            peer.run,
            peer.me,
            peer.config,
            peer.clock,
            peer.view,
            peer.archive,
            peer.own_repo,
            peer.hub_plan.commit_every,
            peer.settings.folder,
        )
        self.progress = ProgressLog(
            peer.run, peer.clock, contributor.inner_loop, contributor.thread
        )
        self._shards = shards
        self._publish_weights = publish_weights
        self._unmerged_path = peer.settings.folder / unmerged.FILE
        self._prefetch = BackgroundJob("fetch data", self._fetch_shards, peer.rules.block_seconds)
        peer.state.save_disk()
        contributor.thread.start(contributor.weights.tend, contributor.inner_loop.step)

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        jobs = [self._prefetch.run(), self.progress.run(), *self.publisher.background_tasks()]
        return [self.contributor.thread.failure(), self._fetch_factor_rows(), *jobs]

    async def start(self) -> None:
        peer = self.peer
        self._prefetch.request()
        weights = self.contributor.weights
        if weights.is_detached:  # the owner has reopened the run
            weights.restart()
            weights.is_detached = False
        await self.contributor.thread.between_steps(self._resume)
        async with peer.clock.until(peer.clock.block + peer.run.spec.deadlines.collect):
            await weights.changed.wait_for(lambda: weights.measurement is None)
        await self.contributor.apply()
        peer.journal.show("waiting for the run to start")
        if peer.clock.block < peer.run.start_block:
            log.info("the run starts %s", peer.clock.when(peer.run.start_block))
        await peer.clock.reach(peer.run.start_block)
        await self.contributor.begin(peer.run.round_at(peer.clock.block) + 1)

    async def play_round(self, round: Round) -> None:
        peer = self.peer
        await self._train_until(round)
        peer.journal.enter("contribute")
        await peer.seals.catch_up()
        await self.contributor.apply()
        manifest = await self.contribute(round)
        peer.journal.enter("seal")
        # Side by side, since a validator that is down keeps us announcing until the close.
        await both(self.announce(round, manifest), self._follow(round, manifest))

    async def finish(self) -> None:
        contributor = self.contributor
        await contributor.apply()
        with contributor.inner_loop.lock:
            contributor.inner_loop.pause()
        contributor.weights.is_detached = True

    async def hand_over(self) -> None:
        """Before a stop, while the peer still takes part in syncs."""
        contributor, weights = self.contributor, self.contributor.weights
        contributor.inner_loop.is_leaving = True
        await contributor.thread.between_steps(lambda: None)  # the step that is under way
        with suppress(TimeoutError):
            async with asyncio.timeout(HAND_OVER_SECONDS):
                await self.peer.log.changed.wait_for(lambda: not weights.has_work)

    async def close(self) -> None:
        contributor = self.contributor
        contributor.inner_loop.is_leaving = True
        try:
            await contributor.thread.between_steps(self._save)
            await contributor.thread.between_steps(contributor.inner_loop.close)
        finally:
            contributor.thread.stop()

    async def contribute(self, round: Round) -> Signed[Manifest] | None:
        peer, has_work = self.peer, await self.contributor.has_work_for(round)
        if not has_work or peer.clock.block >= round.close or peer.view.has_settled(round):
            await self.contributor.begin(round.number + 1)
            return None
        return await self.contributor.contribute(round)

    async def announce(self, round: Round, manifest: Signed[Manifest] | None) -> None:
        """In the DHT, and to each validator: either is enough."""
        if manifest is None or self.peer.clock.block >= round.close:
            return
        peer = self.peer
        request = Request(Kind.ANNOUNCE, manifest.ref.digest, round.number)
        telling = (self._tell(each, request) for each in peer.view.validators if each != peer.me)
        async with peer.clock.until(round.close):
            await all_of(self._put_in_dht(round, manifest), *telling)

    def _save(self) -> None:
        """No validator could replay work that lies across a restart, so there it is dropped."""
        weights, run = self.contributor.weights, self.peer.run
        if run.spec.is_replayed:
            weights.tend()  # so that the trace has the last merges
        work = None if run.spec.is_replayed else weights.unmerged()
        weights.is_detached = True
        if work:
            unmerged.put(self._unmerged_path, work, self.peer.log.era)

    def _resume(self) -> None:
        weights = self.contributor.weights
        weights.tend()
        if work := unmerged.take(self._unmerged_path, self.peer.run.era):
            weights.resume(work)
            log.info("resumed from %s, with %d step(s)", self._unmerged_path, work.steps)

    async def _follow(self, round: Round, manifest: Signed[Manifest] | None) -> None:
        peer = self.peer
        _, seal = await both(self._publish_claims(manifest), peer.seals.follow(round))
        peer.journal.enter("apply")
        await self.contributor.apply()
        peer.journal.enter("train")
        self._log(round, seal, manifest)
        await self._publish(None)

    async def _publish_claims(self, manifest: Signed[Manifest] | None) -> None:
        if manifest:
            await self._publish(manifest.message)

    async def _put_in_dht(self, round: Round, manifest: Signed[Manifest]) -> None:
        peer = self.peer
        seconds = min((round.end - round.boundary) * peer.rules.block_seconds + 60, 86_000)
        with suppress(UnavailableError):
            topic = manifest_topic(peer.run.id, round.number)
            await peer.clients.transport.publish(topic, manifest.blob, seconds)

    async def _tell(self, validator: str, request: Request) -> None:
        while True:
            try:
                await self.peer.rpc.ask(validator, request, 0)
            except (UnavailableError, InvalidError) as error:
                log.debug("could not announce to %s: %s", validator, error)
                await asyncio.sleep(self.peer.rules.block_seconds)
            else:
                return

    async def _train_until(self, round: Round) -> None:
        peer = self.peer
        peer.journal.show("train")
        self._prefetch.request()
        if peer.clock.block < round.boundary:
            await self.contributor.resume(round.number)
        await peer.clock.reach(round.boundary)

    async def _fetch_factor_rows(self) -> None:
        """Training goes on under the old factors until the rows for the new ones are here."""
        peer, weights = self.peer, self.contributor.weights
        while True:
            await weights.changed.wait_for(lambda: (e := weights.measurement) and e.rows is None)
            if due := weights.measurement:
                block = peer.run.round_at(peer.clock.block) * peer.run.spec.blocks_per_round
                fetch = partial(factor_rows, self._shards, block, due.record.number)
                rows = await retry("fetch the factors' rows", fetch, peer.rules.block_seconds, None)
                weights.give_rows(due, block, rows)

    async def _publish(self, manifest: Manifest | None) -> None:
        """With the claims of the manifest just announced, or else of the steps since."""
        inner_loop, weights = self.contributor.inner_loop, None
        with inner_loop.lock:
            claims, digests = dict(inner_loop.claims), dict(inner_loop.digests)
            rows = self.contributor.hand.read(claims)
        if manifest:
            claims = dict(zip(manifest.block_list, manifest.page_counts, strict=True))
            rows = rows_by_block(manifest)
        if self._publish_weights:
            weights = self.peer.state.scratch.empty(self.peer.rule.layout.size)
            read = partial(inner_loop.trainer.read_weights, weights)
            await self.contributor.thread.between_steps(read)
        self.publisher.publish(self.peer.state.head.message.round, claims, digests, rows, weights)

    async def _fetch_shards(self) -> None:
        peer, corpus = self.peer, self._shards.corpus
        blocks = (peer.clock.block + ahead * peer.run.spec.blocks_per_round for ahead in range(3))
        coming = self.contributor.hand.coming
        needed = (each for at in blocks for each in corpus.shards_for(peer.me, at, coming(at)))
        await self._shards.keep_ready(dict.fromkeys(needed))

    def _log(
        self, round: Round, seal: Signed[Seal] | None, manifest: Signed[Manifest] | None
    ) -> None:
        if seal is None:
            log.info("round %d was skipped; our work goes into the next", round.number)
            return
        message = seal.message
        merged = manifest is not None and self.peer.me in message.members
        unit = self.progress.unit
        ours = "none of ours"
        if manifest and merged:
            work = manifest.message.tokens if unit == "tokens" else manifest.message.inner_step
            ours = f"our {work:,} {unit}"
        text = "round %d applied: %d members, %s, %g outer steps, state %s"
        steps, state = message.outer_steps, message.state_digest[:12]
        log.info(text, round.number, len(message.roster), ours, steps, state)
