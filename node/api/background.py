"""An event loop on a thread of its own, so that callers need none, and keep their signals."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from node.system.settings import DEFAULT_HOME, Target

T = TypeVar("T")

StrPath = str | os.PathLike[str]


class Background:
    """Runs `main` until it ends or is told to stop. `outcome` then holds its error, if any."""

    def __init__(self, main: Coroutine[Any, Any, None]) -> None:
        self.outcome: Future[None] = Future()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._main = self._loop.create_task(main)
        self._is_stopping = False
        self._process = os.getpid()
        threading.Thread(target=self._run, name="swarm-node", daemon=True).start()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that has the thread, and so waits in vain."""
        return os.getpid() != self._process

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def stop(self) -> None:
        """It has cleaned up once `outcome` is done."""
        if not self._is_stopping:
            self._is_stopping = True
            with suppress(RuntimeError):  # it has ended by itself, and its loop is closed
                self._loop.call_soon_threadsafe(self._main.cancel)

    def _run(self) -> None:
        with self._runner:
            try:
                with suppress(asyncio.CancelledError):
                    self._loop.run_until_complete(self._main)
            except BaseException as error:  # noqa: BLE001  (the caller's thread raises it again)
                self.outcome.set_exception(error)
            else:
                self.outcome.set_result(None)


def locate(home: StrPath | None, target: Target) -> tuple[Path, Target]:
    """The home and the run, with `SWARM_HOME` and `SWARM_JOIN` as on the command line."""
    folder = Path(home or os.environ.get("SWARM_HOME") or DEFAULT_HOME)
    if target == Target():
        target = Target(join=os.environ.get("SWARM_JOIN") or None)
    return folder, target.in_home(folder)
