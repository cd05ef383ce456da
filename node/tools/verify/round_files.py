"""Where on the Hub a round's files lie: in the newest commit or, once they have been deleted from
it, in the commit that was tagged for their round."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from node.system.backend import START_ATTEMPTS
from protocol.base.errors import InvalidError, NotFoundError, UnavailableError
from protocol.base.retry import retry
from protocol.base.signing import digest_of
from protocol.messages import BlobRef
from protocol.state.archive import Archive, round_path
from protocol.state.checkpoint import is_weights_file

T = TypeVar("T")

_LATER_TAGS = 2
"""A coordinator that has fallen behind publishes several rounds under the last one's tag."""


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
        commit = await self.commit()
        if commit is None:
            raise NotFoundError(f"{self.run.repo} is gone")
        return await _ask(partial(self._archive.read, commit, path, limit))

    async def round_file(self, number: int, name: str, limit: int) -> Path:
        path = round_path(number, name)
        if (self._scratch / path).exists():
            return self._scratch / path
        for tagged in (None, *range(number, number + _LATER_TAGS + 1)):
            if commit := await self.commit(tagged):
                with suppress(NotFoundError):
                    return await self._download(commit, path, self._scratch / path, limit)
        raise NotFoundError(f"{path} is not on the Hub")

    async def checkpoint_round(self, commit: str) -> int:
        return (await _ask(partial(self._archive.index, commit))).checkpoint

    async def checkpoint(self, commit: str, limit: int) -> Path:
        files = await _ask(partial(self._archive.hub.files, self.run.repo, commit))
        sizes = {name: size for name, size in files.items() if is_weights_file(name)}
        if sum(sizes.values()) > limit:
            raise InvalidError("the checkpoint's files are larger than the model")
        folder = self._scratch / "checkpoint"
        folder.mkdir(exist_ok=True)
        for stale in folder.iterdir():
            stale.unlink()
        for name, size in sizes.items():
            await self._download(commit, name, folder / name, size)
        return folder

    async def _download(self, commit: str, path: str, to: Path, limit: int) -> Path:
        await _ask(partial(self._archive.hub.download, self.run.repo, commit, path, to, limit))
        return to


async def _ask(attempt: Callable[[], Awaitable[T]]) -> T:
    """Tries again after a failure, but not after the answer that there is no such thing."""

    async def answer() -> T | UnavailableError:
        try:
            return await attempt()
        except NotFoundError as error:
            return error

    result = await retry("read the Hub", answer, 1.0, START_ATTEMPTS)
    if isinstance(result, UnavailableError):
        raise result
    return result


class Bundle:
    """A file of blobs laid end to end, as the Hub holds contributions and reduced parts.

    Take its blobs in order, which checks them; then read them by digest in any order.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._end = 0
        self._places: dict[str, tuple[int, int]] = {}

    def take(self, ref: BlobRef, what: str) -> bytes:
        blob = self._at(self._end, ref.length)
        if len(blob) < ref.length:
            raise InvalidError(f"{self._file.name} ends before {what} does")
        if (found := digest_of(blob)) != ref.digest:
            raise InvalidError(f"{what} has the digest {found}, but {ref.digest} was signed")
        self._places[ref.digest] = self._end, ref.length
        self._end += ref.length
        return blob

    def check_end(self) -> None:
        if extra := self._file.stat().st_size - self._end:
            raise InvalidError(f"{self._file.name} has {extra:,} bytes that nobody signed")

    def read(self, digest: str) -> bytes:
        return self._at(*self._places[digest])

    def _at(self, start: int, length: int) -> bytes:
        with self._file.open("rb") as stream:
            stream.seek(start)
            return stream.read(length)
