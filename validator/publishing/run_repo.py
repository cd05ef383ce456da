"""Writing to the run's Hub repo, which all coordinators share."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from transformers import PretrainedConfig

from protocol.base.errors import InvalidError, NotFoundError
from protocol.messages import Amendments, open_signed
from protocol.spec.hub_plan import HOURLY_PRUNE_WRITES, HubPlan, crosses, hub_rounds
from protocol.state import archive as paths
from protocol.state.archive import FINAL_TAG, Archive, Index, round_path
from protocol.state.checkpoint import CONFIG, encode_config
from protocol.training.model.model_files import hub_config
from validator.publishing import training_log
from validator.publishing.records import Records
from validator.publishing.totals import TOTALS, read_totals

log = logging.getLogger(__name__)

Files = dict[str, bytes | Path]


@dataclass(frozen=True)
class Head:
    """The repo's newest commit."""

    commit: str
    index: Index


@dataclass(frozen=True)
class LargeFiles:
    files: Mapping[str, Path] = field(default_factory=dict)
    checkpoint: int | None = None
    """The round whose weights are among them, if any."""
    final: bool = False


class RunRepo:
    """Each commit brings the seals and verdicts up to date, whoever left them behind. It names its
    parent, so a slow or stale writer never moves the repo backwards."""

    def __init__(
        self, plan: HubPlan, config: PretrainedConfig, archive: Archive, records: Records
    ) -> None:
        self._run = archive.run
        self._plan = plan
        self._hub_config = hub_config(config)
        self._archive = archive
        self._hub = archive.hub
        self._records = records

    async def head(self) -> Head:
        commit = await self._archive.latest()
        with suppress(NotFoundError, InvalidError):
            return Head(commit, await self._archive.index(commit))
        return Head(commit, Index())

    def supersedes(self, number: int, old: Index) -> bool:
        """Whether that round's weights should replace the repo's. Only a rollback goes back."""
        is_void = self._run.is_void
        return not is_void(number) and (number > old.checkpoint or is_void(old.checkpoint))

    def next_index(self, old: Index, large: LargeFiles) -> Index:
        checkpoint, is_void = old.checkpoint, self._run.is_void
        if large.checkpoint is not None and self.supersedes(large.checkpoint, old):
            checkpoint = large.checkpoint
        sealed = (each for each in (checkpoint, *self._records.seals) if not is_void(each))
        stays_final = old.final and max(sealed, default=None) == old.checkpoint
        return Index(
            round=max([old.round, checkpoint, *self._records.seals]),
            checkpoint=checkpoint,
            judged=max([old.judged, *(each.message.round for each in self._records.reports)]),
            final=stays_final or (large.final and large.checkpoint == checkpoint),
        )

    async def commit(self, head: Head, large: LargeFiles) -> Head:
        old, new = head.index, self.next_index(head.index, large)
        has_new_weights = new.checkpoint != old.checkpoint
        files: Files = dict(large.files) if has_new_weights else {}
        if new == old and not files:
            return head
        files[paths.INDEX] = new.model_dump_json().encode()
        for number, seal in self._records.seals.items():
            if number > old.round:
                files[round_path(number, paths.SEAL)] = seal
        files |= await self._verdict_files(head, new)
        delete, message = self._expired(old, new), f"Round {new.round}"
        commit = await self._hub.commit(
            self._run.repo, files, message, delete=delete, parent=head.commit
        )
        if has_new_weights and self._run.is_void(old.checkpoint):
            await self._mend_final(commit)
        return Head(commit, new)

    async def tag(self, head: Head, number: int) -> None:
        with suppress(NotFoundError):  # somebody has squashed that commit away
            if not self._run.is_void_or_target(number):  # those tags stay with their own rounds
                name = f"{self._run.spec.name}.{number}.0"
                await self._hub.tag(self._run.repo, head.commit, name)
            if head.index.final:
                await self._hub.tag(self._run.repo, head.commit, FINAL_TAG)

    async def prune(self, old: Index, new: Index) -> None:
        """After a commit from `old` to `new`: take our turn at removing history, if it is one."""
        plan, repo = self._plan, self._run.repo
        is_hourly = crosses(old.round, new.round, plan.prune_every)
        is_due = is_hourly or crosses(old.round, new.round, plan.tag_every)
        if new.final or not is_due or await self._is_rolling_back(new):
            return
        if is_hourly:
            is_time = plan.squash_every and crosses(old.round, new.round, plan.squash_every)
            max_commits = 1 if is_time else self._run.spec.publish.max_commits
            await self._hub.prune(repo, max_commits, plan.prune_writes + HOURLY_PRUNE_WRITES)
        else:
            await self._hub.prune(repo, None, plan.prune_writes)

    async def make_room(self) -> None:
        """When the quota refuses large files. The writes that they would take go to this."""
        if not await self._is_rolling_back((await self.head()).index):
            await self._hub.prune(self._run.repo, 1, self._plan.prune_writes + 1)

    async def _is_rolling_back(self, index: Index) -> bool:
        """Then peers need the target's tag. The repo tells of a rollback before the chain does."""
        if self._run.is_void_or_target(index.checkpoint):
            return True
        with suppress(NotFoundError, InvalidError):
            latest = await self._archive.latest()
            blob = await self._archive.read(latest, paths.NEXT_AMENDMENTS, Amendments.LIMIT)
            proposed = open_signed(Amendments, blob, self._run.id).message.entries
            return any(each.rollback and each.from_round > index.round for each in proposed)
        return False

    async def _mend_final(self, commit: str) -> None:
        """A run that was extended has the tag from its first end, which may have become void."""
        with suppress(NotFoundError):
            tagged = await self._hub.resolve(self._run.repo, FINAL_TAG)
            if self._run.is_void((await self._archive.index(tagged)).checkpoint):
                await self._hub.tag(self._run.repo, commit, FINAL_TAG)

    async def _verdict_files(self, head: Head, new: Index) -> Files:
        reports = [
            each
            for each in self._records.since(head.index.judged)
            if each.message.round <= new.judged
        ]
        files: Files = {round_path(each.message.round, paths.REPORT): each.blob for each in reports}
        scores = reports[-1].message.scores if reports else {}
        if not reports and new.judged:
            with suppress(NotFoundError, InvalidError):
                scores = (await self._archive.report(head.commit, new.judged)).scores
        block = self._run.boundary(new.checkpoint)
        files[CONFIG] = encode_config(self._hub_config, last_allreduce_block=block, scores=scores)
        if reports:
            path, so_far = training_log.TRAINING_LOG, b""
            with suppress(NotFoundError, InvalidError):
                so_far = await self._archive.read(head.commit, path, training_log.LIMIT)
            messages = [each.message for each in reports]
            save_steps, records = self._plan.checkpoint_every, self._records
            files[path] = training_log.extend_log(
                self._run, save_steps, so_far, messages, records.first_quality, records.turns
            )
            totals = await read_totals(self._archive, head.commit)
            files[TOTALS] = totals.after(messages).model_dump_json().encode()
        return files

    def _expired(self, old: Index, new: Index) -> list[str]:
        kept = hub_rounds(self._run.spec)
        numbers = range(max(old.round - kept, 0) + 1, min(new.round - kept, old.round) + 1)
        return [round_path(each, name) for name in (paths.SEAL, paths.REPORT) for each in numbers]
