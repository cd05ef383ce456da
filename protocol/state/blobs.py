"""Immutable blobs on disk, named by their digest."""

import asyncio
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from protocol.base.errors import NotFoundError
from protocol.base.files import draft_beside, write_atomically
from protocol.base.signing import digest_of
from protocol.base.tasks import Signal

log = logging.getLogger(__name__)

_LARGE = 2**18
"""From this size on, a blob is handled in a worker thread, and its file is reused for the next blob
of that length."""


class BlobStore:
    """Every read is checked against the name, so a torn or rotten file is only a missing blob.

    Single blobs may be got and put from any thread; the rest belongs to the event loop.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.changed = Signal()
        self.keeps_spares = True
        self._folder = folder
        self._lengths = {entry.name: entry.stat().st_size for entry in os.scandir(folder)}
        self._holds: dict[object, Collection[str]] = {}
        self._spares: dict[int, list[Path]] = {}
        """By length: the files of the last sweep's large blobs, for the next ones to overwrite."""

    def has(self, digest: str) -> bool:
        return digest in self._lengths

    def length(self, digest: str) -> int | None:
        return self._lengths.get(digest)

    def get(self, digest: str) -> bytes:
        if not self.has(digest):
            raise NotFoundError(f"blob {digest[:12]} is not here")
        try:
            blob = (self._folder / digest).read_bytes()
        except FileNotFoundError:
            blob = None
        if blob is None or digest_of(blob) != digest:
            if self.has(digest):
                log.warning(
                    "%s is corrupt or gone, and will be fetched again", self._folder / digest
                )
            self.remove(digest)
            raise NotFoundError(f"blob {digest[:12]} is no longer here")
        return blob

    def peek(self, digest: str, length: int) -> bytes:
        """A blob's first bytes, unchecked; none if it is not here."""
        with suppress(FileNotFoundError), (self._folder / digest).open("rb") as file:
            return file.read(length)
        return b""

    def drop_corrupt(self) -> None:
        """After a restart, `has` is only true once the files have been read."""
        for digest in list(self._lengths):
            with suppress(NotFoundError):
                self.get(digest)

    def put(self, blob: bytes, digest: str | None = None) -> str:
        """Pass `digest` only if you have just computed it from these bytes."""
        digest = digest or digest_of(blob)
        if not self.has(digest):
            spare = self._take_spare(len(blob))
            write_atomically(self._folder / digest, blob, durable=False, spare=spare)
            self._lengths[digest] = len(blob)
        return digest

    async def read(self, digest: str) -> bytes:
        if self._lengths.get(digest, 0) < _LARGE:
            return self.get(digest)
        return await asyncio.to_thread(self.get, digest)

    async def add(self, blob: bytes, digest: str | None = None) -> str:
        if len(blob) < _LARGE:
            digest = self.put(blob, digest)
        else:
            digest = await asyncio.to_thread(self.put, blob, digest)
        self.changed.notify()
        return digest

    def remove(self, digest: str) -> None:
        self._lengths.pop(digest, None)
        (self._folder / digest).unlink(missing_ok=True)

    def hold(self, name: object, digests: Iterable[str]) -> None:
        """Keep these through sweeps, in place of what was held under that name."""
        self._holds[name] = frozenset(digests)

    def release(self, name: object) -> None:
        self._holds.pop(name, None)

    @contextmanager
    def holding(self, digests: Iterable[str]) -> Iterator[None]:
        name = object()
        self.hold(name, digests)
        try:
            yield
        finally:
            self.release(name)

    def is_held(self, digest: str, but_for: object) -> bool:
        return any(digest in held for name, held in self._holds.items() if name != but_for)

    def sweep(self) -> None:
        """Remove every blob that nobody holds."""
        self.drop_spares()
        for digest in set(self._lengths).difference(*self._holds.values()):
            if self.keeps_spares and (length := self._lengths.get(digest, 0)) >= _LARGE:
                self._lengths.pop(digest, None)
                with suppress(OSError):
                    spare = (self._folder / digest).rename(draft_beside(self._folder / digest))
                    self._spares.setdefault(length, []).append(spare)
            self.remove(digest)

    def drop_spares(self) -> None:
        unused, self._spares = self._spares, {}
        for spare in chain(*unused.values()):
            spare.unlink(missing_ok=True)

    def _take_spare(self, length: int) -> Path | None:
        with suppress(LookupError):
            return self._spares[length].pop()
        return None
