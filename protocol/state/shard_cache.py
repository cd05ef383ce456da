"""The run's token shards: fetched from the Hub ahead of need, verified, and kept within a limit."""

import asyncio
import hashlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.files import draft_beside, write_atomically
from protocol.base.interfaces import Hub
from protocol.base.retry import retry
from protocol.messages.amendments import NewData
from protocol.run import Run
from protocol.state.row_reader import RowReader
from protocol.training.data.pages import Corpus, Place
from protocol.training.data.shards import DATA_FOLDER, MANIFEST_FILE, Shard, ShardIndex

log = logging.getLogger(__name__)

_Stamp = tuple[int, int, int]

DEFAULT_CACHE_BYTES = 8 * 2**30
SMALL_CORPUS_BYTES = 2**26
_MANIFEST_LIMIT = 2**25
_ATTEMPTS = 3


@dataclass(frozen=True)
class _Origin:
    """Where one manifest's shards come from, and where we keep them."""

    repo: str
    folder: Path
    row_reader: RowReader | None


class ShardCache:
    """Build it with `open_corpus`, on the event loop that will do its downloads."""

    def __init__(
        self, run: Run, hub: Hub, manifest: ShardIndex, folder: Path, limit: int, pace: float
    ) -> None:
        inner = run.spec.inner
        self.corpus = Corpus(
            manifest,
            self._locate,
            seed=run.spec.seed,
            batch_size=inner.batch_size,
            sequence_length=inner.sequence_length,
            has=lambda shard: self._path(shard).exists(),
        )
        self._run = run
        self._hub = hub
        self._origins: dict[Shard, _Origin] = {}
        self._add(manifest, _data_repo(run), run.spec.data.chunks, folder)
        self._followed: dict[int, NewData] = {}
        """The amended data that the corpus knows of, by its first round."""
        self._folder = folder
        self._limit = limit
        self._pace = pace
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.current_thread()
        self._fetching: defaultdict[Shard, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._verified: dict[Shard, _Stamp | None] = {}
        """How each shard's file looked when we hashed it."""
        self._wanted: frozenset[Shard] = frozenset()

    async def follow_amendments(self) -> None:
        """Learn of any corpus that the owner has since named, or withdrawn."""
        run, known = self._run, self._followed
        named = {entry.from_round: entry.data for entry in run.amendments if entry.data}
        if named == known:
            return
        first = min(number for number in named | known if named.get(number) != known.get(number))
        for number in sorted({first, *(each for each in named if each > first)}):
            manifest = self.corpus.manifest
            if data := named.get(max((each for each in named if each <= number), default=0)):
                folder = self._folder / data.manifest[:16]
                manifest = await _read_manifest(self._hub, data.repo, data.manifest, folder)
                self._add(manifest, data.repo, data.chunks, folder)
            self.corpus.train_on(
                manifest,
                block=run.boundary(number - 1),
                validators_block=number * run.spec.blocks_per_round,
            )
        self._followed = named

    def _add(self, manifest: ShardIndex, repo: str, chunks: str | None, folder: Path) -> None:
        reader = RowReader(self._hub, repo, manifest, chunks) if chunks else None
        self._origins = (
            dict.fromkeys(manifest.shards, _Origin(repo, folder, reader)) | self._origins
        )

    async def keep_ready(self, shards: Iterable[Shard]) -> None:
        """Fetch these now, and never evict them, until the next call."""
        shards = list(shards)
        self._wanted = frozenset(shards)
        for shard in shards:
            await self._ensure(shard)

    async def rows(self, places: Sequence[Place]) -> Tensor:
        """A few rows from anywhere in the corpus. A run without `data.chunks` has no way to check
        a part of a shard, so there each shard is fetched whole."""
        corpus, found = self.corpus, dict[Place, bytes]()
        lacking = defaultdict[RowReader, list[Place]](list)
        for shard, start in places:
            if (reader := self._origins[shard].row_reader) and not corpus.has(shard):
                lacking[reader].append((shard, start))
        for reader, some in lacking.items():
            found |= zip(some, await reader.read(some, corpus.sequence_length + 1), strict=True)
        for shard, start in sorted(set(places) - set(found), key=lambda place: place[0].file):
            await self._ensure(shard)
            with self._path(shard).open("rb") as file:
                file.seek(start * corpus.manifest.dtype.itemsize)
                length = (corpus.sequence_length + 1) * corpus.manifest.dtype.itemsize
                found[shard, start] = file.read(length)
        return corpus.decode(places, [found[place] for place in places])

    def _locate(self, shard: Shard) -> Path:
        """Returns a shard's file. If it was not prefetched, a worker thread waits for the download,
        and the event loop gets `UnavailableError`."""
        path = self._path(shard)
        if not self._is_verified(shard) and _is_sound(shard, path):
            self._verified[shard] = _stamp(path)
        if not self._is_verified(shard):
            if threading.current_thread() is self._loop_thread:
                raise UnavailableError(f"shard {shard.file} has not been fetched yet")
            fetch = retry("fetch a shard", partial(self._ensure, shard), self._pace, _ATTEMPTS)
            asyncio.run_coroutine_threadsafe(fetch, self._loop).result()
        return path

    def _is_verified(self, shard: Shard) -> bool:
        stamp = _stamp(self._path(shard))
        if self._verified.get(shard, stamp) != stamp:
            log.warning("%s has changed or is gone; we check it, and fetch it", self._path(shard))
            self._verified.pop(shard, None)
        return stamp is not None and shard in self._verified

    def _path(self, shard: Shard) -> Path:
        return self._origins[shard].folder / shard.file

    async def _ensure(self, shard: Shard) -> None:
        async with self._fetching[shard]:
            if self._is_verified(shard):
                return
            path, size = self._path(shard), self.corpus.manifest.file_size(shard)
            repo, unchecked = self._origins[shard].repo, draft_beside(path, "unchecked")
            try:
                if not await asyncio.to_thread(_is_sound, shard, path):
                    path.unlink(missing_ok=True)
                    commit = await self._hub.resolve(repo)
                    self._evict(size)
                    name = f"{DATA_FOLDER}/{shard.file}"
                    await self._hub.download(repo, commit, name, unchecked, size)
                    await asyncio.to_thread(shard.verify, unchecked)
                    unchecked.replace(path)
                os.utime(path)
            except (InvalidError, OSError) as error:
                unchecked.unlink(missing_ok=True)
                raise UnavailableError(f"shard {shard.file} of {repo}: {error}") from None
            self._verified[shard] = _stamp(path)

    def _evict(self, room: int) -> None:
        """Oldest first."""
        on_disk = {(path.parent, path.name) for path in self._folder.rglob("*.bin")}
        held = [shard for shard, at in self._origins.items() if (at.folder, shard.file) in on_disk]
        excess = room + sum(map(self.corpus.manifest.file_size, held)) - self._limit
        for shard in sorted(held, key=lambda shard: self._path(shard).stat().st_mtime):
            if excess > 0 and shard not in self._wanted:
                self._verified.pop(shard, None)
                self._path(shard).unlink()
                excess -= self.corpus.manifest.file_size(shard)


async def open_corpus(
    run: Run, hub: Hub, folder: Path, *, limit: int = DEFAULT_CACHE_BYTES, pace: float = 1.0
) -> ShardCache:
    """One attempt. A small corpus is fetched whole, and then never needs the Hub again."""
    manifest = await _read_manifest(hub, _data_repo(run), run.spec.data.manifest, folder)
    cache = ShardCache(run, hub, manifest, folder, limit, pace)
    if sum(map(manifest.file_size, manifest.shards)) <= min(limit, SMALL_CORPUS_BYTES):
        await cache.keep_ready(manifest.shards)
    await cache.follow_amendments()
    return cache


async def _read_manifest(hub: Hub, repo: str, digest: str | None, folder: Path) -> ShardIndex:
    path = folder / MANIFEST_FILE
    data = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(data).hexdigest() != digest:
        name = f"{DATA_FOLDER}/{MANIFEST_FILE}"
        data = await hub.read(repo, await hub.resolve(repo), name, _MANIFEST_LIMIT)
        if hashlib.sha256(data).hexdigest() != digest:
            raise UnavailableError(f"{name} in {repo} is not the one that the run names")
        with suppress(OSError):  # it is fetched again at the next start
            write_atomically(path, data, durable=False)
    return ShardIndex.parse(data)


def _data_repo(run: Run) -> str:
    return run.spec.data.repo or run.repo


def _stamp(path: Path) -> _Stamp | None:
    """Changes with any write to the file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_sound(shard: Shard, path: Path) -> bool:
    try:
        shard.verify(path)
    except (InvalidError, FileNotFoundError):
        return False
    return True
