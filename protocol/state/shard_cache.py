"""The run's token shards: fetched from the Hub ahead of need, verified, and kept within a limit."""

import asyncio
import hashlib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.files import write_atomically
from protocol.base.interfaces import Hub
from protocol.base.retry import retry
from protocol.run import Run
from protocol.training.data.pages import Corpus
from protocol.training.data.shards import MANIFEST_FILE, Shard, ShardIndex

DATA_FOLDER = "data"
DEFAULT_CACHE_BYTES = 8 * 2**30
SMALL_CORPUS_BYTES = 2**26
_MANIFEST_LIMIT = 2**25
_ATTEMPTS = 3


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
        )
        self._repo = _data_repo(run)
        self._hub = hub
        self._folder = folder
        self._limit = limit
        self._pace = pace
        self._loop = asyncio.get_running_loop()
        self._fetching = asyncio.Lock()
        self._verified: set[Shard] = set()
        self._wanted: frozenset[Shard] = frozenset()

    async def keep_ready(self, shards: Iterable[Shard]) -> None:
        """Fetch these now, and never evict them, until the next call."""
        shards = list(shards)
        self._wanted = frozenset(shards)
        for shard in shards:
            await self._ensure(shard)

    def _locate(self, shard: Shard) -> Path:
        """Runs in a worker thread, and blocks it for a shard that nobody foresaw."""
        if shard not in self._verified:
            fetch = retry("fetch a shard", partial(self._ensure, shard), self._pace, _ATTEMPTS)
            asyncio.run_coroutine_threadsafe(fetch, self._loop).result()
        return self._path(shard)

    def _path(self, shard: Shard) -> Path:
        return self._folder / shard.file

    async def _ensure(self, shard: Shard) -> None:
        async with self._fetching:
            if shard in self._verified:
                return
            path, size = self._path(shard), self.corpus.manifest.file_size(shard)
            try:
                if not await asyncio.to_thread(_is_sound, shard, path):
                    self._evict(size)
                    commit = await self._hub.resolve(self._repo)
                    name = f"{DATA_FOLDER}/{shard.file}"
                    await self._hub.download(self._repo, commit, name, path, size)
                    await asyncio.to_thread(shard.verify, path)
                os.utime(path)
            except (InvalidError, OSError) as error:
                path.unlink(missing_ok=True)
                raise UnavailableError(f"shard {shard.file} of {self._repo}: {error}") from None
            self._verified.add(shard)

    def _evict(self, room: int) -> None:
        """Oldest first. A shard that is still mapped stays readable until it is unmapped."""
        names = {path.name for path in self._folder.iterdir()}
        held = [shard for shard in self.corpus.manifest.shards if shard.file in names]
        excess = room + sum(map(self.corpus.manifest.file_size, held)) - self._limit
        for shard in sorted(held, key=lambda shard: self._path(shard).stat().st_mtime):
            if excess > 0 and shard not in self._wanted:
                self._verified.discard(shard)
                self._path(shard).unlink()
                excess -= self.corpus.manifest.file_size(shard)


async def open_corpus(
    run: Run, hub: Hub, folder: Path, *, limit: int = DEFAULT_CACHE_BYTES, pace: float = 1.0
) -> ShardCache:
    """One attempt. A small corpus is fetched whole, and then never needs the Hub again."""
    path, repo = folder / MANIFEST_FILE, _data_repo(run)
    data = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(data).hexdigest() != run.spec.data.manifest:
        name = f"{DATA_FOLDER}/{MANIFEST_FILE}"
        data = await hub.read(repo, await hub.resolve(repo), name, _MANIFEST_LIMIT)
        if hashlib.sha256(data).hexdigest() != run.spec.data.manifest:
            raise UnavailableError(f"{name} in {repo} is not the one that the run spec names")
        write_atomically(path, data, durable=False)
    manifest = ShardIndex.parse(data)
    cache = ShardCache(run, hub, manifest, folder, limit, pace)
    if sum(map(manifest.file_size, manifest.shards)) <= min(limit, SMALL_CORPUS_BYTES):
        await cache.keep_ready(manifest.shards)
    return cache


def _data_repo(run: Run) -> str:
    return run.spec.data.repo or run.repo


def _is_sound(shard: Shard, path: Path) -> bool:
    try:
        shard.verify(path)
    except (InvalidError, FileNotFoundError):
        return False
    return True
