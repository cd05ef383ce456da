"""When a coordinator writes to the run's repo, and what.

Seals and verdicts are small. Any coordinator commits them when it finds a period's missing, and a
toy model's checkpoint goes with them. A real model's takes minutes to upload, so it goes in a
second job, and only the coordinator that sealed its round uploads it.
"""

import asyncio
import logging
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any

from protocol.base.errors import ConflictError, QuotaError, RefusedError
from protocol.base.retry import BackgroundJob
from protocol.messages import Seal
from protocol.peer import Peer
from protocol.spec.hub_plan import HOUR_BLOCKS, crosses
from protocol.state.archive import Index
from protocol.state.checkpoint import write_checkpoint
from validator.publishing.outbox import Outbox
from validator.publishing.records import Records
from validator.publishing.run_repo import Head, LargeFiles, RunRepo

log = logging.getLogger(__name__)


class RunPublisher:
    def __init__(self, peer: Peer, records: Records, repo: RunRepo) -> None:
        self._me, self._run, self._plan = peer.me, peer.run, peer.hub_plan
        self._config, self._state, self._hub = peer.config, peer.state, peer.archive.hub
        self._clock = clock = peer.clock
        self._records = records
        self._repo = repo
        self._job = BackgroundJob("publish the run", self._publish, clock.block_seconds)
        self._uploads = BackgroundJob("upload to the run's repo", self._upload, clock.block_seconds)
        self._weights = Outbox(peer.settings.folder / "outbox" / "weights")
        self._next_weights: Seal | None = None
        self._idle_after: int | None = None
        self._attempted: Index | None = None
        """What the repo held before a commit of ours that is not yet tagged and pruned after."""
        self._committing = asyncio.Lock()
        self._has_ended = asyncio.Event()

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [self._job.run(), self._uploads.run(), self._stand_by()]

    def request(self) -> None:
        """Publish whatever is due."""
        self._records.keep_seals(self._state.recent)
        self._job.request()
        if self._plan.uploads_apart:
            head = self._state.head.message
            if self._run.is_void(head.round + 1):  # its sealer may be gone, or be the reason
                self._want_weights(head)
            self._uploads.request()

    def note_sealed(self, seal: Seal, base: Seal) -> None:
        """We sealed this round. Call it before the store is swept."""
        plan = self._plan
        if not plan.uploads_apart:
            return
        is_due = crosses(base.round, seal.round, plan.checkpoint_every)
        if is_due or self._run.is_void(seal.round - 1) or self._is_last(seal.round):
            self._want_weights(seal)

    def note_idle(self) -> None:
        """Nobody trains, so the head may stay the last for long: its checkpoint is due now."""
        head = self._state.head.message
        self._idle_after = head.round
        if head.hotkey == self._me:
            if self._plan.uploads_apart:
                self._want_weights(head)
            self.request()

    async def finish(self) -> None:
        """The run has ended: the last commit has the weights, and the tag `final`."""
        self._has_ended.set()
        head = self._state.head.message
        if self._plan.uploads_apart and head.hotkey == self._me:
            self._want_weights(head)
        if self._me in self._run.coordinators_since(head.round):
            self.request()
        await self._job.idle()
        await self._uploads.idle()

    async def _stand_by(self) -> None:
        """Upload the last weights if, an hour for each of us, those before us have not."""
        while True:
            await self._has_ended.wait()
            self._has_ended.clear()
            coordinators = self._run.spec_for(self._state.head.message.round).coordinators
            if self._plan.uploads_apart and self._me in coordinators:
                hours = 1 + coordinators.index(self._me)
                await self._clock.reach(self._clock.block + hours * HOUR_BLOCKS)
                if self._is_last((head := self._state.head.message).round):
                    self._want_weights(head)
                    self._uploads.request()

    def _want_weights(self, seal: Seal) -> None:
        self._records.keep_seals(self._state.recent)
        self._next_weights = seal
        self._state.store.hold("weights", seal.pieces)

    def _is_last(self, number: int) -> bool:
        head = self._state.head.message
        budget = self._run.budget_at(head)
        is_spent = budget is not None and head.turn >= budget
        return is_spent and number == head.round and not self._run.is_void(number)

    async def _publish(self) -> None:
        async with self._committing:
            head = await self._settled_head()
            if not self._is_behind(head.index):
                return
            try:
                large = (
                    LargeFiles() if self._plan.uploads_apart else await self._pack_all(head.index)
                )
                await self._commit(head, large)
            except QuotaError as error:
                await self._make_room(error)
                await self._commit(await self._repo.head(), LargeFiles())
            finally:
                if not self._plan.uploads_apart:
                    self._weights.remove(*self._weights.rounds())

    def _is_behind(self, old: Index) -> bool:
        new, every = self._repo.next_index(old, LargeFiles()), self._plan.commit_every
        head = self._state.head.message.round
        if self._run.is_void(old.checkpoint) and not self._run.is_void(head):
            return True
        if not self._plan.uploads_apart and old.checkpoint < head == self._idle_after:
            return True
        if self._is_last(new.round) or self._is_last(head):
            return new != old or not old.final
        return crosses(old.round, new.round, every) or crosses(old.judged, new.judged, every)

    async def _pack_all(self, old: Index) -> LargeFiles:
        self._records.keep_seals(self._state.recent)
        head = self._state.head.message
        with self._state.store.holding(head.pieces):
            is_due = crosses(old.checkpoint, head.round, self._plan.checkpoint_every)
            is_due |= old.checkpoint < head.round == self._idle_after
            if is_due or self._run.is_void(old.checkpoint) or self._is_last(head.round):
                await self._weights.add(head.round, partial(self._write_weights, head))
        return self._packed()

    async def _upload(self) -> None:
        await self._pack_newest()
        weights, large = self._weights.rounds(), self._packed()
        if not large.files:
            return
        try:
            await self._hub.upload(self._run.repo, large.files)
            async with self._committing:
                old = await self._settled_head()
                head = await self._repo.commit(old, large)
                if large.checkpoint is not None:
                    await self._repo.tag(head, large.checkpoint)
                self._weights.remove(*weights)
                await self._repo.prune(old.index, head.index)
        except QuotaError as error:
            await self._make_room(error)
            self._weights.remove(*weights)

    async def _pack_newest(self) -> None:
        """On a link too slow for every round, the newest takes the place of those that waited."""
        if seal := self._next_weights:
            old = (await self._repo.head()).index
            ends = self._is_last(seal.round) and not old.final
            if ends or self._repo.supersedes(seal.round, old):
                self._weights.remove(*self._weights.rounds())
                with self._state.store.holding(seal.pieces):
                    await self._weights.add(seal.round, partial(self._write_weights, seal))
            if self._next_weights is seal:
                self._next_weights = None
                self._state.store.release("weights")

    def _packed(self) -> LargeFiles:
        whole = [each for each in self._weights.rounds() if not self._run.is_void(each)]
        if (weights := max(whole, default=None)) is not None:
            return LargeFiles(self._weights.files(weights), weights, self._is_last(weights))
        return LargeFiles()

    def _write_weights(self, seal: Seal, folder: Path) -> None:
        store, rule, room = self._state.store, self._state.rule, self._state.scratch.empty
        files = write_checkpoint(
            self._config, rule, lambda i: store.get(seal.pieces[i]), folder, room
        )
        for path in folder.iterdir():
            if path.is_file() and path.name not in files:
                path.unlink()

    async def _commit(self, head: Head, large: LargeFiles) -> None:
        self._attempted = head.index
        try:
            head = await self._repo.commit(head, large)
        except (ConflictError, RefusedError):
            self._attempted = None
            raise
        await self._settle(head)

    async def _settled_head(self) -> Head:
        """A commit can land after we have given up on it, and is then tagged here."""
        head = await self._repo.head()
        return await self._repo.head() if await self._settle(head) else head

    async def _settle(self, head: Head) -> bool:
        old, new = self._attempted, head.index
        if old is None or old == new:
            return False
        is_due = crosses(old.round, new.round, self._plan.tag_every) or new.final
        if not self._plan.uploads_apart and (is_due or old.round == new.round):
            await self._repo.tag(head, new.round)
        await self._repo.prune(old, new)
        self._attempted = None
        return True

    async def _make_room(self, error: QuotaError) -> None:
        log.error("%s. We squash the history, and publish only seals and verdicts for now", error)
        await self._repo.make_room()
