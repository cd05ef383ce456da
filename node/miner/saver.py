"""Writes a miner's state off the event loop. A disk that fails is logged, and stops nothing."""

import asyncio
import logging
import threading
import uuid
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from node.miner import state_file
from node.miner.state_file import Notes, Saved
from protocol.base.errors import disk_trouble

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cut = ""
        """The name of the cut that the buffer in memory goes with; empty before the first."""
        self.has_cut = True
        """Whether that one is on disk."""
        self._writing = threading.Lock()

    def name_new_cut(self) -> None:
        """The buffer is about to take in the progress."""
        self.cut, self.has_cut = uuid.uuid4().hex, False

    async def save_cut(self, cut: Saved) -> None:
        self.has_cut = await self._try(lambda: state_file.save_cut(self.folder, cut))

    async def save_progress(self, notes: Notes, local: Tensor, ref: Tensor) -> None:
        """Overwrites `local`."""
        await self._try(
            lambda: state_file.save_progress(self.folder, Saved(notes, local.sub_(ref)))
        )

    async def save_optimizer(self, state: dict[str, Tensor]) -> None:
        await self._try(lambda: state_file.save_optimizer(self.folder, state))

    async def settle(self) -> None:
        """The thread of a cancelled save writes on, and its tensors must not change under it."""
        await self._try(lambda: None)

    async def _try(self, write: Callable[[], None]) -> bool:
        def in_turn() -> None:
            with self._writing:
                write()

        try:
            await asyncio.to_thread(in_turn)
        except OSError as error:
            log.error("could not save our state: %s", disk_trouble(error))
            return False
        return True
