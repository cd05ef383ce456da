"""When a miner's state is written: the cut at once, and the rest while the round goes on."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from node.miner import state_file
from protocol.base.errors import disk_trouble

log = logging.getLogger(__name__)


class Saver:
    """A disk that fails is logged, and stops nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._owed: state_file.Saved | None = None
        self._spare: dict[str, Tensor] | None = None
        self._writing = asyncio.Lock()

    def take_spare(self) -> dict[str, Tensor] | None:
        """The last save's optimizer state, to copy the next one into.

        It is taken, not shared: the writer of a cancelled save may still be reading it.
        """
        spare, self._spare = self._spare, None
        return spare

    async def cut(self, state: state_file.Saved) -> None:
        """The state's tensors must not change until `settle` has returned."""
        await _try(
            lambda: state_file.save_cut(state_file.Cut(state.notes, state.buffer), self.path)
        )
        self._owed = state

    async def save(self, state: state_file.Saved) -> None:
        self._owed = state
        await self.flush()

    async def settle(self) -> None:
        """Write what is owed, or wait for whoever does."""
        async with self._writing:
            if state := self._owed:
                self._owed = None
                await _try(lambda: state_file.save(state, self.path))
                self._spare = state.optimizer

    async def flush(self) -> None:
        await self.settle()
        await _try(lambda: state_file.flush(self.path))


async def _try(write: Callable[[], None]) -> None:
    try:
        await asyncio.to_thread(write)
    except OSError as error:
        log.error("could not save our state: %s", disk_trouble(error))
