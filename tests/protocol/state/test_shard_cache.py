import asyncio
import hashlib
import os

import numpy as np
import pytest

from node.owner.data.prepare import prepare
from protocol.base.errors import UnavailableError
from protocol.clients.hub import HuggingFaceHub
from protocol.state.shard_cache import ShardCache, open_corpus
from protocol.training.data.chunks import CHUNK_BYTES, CHUNKS_FILE, write_chunks
from protocol.training.data.shards import ShardIndex, ShardWriter
from tests.protocol.runs import run_of
from tests.rig.hub import serve_hub


@pytest.fixture
async def published(tmp_path):
    (tmp_path / "text").mkdir()
    for number in range(60):
        (tmp_path / "text" / f"{number}.txt").write_text(f"line {number} of the corpus\n" * 50)
    manifest = prepare([str(tmp_path / "text")], tmp_path / "data", shard_tokens=1000)
    files = {f"data/{path.name}": path for path in (tmp_path / "data").glob("[!.]*.*")}
    digest = hashlib.sha256(manifest.encode()).hexdigest()
    async with serve_hub(tmp_path / "hub") as (_, url):
        hub = HuggingFaceHub(url, "devnet-owner")
        await hub.create("owner/test")
        await hub.commit("owner/test", files, "data")
        yield run_of(data={"manifest": digest}), hub, manifest


def held(folder, manifest):
    return {shard for shard in manifest.shards if (folder / shard.file).exists()}


async def test_only_needed_shards_are_fetched_and_the_cache_stays_within_its_limit(
    published, tmp_path
):
    run, hub, manifest = published
    folder, limit = tmp_path / "cache", 12_000
    cache = await open_corpus(run, hub, folder, limit=limit)
    assert not held(folder, manifest)
    for window in range(3):
        needed = cache.corpus.shards_for("miner", window * 5000)
        await cache.keep_ready(needed)
        assert set(needed) <= held(folder, manifest)
        assert sum(map(manifest.file_size, held(folder, manifest))) <= limit
    unforeseen = await asyncio.to_thread(cache.corpus.page, "auditor", 0, "hash", 0)
    assert b"of the corpus" in bytes(unforeseen[0].tolist())


async def test_a_shard_that_the_hub_changed_is_never_used(published, tmp_path):
    run, hub, manifest = published
    shard = manifest.train[0]
    await hub.commit("owner/test", {f"data/{shard.file}": bytes(manifest.file_size(shard))}, "swap")
    cache = await open_corpus(run, hub, tmp_path / "cache", limit=12_000)
    with pytest.raises(UnavailableError, match=shard.file):
        await cache.keep_ready([shard])
    assert not held(tmp_path / "cache", manifest)


async def test_rows_are_read_by_range_and_a_changed_chunk_is_refused(tmp_path):
    data = tmp_path / "data"
    with ShardWriter(data, "train", 300) as writer:
        writer.write(np.arange(100_000) % 299, 0)
    manifest, (shard,) = ShardIndex(300, writer.shards, ()), writer.shards
    root = write_chunks(manifest, data, data / CHUNKS_FILE)
    files = {f"data/{path.name}": path for path in data.iterdir()}
    async with serve_hub(tmp_path / "hub") as (_, url):
        hub, run = (
            HuggingFaceHub(url, "devnet-owner"),
            run_of(data={"manifest": "0" * 64, "chunks": root}),
        )
        await hub.create(run.repo)
        await hub.commit(run.repo, files, "data")
        cache = ShardCache(run, hub, manifest, tmp_path / "cache", 0, 1.0)
        width = run.spec.inner.sequence_length + 1
        starts = [0, CHUNK_BYTES // 2 - 3, shard.tokens - width]  # the second spans two chunks
        rows = await cache.rows([(shard, start) for start in starts])
        assert rows.tolist() == [[n % 299 for n in range(at, at + width)] for at in starts]
        assert not (tmp_path / "cache").exists()

        changed = b"\1" + (data / shard.file).read_bytes()[1:]
        await hub.commit(run.repo, {f"data/{shard.file}": changed}, "swap")
        with pytest.raises(UnavailableError, match=shard.file):
            await cache.rows([(shard, 5)])


@pytest.mark.parametrize("damage", [lambda data: bytes(len(data)), lambda data: data[:10], None])
async def test_a_shard_that_is_damaged_while_in_use_is_reported_and_fetched_again(
    published, tmp_path, damage, caplog
):
    run, hub, _ = published
    cache = await open_corpus(run, hub, tmp_path / "cache")
    page = cache.corpus.page("miner", 0, "hash", 0)
    for path in (tmp_path / "cache").glob("train-*"):
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
        if damage:  # as if it came later than the clock's resolution
            os.utime(path, ns=(0, 0))
    assert (await asyncio.to_thread(cache.corpus.page, "miner", 0, "hash", 0)).equal(page)
    assert "has changed or is gone" in caplog.text
