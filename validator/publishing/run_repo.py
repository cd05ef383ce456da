"""The run's Hub repo, which coordinators keep up to date: seals, verdicts and checkpoints."""

import asyncio
import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from transformers import PretrainedConfig

from protocol.base.errors import InvalidError, NotFoundError
from protocol.base.retry import BackgroundJob, retry
from protocol.messages import Seal, Signed
from protocol.messages.reduction import open_manifest
from protocol.run import Run
from protocol.state import archive as paths
from protocol.state.archive import Archive, Index, pending_path, round_path
from protocol.state.checkpoint import CONFIG, encode_config, write_checkpoint
from protocol.state.global_state import GlobalState
from protocol.training.model.causal_lm import hub_config
from validator.publishing import training_log
from validator.publishing.records import Records

log = logging.getLogger(__name__)

Files = dict[str, bytes | Path]


class RunPublisher:
    """Brings the run's repo up to our head, in one commit, whoever left it behind.

    Every commit names its parent, so a slow or stale writer never moves the repo backwards.
    """

    def __init__(
        self,
        run: Run,
        config: PretrainedConfig,
        state: GlobalState,
        archive: Archive,
        folder: Path,
        block_seconds: float,
        records: Records,
    ) -> None:
        self.job = BackgroundJob("publish the run", self._publish, block_seconds)
        self._final = False
        self._run = run
        self._config = config
        self._state = state
        self._archive = archive
        self._block_seconds = block_seconds
        self._store = state.store
        self._hub_config = hub_config(config)
        self._records = records
        self._hub = archive.hub
        self._folder = folder / "upload"
        self._pending = folder / "pending" / paths.REDUCED
        self._untagged: tuple[str, Index] | None = None

    def mark_final(self) -> None:
        """The run has ended: the next commit has the weights, and the tag `final`."""
        self._final = True

    def hold_contributions(self, seal: Seal) -> None:
        """Until we seal again: for other validators' audits, and for the Hub."""
        self._store.hold("contributions", self._contributions(seal))

    async def leave_pending(self, seal: Signed[Seal]) -> None:
        file = self._pending
        await asyncio.to_thread(self._join, (ref.digest for ref in seal.message.reduced), file)
        files: Files = {
            pending_path(seal.message.hotkey, paths.SEAL): seal.blob,
            pending_path(seal.message.hotkey, paths.REDUCED): file,
        }
        message = f"Hold round {seal.message.round} until it is anchored"
        try:
            await retry(
                "leave our result on the Hub",
                lambda: self._hub.commit(self._run.repo, files, message),
                self._block_seconds,
                None,
            )
        finally:
            file.unlink(missing_ok=True)

    async def _publish(self) -> None:
        await self._tag()
        parent = await self._archive.latest()
        try:
            old = await self._archive.index(parent)
        except (NotFoundError, InvalidError):
            old = Index()
        seals = self._state.recent
        new = self._next_index(old, seals[0].message.round)
        if new == old or old.round > new.round:
            return
        try:
            with self._store.holding(seals[0].message.pieces):
                files = await asyncio.to_thread(self._round_files, old, new, seals)
            files |= await self._verdict_files(parent, old, new)
            message = f"Round {new.round}"
            delete = self._expired(old, new)
            commit = await self._hub.commit(
                self._run.repo, files, message, delete=delete, parent=parent
            )
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._untagged = commit, new
        await self._tag()

    def _next_index(self, old: Index, head: int) -> Index:
        every = self._run.spec.publish.checkpoint_every
        is_last = self._final or self._run.is_over(head + 1)
        due = head // every > old.checkpoint // every or is_last
        judged = max([old.judged, *(each.message.round for each in self._records.reports)])
        checkpoint = head if due else old.checkpoint
        return Index(round=head, checkpoint=checkpoint, judged=judged, final=old.final or is_last)

    async def _tag(self) -> None:
        if self._untagged:
            (commit, index), run = self._untagged, self._run
            with suppress(NotFoundError):  # somebody has squashed that commit away
                await self._hub.tag(run.repo, commit, f"{run.spec.name}.{index.round}.0")
                if index.final:
                    await self._hub.tag(run.repo, commit, "final")
            self._untagged = None
            if not index.final:
                await self._hub.prune(run.repo, run.spec.publish.max_commits)

    def _round_files(self, old: Index, new: Index, seals: Sequence[Signed[Seal]]) -> Files:
        files: Files = {paths.INDEX: new.model_dump_json().encode()}
        for signed in seals:
            seal = signed.message
            if seal.round <= old.round:
                break
            files[round_path(seal.round, paths.SEAL)] = signed.blob
            joined = {paths.REDUCED: [ref.digest for ref in seal.reduced]}
            if self._run.spec.publish.keep_contributions:
                joined[paths.CONTRIBUTIONS] = self._contributions(seal)
            for name, digests in joined.items():
                path = round_path(seal.round, name)
                if digests and all(map(self._store.has, digests)):
                    files[path] = self._join(digests, self._folder / path)
        if new.checkpoint != old.checkpoint:
            pieces = seals[0].message.pieces
            files |= write_checkpoint(
                self._config,
                self._state.rule,
                lambda i: self._store.get(pieces[i]),
                self._folder / "model",
            )
        return files

    async def _verdict_files(self, parent: str, old: Index, new: Index) -> Files:
        reports = [
            each for each in self._records.since(old.judged) if each.message.round <= new.judged
        ]
        files: Files = {round_path(each.message.round, paths.REPORT): each.blob for each in reports}
        scores = reports[-1].message.scores if reports else {}
        if not reports and old.judged:
            with suppress(NotFoundError, InvalidError):
                scores = (await self._archive.report(parent, old.judged)).scores
        block = self._run.boundary(new.checkpoint)
        files[CONFIG] = encode_config(self._hub_config, last_allreduce_block=block, scores=scores)
        so_far = b""
        with suppress(NotFoundError, InvalidError):
            so_far = await self._archive.read(parent, training_log.TRAINING_LOG, training_log.LIMIT)
        messages = [each.message for each in reports]
        files[training_log.TRAINING_LOG] = training_log.extend_log(self._run, so_far, messages)
        return files

    def _expired(self, old: Index, new: Index) -> list[str]:
        keep = self._run.spec.publish
        lifetimes = {
            paths.REDUCED: keep.keep_rounds,
            paths.CONTRIBUTIONS: keep.keep_contributions,
            paths.SEAL: paths.HUB_ROUNDS,
            paths.REPORT: paths.HUB_ROUNDS,
        }
        return [
            round_path(number, name)
            for name, rounds in lifetimes.items()
            for number in range(
                max(old.round - rounds, 0) + 1, min(new.round - rounds, old.round) + 1
            )
        ]

    def _contributions(self, seal: Seal) -> list[str]:
        """Each member's manifest and then its parts, in roster order; nothing if we lack some."""
        digests = []
        with suppress(NotFoundError, InvalidError):
            for member in seal.roster:
                blob = self._store.get(member.manifest.digest)
                manifest = open_manifest(self._state.rule, seal, member, blob)
                digests += [member.manifest.digest, *(ref.digest for ref in manifest.parts)]
            return digests
        return []

    def _join(self, digests: Iterable[str], file: Path) -> Path:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as stream:
            for digest in digests:
                stream.write(self._store.get(digest))
        return file
