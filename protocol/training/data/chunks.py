"""Digests of a corpus in small chunks, so that a few rows can be checked without their shard.

`chunks.bin` starts with the SHA-256 of each train shard's table, and the run spec names the
SHA-256 of that list. The tables follow. Each has a digest for every `CHUNK_BYTES` of its shard.
"""

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path

from protocol.training.data.shards import Shard, ShardIndex

CHUNKS_FILE = "chunks.bin"
CHUNK_BYTES = 2**16
DIGEST_BYTES = 32


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def split(data: bytes, size: int) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))


def table_spans(manifest: ShardIndex) -> dict[Shard, range]:
    """Where in the file each shard's table lies."""
    lengths = [
        -(-manifest.file_size(each) // CHUNK_BYTES) * DIGEST_BYTES for each in manifest.train
    ]
    starts = accumulate(lengths, initial=DIGEST_BYTES * len(lengths))
    return {
        shard: range(start, start + length)
        for shard, start, length in zip(manifest.train, starts, lengths, strict=False)
    }


def write_chunks(manifest: ShardIndex, folder: Path, to: Path) -> str:
    """Returns the digest for the run spec."""
    head = b""
    to.parent.mkdir(parents=True, exist_ok=True)
    with to.open("wb") as out:
        out.seek(DIGEST_BYTES * len(manifest.train))
        for shard in manifest.train:
            with (folder / shard.file).open("rb") as file:
                table = b"".join(map(digest, iter(partial(file.read, CHUNK_BYTES), b"")))
            out.write(table)
            head += digest(table)
        out.seek(0)
        out.write(head)
    return digest(head).hex()
