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

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.retry import BackgroundJob
from protocol.messages import Report
from protocol.run import Run
from protocol.state.archive import Archive
from protocol.state.chain_view import REFRESH_BLOCKS, ChainView
from protocol.state.checkpoint import CONFIG, encode_config, write_weights
from protocol.state.clock import Clock
from protocol.training.model.causal_lm import hub_config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Progress:
    round: int
    """The last that we applied."""
    claims: Mapping[int, int]
    digests: Mapping[int, str]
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
        repo: str | None,
        folder: Path,
    ) -> None:
        self.report: Report | None = None
        """The newest verdicts that we have read."""
        self._run = run
        self._me = me
        self._config = config
        self._clock = clock
        self._view = view
        self._archive = archive
        self._repo = repo
        self._folder = folder
        self._hub_config = hub_config(config)
        self._progress: _Progress | None = None
        self._created = False
        self._job = BackgroundJob("publish our config", self._publish, clock.block_seconds)

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [self._job.run(), self._read_verdicts()]

    def publish(
        self,
        round: int,
        claims: Mapping[int, int],
        digests: Mapping[int, str],
        weights: Tensor | None,
    ) -> None:
        self._progress = _Progress(round, claims, digests, weights)
        self._job.request()

    async def _publish(self) -> None:
        progress = self._progress
        hub, repo = self._archive.hub, self._repo
        if progress is None or repo is None:
            return
        claims = dict(sorted(progress.claims.items()))
        steps = sum(claims.values())
        files: dict[str, bytes | Path] = {
            CONFIG: encode_config(
                self._hub_config,
                last_allreduce_block=self._run.boundary(progress.round),
                scores=self.report.scores if self.report else {},
                inner_step=steps,
                block_list=list(claims),
                page_counts=list(claims.values()),
                miner={
                    "hotkey": self._me,
                    "run": self._run.repo,
                    "page_digests": [progress.digests.get(block) for block in claims],
                },
            )
        }
        folder = self._folder / "upload"
        try:
            if progress.weights is not None:
                files |= await asyncio.to_thread(
                    write_weights, self._config, progress.weights, folder
                )
            if not self._created:
                await hub.create(repo)
                self._created = True
            tag = f"{self._run.spec.name}.{progress.round}.{steps}"
            await hub.tag(repo, await hub.commit(repo, files, tag), tag)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if progress.round % 8 == 0:
            await hub.prune(repo, self._run.spec.publish.max_commits)

    async def _read_verdicts(self) -> None:
        while True:
            await self._view.changed.wait_for(
                lambda: self._view.head.round > (self.report.round if self.report else 0)
            )
            await self._clock.reach(self._clock.block + REFRESH_BLOCKS // 2)
            with suppress(UnavailableError, InvalidError):
                await self._read_report()

    async def _read_report(self) -> None:
        commit = await self._archive.latest()
        number = (await self._archive.index(commit)).judged
        if number <= (self.report.round if self.report else 0):
            return
        report = await self._archive.report(commit, number)
        if report.hotkey not in self._run.coordinators_since(number):
            raise InvalidError("the verdicts are not a coordinator's")
        self.report = report
        for verdict in report.verdicts:
            if verdict.hotkey == self._me:
                share = 100 * report.shares.get(verdict.uid, 0)
                text = "round %d: %s (%s); %.1f%% of the weights"
                log.info(text, number, verdict.status, verdict.reason, share)
