"""A round's files on the Hub: in the newest commit, or in the one that was tagged for it."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from node.monitor.observer import Observer
from node.system.backend import START_ATTEMPTS
from protocol.base.errors import InvalidError, NotFoundError, UnavailableError
from protocol.base.retry import retry
from protocol.messages import Report
from protocol.state.archive import Archive
from protocol.state.checkpoint import is_weights_file

T = TypeVar("T")


class RoundFiles:
    """`NotFoundError` means that a thing is not kept. A Hub that fails raises its parent class."""

    def __init__(self, archive: Archive, scratch: Path) -> None:
        self.run = archive.run
        self._archive = archive
        self._scratch = scratch
        self._commits: dict[str, str | None] = {}

    async def commit(self, number: int | None = None) -> str | None:
        """The commit that is tagged for a round; with no round, the newest."""
        name = "main" if number is None else f"{self.run.spec.name}.{number}.0"
        if name not in self._commits:
            self._commits[name] = None
            with suppress(NotFoundError):
                self._commits[name] = await _ask(
                    partial(self._archive.hub.resolve, self.run.repo, name)
                )
        return self._commits[name]

    async def read(self, path: str, limit: int) -> bytes:
        return await _ask(partial(self._archive.read, await self._newest(), path, limit))

    async def report(self, observer: Observer, number: int) -> Report:
        try:
            return await _ask(partial(observer.report, await self._newest(), number))
        except NotFoundError:
            raise NotFoundError(f"round {number}'s verdicts are not published") from None

    async def checkpoint_round(self, commit: str) -> int:
        return (await _ask(partial(self._archive.index, commit))).checkpoint

    async def checkpoint(self, commit: str, limit: int) -> Path:
        files = await _ask(partial(self._archive.hub.files, self.run.repo, commit))
        sizes = {name: size for name, size in files.items() if is_weights_file(name)}
        if sum(sizes.values()) > limit:
            raise InvalidError("the checkpoint's files are larger than the model")
        folder = self._scratch / "checkpoint"
        download = partial(self._archive.hub.download, self.run.repo, commit)
        for name, size in sizes.items():
            await _ask(partial(download, name, folder / name, size))
        return folder

    async def download(self, repo: str, path: str, limit: int) -> Path:
        """From the newest commit of any repo."""
        hub, to = self._archive.hub, self._scratch / Path(path).name
        await _ask(
            partial(hub.download, repo, await _ask(partial(hub.resolve, repo)), path, to, limit)
        )
        return to

    async def _newest(self) -> str:
        if (commit := await self.commit()) is None:
            raise NotFoundError(f"{self.run.repo} is gone")
        return commit


async def _ask(attempt: Callable[[], Awaitable[T]]) -> T:
    """Tries again after a failure, but not after the answer that there is no such thing."""

    async def answer() -> T | UnavailableError:
        try:
            return await attempt()
        except NotFoundError as error:
            return error

    result = await retry("read the run's repo", answer, 1.0, START_ATTEMPTS)
    if isinstance(result, UnavailableError):
        raise result
    return result
