"""The miner's round."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import torch

from node.miner.contributor import Contributor
from node.miner.inner_loop import LocalWork
from node.miner.own_hand import rows_by_block
from node.miner.progress import ProgressLog
from node.miner.publishing import MinerPublisher
from node.miner.training_thread import TrainingThread
from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.retry import BackgroundJob
from protocol.base.tasks import all_of, both
from protocol.messages import Manifest, Seal, Signed
from protocol.peer import Peer
from protocol.run import Round
from protocol.state.shard_cache import ShardCache
from protocol.swarm.discovery import manifest_topic
from protocol.swarm.requests import Kind, Request

log = logging.getLogger(__name__)

SAVE_BLOCKS = 50
"""A pre-empted miner loses at most this many blocks of its own steps."""


def contributor_for(
    peer: Peer, inner_loop: LocalWork, thread: TrainingThread, kind: type[Contributor] = Contributor
) -> Contributor:
    parts = (peer.run, peer.signer, peer.clock, peer.view, peer.state, peer.journal)
    return kind(*parts, peer.settings.folder, inner_loop, thread)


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
        self._prefetch = BackgroundJob("fetch data", self._fetch_shards, peer.rules.block_seconds)
        self._save_blocks = 0
        """How long the last save took."""
        peer.state.save_disk()
        contributor.thread.start(contributor.inner_loop.step)

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        jobs = [self._prefetch.run(), self.progress.run(), *self.publisher.background_tasks()]
        return [self.contributor.thread.failure(), *jobs]

    async def start(self) -> None:
        peer = self.peer
        self._prefetch.request()
        if self.contributor.base is None:
            await self.contributor.restore()
        await self.contributor.apply()
        peer.journal.show("waiting for the run to start")
        if peer.clock.block < peer.run.start_block:
            log.info("the run starts %s", peer.clock.when(peer.run.start_block))
        await peer.clock.reach(peer.run.start_block)
        await self.contributor.begin(peer.run.round_at(peer.clock.block) + 1)

    async def play_round(self, round: Round) -> None:
        peer = self.peer
        await self._train_until(round.boundary)
        peer.journal.enter("contribute")
        await peer.follower.catch_up()
        await self.contributor.apply()
        manifest = await self.contribute(round)
        peer.journal.enter("seal")
        # Side by side, since a validator that is down keeps us announcing until the close.
        await both(self.announce(round, manifest), self._follow(round, manifest))

    async def finish(self) -> None:
        await self.contributor.thread.between_steps(self.contributor.inner_loop.pause)
        await self.contributor.apply()

    async def close(self) -> None:
        contributor = self.contributor
        try:
            await contributor.thread.between_steps(contributor.inner_loop.pause)
            await contributor.save()
            await contributor.thread.between_steps(contributor.inner_loop.close)
        finally:
            contributor.thread.stop()

    async def contribute(self, round: Round) -> Signed[Manifest] | None:
        if self.peer.clock.block >= round.close or self.peer.view.has_settled(round):
            await self.contributor.begin(round.number + 1)
            return None
        manifest = await self.contributor.contribute(round)
        if manifest:
            await self.peer.store.add(manifest.blob)
        return manifest

    async def announce(self, round: Round, manifest: Signed[Manifest] | None) -> None:
        """In the DHT, and to each validator: either is enough."""
        if manifest is None or self.peer.clock.block >= round.close:
            return
        peer = self.peer
        request = Request(Kind.ANNOUNCE, manifest.ref.digest, round.number)
        telling = (self._tell(each, request) for each in peer.view.validators if each != peer.me)
        async with peer.clock.until(round.close):
            await all_of(self._put_in_dht(round, manifest), *telling)

    async def _follow(self, round: Round, manifest: Signed[Manifest] | None) -> None:
        peer = self.peer
        _, seal = await both(self._publish_claims(manifest), peer.follower.follow(round))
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

    async def _train_until(self, boundary: int) -> None:
        clock = self.peer.clock
        self.peer.journal.show("train")
        self._prefetch.request()
        # Not at the boundary: by now the last round's old state has left the disk.
        if self.contributor.inner_loop.steps and clock.block + self._save_blocks + 1 < boundary:
            await self._save()
        while clock.block + 3 * SAVE_BLOCKS // 2 <= boundary:
            await clock.reach(clock.block + SAVE_BLOCKS)
            await self._save()
        await clock.reach(boundary)

    async def _save(self) -> None:
        began = self.peer.clock.block
        await self.contributor.save()
        self._save_blocks = self.peer.clock.block - began

    async def _publish(self, manifest: Manifest | None) -> None:
        """With the claims of the manifest just announced, or else of the steps since."""
        inner_loop = self.contributor.inner_loop
        weights = torch.empty(self.peer.rule.layout.size) if self._publish_weights else None

        def look() -> tuple[dict[int, int], dict[int, str]]:
            if manifest is None and weights is not None:
                inner_loop.trainer.read_weights(weights)
            return dict(inner_loop.claims), dict(inner_loop.digests)

        claims, digests = await self.contributor.thread.between_steps(look)
        rows = self.contributor.hand.read(claims)
        if manifest:
            claims = dict(zip(manifest.block_list, manifest.page_counts, strict=True))
            rows = rows_by_block(manifest)
        if manifest and weights is not None:
            await asyncio.to_thread(weights.copy_, self.contributor.feedback.ref)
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
        ours = f"our {manifest.message.tokens:,} tokens" if manifest and merged else "none of ours"
        text = "round %d applied: %d members, %s, state %s"
        log.info(text, round.number, len(message.roster), ours, message.state_digest[:12])
