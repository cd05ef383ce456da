"""Copying a private run's checkpoints to a repo on the Hugging Face Hub."""

import asyncio
import logging
import shutil
from pathlib import Path

from node.host.files import HostFiles
from node.tools import merging
from protocol.base.errors import InvalidError, OperatorError, RefusedError, UnavailableError
from protocol.clients.hub import HuggingFaceHub
from protocol.state.archive import FINAL_TAG, INDEX, SPEC, Archive

log = logging.getLogger(__name__)

PAUSE_SECONDS = 600.0
"""Between two checkpoints. With its tag and its squash, each takes three of the Hub's writes."""
LOOK_SECONDS = 2.0
RETRY_SECONDS = 60.0
KEPT_COMMITS = 4


async def claim_mirror(hub: HuggingFaceHub, repo: str) -> None:
    """A repo that we create is private. One that exists keeps its visibility."""
    try:
        await hub.create(repo, private=True)
    except RefusedError as error:
        raise OperatorError(f"{error}, or correct --mirror") from None


class Mirror:
    def __init__(
        self, files: HostFiles, archive: Archive, hub: HuggingFaceHub, repo: str, scratch: Path
    ) -> None:
        self._files = files
        self._archive = archive
        self._hub = hub
        self._repo = repo
        self._scratch = scratch
        self._copied: tuple[int, bool] = (0, False)
        self._due = 0.0

    async def run(self) -> None:
        """Logs the Hub's errors and goes on, so that they never stop the run."""
        while True:
            try:
                await self.copy_if_due()
            except (UnavailableError, InvalidError, OperatorError, OSError) as error:
                log.error("could not mirror to %s: %s; will try again", self._repo, error)
                await asyncio.sleep(max(getattr(error, "retry_after", 0) or 0, RETRY_SECONDS))
            await asyncio.sleep(LOOK_SECONDS)

    async def copy_if_due(self) -> None:
        commit, now = await self._archive.latest(), asyncio.get_running_loop().time
        index, name = await self._archive.index(commit), self._archive.run.spec.name
        is_urgent = index.final or index.checkpoint < self._copied[0]  # as after a rollback
        if (index.checkpoint, index.final) == self._copied or (now() < self._due and not is_urgent):
            return
        try:
            files = await self._files.link_checkpoint(commit, self._scratch)
            if merging.is_custom(self._scratch):  # its frozen tensors are nowhere else
                source = self._archive
                await merging.make_whole(source.hub, source.run.repo, commit, self._scratch)
            # With these two, the repo would pass for a run that can be joined.
            files = {path: file for path, file in files.items() if path not in (SPEC, INDEX)}
            await self._hub.create(self._repo, private=True)
            copy = await self._hub.commit(self._repo, files, f"Round {index.checkpoint}")
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
        tag = FINAL_TAG if index.final else f"{name}.{index.checkpoint}.0"
        await self._hub.tag(self._repo, copy, tag)
        self._copied, self._due = (index.checkpoint, index.final), now() + PAUSE_SECONDS
        log.info("mirrored the checkpoint of round %d to %s", index.checkpoint, self._repo)
        if not index.final:
            await self._hub.prune(self._repo, KEPT_COMMITS, 2)
