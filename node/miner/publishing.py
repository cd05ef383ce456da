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

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.retry import BackgroundJob
from protocol.messages import Report
from protocol.peer import Peer
from protocol.state.chain_view import REFRESH_BLOCKS
from protocol.state.checkpoint import CONFIG, encode_config, write_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Progress:
    round: int
    """The last that we applied."""
    claims: Mapping[int, int]
    digests: Mapping[int, str]
    weights: Tensor | None


class MinerPublisher:
    def __init__(self, peer: Peer) -> None:
        self.report: Report | None = None
        """The newest verdicts that we have read."""
        self._peer = peer
        self._progress: _Progress | None = None
        self._created = False
        self._job = BackgroundJob("publish our config", self._publish, peer.rules.block_seconds)

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [self._job.run(), self._read_verdicts()]

    def publish(
        self, claims: Mapping[int, int], digests: Mapping[int, str], weights: Tensor | None
    ) -> None:
        self._progress = _Progress(self._peer.state.head.message.round, claims, digests, weights)
        self._job.request()

    async def _publish(self) -> None:
        peer, progress = self._peer, self._progress
        hub, repo = peer.clients.hub, peer.settings.repo
        if progress is None or repo is None:
            return
        claims = dict(sorted(progress.claims.items()))
        steps = sum(claims.values())
        files: dict[str, bytes | Path] = {
            CONFIG: encode_config(
                peer.hub_config,
                last_allreduce_block=peer.run.boundary(progress.round),
                scores=self.report.scores if self.report else {},
                inner_step=steps,
                block_list=list(claims),
                page_counts=list(claims.values()),
                miner={
                    "hotkey": peer.me,
                    "run": peer.run.repo,
                    "page_digests": [progress.digests.get(block) for block in claims],
                },
            )
        }
        folder = peer.settings.folder / "upload"
        try:
            if progress.weights is not None:
                files |= await asyncio.to_thread(
                    write_weights, peer.config, progress.weights, folder
                )
            if not self._created:
                await hub.create(repo)
                self._created = True
            tag = f"{peer.run.spec.name}.{progress.round}.{steps}"
            await hub.tag(repo, await hub.commit(repo, files, tag), tag)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if progress.round % 8 == 0:
            await hub.prune(repo, peer.run.spec.publish.max_commits)

    async def _read_verdicts(self) -> None:
        peer = self._peer
        while True:
            await peer.view.changed.wait_for(
                lambda: peer.view.head.round > (self.report.round if self.report else 0)
            )
            await peer.clock.reach(peer.clock.block + REFRESH_BLOCKS // 2)
            with suppress(UnavailableError, InvalidError):
                await self._read_report()

    async def _read_report(self) -> None:
        peer = self._peer
        commit = await peer.archive.latest()
        number = (await peer.archive.index(commit)).judged
        if number <= (self.report.round if self.report else 0):
            return
        report = await peer.archive.report(commit, number)
        if not peer.run.round(number).slot_of(report.hotkey):
            raise InvalidError("the verdicts are not a coordinator's")
        self.report = report
        for verdict in report.verdicts:
            if verdict.hotkey == peer.me:
                share = 100 * report.shares.get(verdict.uid, 0)
                text = "round %d: %s (%s); %.1f%% of the weights"
                log.info(text, number, verdict.status, verdict.reason, share)
