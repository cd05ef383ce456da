"""A few rows of the corpus, read from the Hub by range and checked against the run spec."""

import asyncio
from collections.abc import Sequence

from protocol.base.errors import UnavailableError
from protocol.base.interfaces import Hub
from protocol.base.tasks import all_of
from protocol.training.data import chunks
from protocol.training.data.chunks import CHUNK_BYTES, CHUNKS_FILE, DIGEST_BYTES
from protocol.training.data.shards import DATA_FOLDER, Shard, ShardIndex

_READS_AT_ONCE = 8


class RowReader:
    """`root` is the spec's `data.chunks`."""

    def __init__(self, hub: Hub, repo: str, manifest: ShardIndex, root: str) -> None:
        self._hub = hub
        self._repo = repo
        self._manifest = manifest
        self._root = bytes.fromhex(root)
        self._spans = chunks.table_spans(manifest)
        self._table_digests: dict[Shard, bytes] = {}
        self._turns = asyncio.Semaphore(_READS_AT_ONCE)

    async def read(self, places: Sequence[tuple[Shard, int]], tokens: int) -> list[bytes]:
        """Reads that many tokens at each of these shards and positions."""
        commit, train = await self._hub.resolve(self._repo), self._manifest.train
        if not self._table_digests:
            span = range(DIGEST_BYTES * len(train))
            head = await self._range(commit, CHUNKS_FILE, span)
            _check(chunks.digest(head), self._root, CHUNKS_FILE)
            self._table_digests = dict(zip(train, chunks.split(head, DIGEST_BYTES), strict=True))
        shards = list(dict.fromkeys(shard for shard, _ in places))
        found = await all_of(*(self._table(commit, shard) for shard in shards))
        tables = dict(zip(shards, found, strict=True))
        return await all_of(
            *(self._row(commit, shard, tables[shard], start, tokens) for shard, start in places)
        )

    async def _table(self, commit: str, shard: Shard) -> bytes:
        table = await self._range(commit, CHUNKS_FILE, self._spans[shard])
        _check(chunks.digest(table), self._table_digests[shard], CHUNKS_FILE)
        return table

    async def _row(self, commit: str, shard: Shard, table: bytes, start: int, tokens: int) -> bytes:
        width = self._manifest.dtype.itemsize
        start, stop = start * width, (start + tokens) * width
        first, last = start // CHUNK_BYTES, -(-stop // CHUNK_BYTES)
        span = range(first * CHUNK_BYTES, min(last * CHUNK_BYTES, self._manifest.file_size(shard)))
        data = await self._range(commit, shard.file, span)
        found = b"".join(map(chunks.digest, chunks.split(data, CHUNK_BYTES)))
        _check(found, table[first * DIGEST_BYTES : last * DIGEST_BYTES], shard.file)
        return data[start - span.start : stop - span.start]

    async def _range(self, commit: str, name: str, span: range) -> bytes:
        async with self._turns:
            return await self._hub.read_range(self._repo, commit, f"{DATA_FOLDER}/{name}", span)


def _check(found: bytes, expected: bytes, name: str) -> None:
    if found != expected:
        raise UnavailableError(f"{name} in the run's repo is not the one that the run spec names")
