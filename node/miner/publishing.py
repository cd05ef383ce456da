"""A miner's own Hub repo, and the verdicts that it reads back."""

import asyncio
import logging
import shutil
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PretrainedConfig

from protocol.base.errors import InvalidError, NotFoundError, UnavailableError
from protocol.base.retry import BackgroundJob
from protocol.messages import Report
from protocol.run import Run
from protocol.spec.hub_plan import crosses
from protocol.state.archive import Archive
from protocol.state.chain_view import REFRESH_BLOCKS, ChainView
from protocol.state.checkpoint import CONFIG, encode_config, write_weights
from protocol.state.clock import Clock
from protocol.state.own_repo import OwnRepo
from protocol.training.data.stretches import Stretches
from protocol.training.model.model_files import hub_config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Progress:
    round: int
    """The last that we applied."""
    claims: Mapping[int, int]
    digests: Mapping[int, str]
    rows: Mapping[int, Stretches]
    weights: Tensor | None


class MinerPublisher:
    def __init__(
        self,
        run: Run,
        me: str,
        config: PretrainedConfig,
        clock: Clock,
        view: ChainView,
        archive: Archive,
        repo: OwnRepo | None,
        commit_every: int,
        folder: Path,
    ) -> None:
        self.reports: list[Report] = []
        """The verdicts that we read last: those of one commit, oldest first."""
        self._run = run
        self._me = me
        self._config = config
        self._clock = clock
        self._view = view
        self._archive = archive
        self._repo = repo
        self._commit_every = commit_every
        self._folder = folder
        self._hub_config = hub_config(config)
        self._progress: _Progress | None = None
        self._published: _Progress | None = None
        self._job = BackgroundJob("publish our config", self._publish, clock.block_seconds)

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [self._job.run(), self._read_verdicts()]

    def publish(
        self,
        round: int,
        claims: Mapping[int, int],
        digests: Mapping[int, str],
        rows: Mapping[int, Stretches],
        weights: Tensor | None,
    ) -> None:
        self._progress = _Progress(round, claims, digests, rows, weights)
        self._job.request()

    async def _publish(self) -> None:
        if self._repo is None or self._progress is None:
            return
        await self._repo.wait_for_turn()
        progress = self._progress
        if progress is self._published:
            return
        claims = dict(sorted(progress.claims.items()))
        steps = sum(claims.values())
        files: dict[str, bytes | Path] = {
            CONFIG: encode_config(
                self._hub_config,
                last_allreduce_block=self._run.boundary(progress.round),
                scores=self.reports[-1].scores if self.reports else {},
                inner_step=steps,
                block_list=list(claims),
                page_counts=list(claims.values()),
                miner={
                    "hotkey": self._me,
                    "run": self._run.repo,
                    "page_digests": [progress.digests.get(block) for block in claims],
                    "rows": [progress.rows.get(block, ()) for block in claims],
                },
            )
        }
        folder = self._folder / "upload"
        try:
            if progress.weights is not None:
                files |= await asyncio.to_thread(
                    write_weights, self._config, progress.weights, folder
                )
            await self._repo.publish(files, f"{self._run.spec.name}.{progress.round}.{steps}")
            self._published = progress
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def judged(self) -> int:
        return self.reports[-1].round if self.reports else 0

    async def _read_verdicts(self) -> None:
        def is_due() -> bool:
            head = self._view.head.round
            is_last = head > self.judged and self._run.is_over(head + 1)
            return is_last or crosses(self.judged, head, self._commit_every)

        while True:
            await self._view.changed.wait_for(is_due)
            await self._clock.reach(self._clock.block + REFRESH_BLOCKS // 2)
            with suppress(UnavailableError, InvalidError):
                await self._read_reports()

    async def _read_reports(self) -> None:
        commit, reports = await self._archive.latest(), []
        last = (await self._archive.index(commit)).judged
        for number in range(max(self.judged, last - self._commit_every) + 1, last + 1):
            with suppress(NotFoundError):  # a round that was skipped
                reports.append(await self._archive.report(commit, number))
        if not all(each.hotkey in self._run.coordinators_since(each.round) for each in reports):
            raise InvalidError("the verdicts are not a coordinator's")
        self.reports = reports or self.reports
        for report in reports:
            for verdict in report.verdicts:
                if verdict.hotkey == self._me:
                    share = f"; {report.shares.get(verdict.uid, 0):.1%} of the weights"
                    pay = "" if self._run.spec.is_private else share
                    log.info(
                        "round %d: %s (%s)%s", report.round, verdict.status, verdict.reason, pay
                    )
