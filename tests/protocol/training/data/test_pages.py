import hashlib
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from protocol.base.errors import InvalidError, OperatorError, UnavailableError
from protocol.training.data.pages import (
    WINDOW_BLOCKS,
    WINDOW_SHARDS,
    Corpus,
    PageStream,
)
from protocol.training.data.shards import ShardIndex, ShardWriter

PATIENCE = 30


def counting_manifest(folder, train, held_out=(), vocab_size=10_000):
    """Shards of the given lengths. Each split's tokens count up from 0."""
    splits = []
    for split, lengths in (("train", train), ("held_out", held_out)):
        with ShardWriter(folder, split, 10_000, shard_tokens=1) as writer:
            for end, length in zip(np.cumsum(lengths), lengths, strict=True):
                writer.write(np.arange(end - length, end), length)
        splits.append(writer.shards)
    return ShardIndex(vocab_size, *splits)


def corpus_of(folder, manifest, before_locating=lambda shard: None, seed=7):
    def locate(shard):
        before_locating(shard)
        return folder / shard.file

    return Corpus(manifest, locate, seed=seed, batch_size=3, sequence_length=4)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    return folder, counting_manifest(folder, [100] * 80)


def test_pages_never_change(large):
    """Validators rebuild miners' pages, so a change here is a change of protocol."""
    page = corpus_of(*large).page("hotkey", 5000, "0xabc", 2)
    assert page.dtype == torch.long
    assert page.tolist() == [list(range(start, start + 5)) for start in (5908, 5949, 6743)]


def test_a_page_follows_the_documented_formula(tmp_path):
    stream = hashlib.shake_256(b'["swarm-node/pages/1","page",7,"hotkey",5,"0xabc",2]').digest(24)
    starts = [int.from_bytes(stream[at : at + 8], "little") % 996 for at in (0, 8, 16)]
    page = corpus_of(tmp_path, counting_manifest(tmp_path, [1000])).page("hotkey", 5, "0xabc", 2)
    assert page[:, 0].tolist() == starts


def test_every_ingredient_changes_the_page(large):
    keys = [
        ("a", 1, "x", 0),
        ("b", 1, "x", 0),
        ("a", 2, "x", 0),
        ("a", 1, "y", 0),
        ("a", 1, "x", 1),
    ]
    pages = [corpus_of(*large).page(*key) for key in keys]
    pages.append(corpus_of(*large, seed=8).page(*keys[0]))
    assert len({str(page) for page in pages}) == len(pages)


def test_a_window_of_blocks_needs_only_the_shards_announced_for_it(large):
    located = set()
    corpus = corpus_of(*large, located.add)
    announced = corpus.shards_for("a", WINDOW_BLOCKS)
    for block in range(WINDOW_BLOCKS, 2 * WINDOW_BLOCKS, 23):
        corpus.page("a", block, str(block), 0)
    assert located == set(announced)
    assert len(announced) <= WINDOW_SHARDS
    assert announced != corpus.shards_for("a", 2 * WINDOW_BLOCKS)
    assert announced != corpus.shards_for("b", WINDOW_BLOCKS)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_rows_start_anywhere_but_in_short_shards_and_never_span_two(tmp_path):
    corpus = corpus_of(tmp_path, counting_manifest(tmp_path, [5, 4, 7]))
    starts = {int(row[0]) for counter in range(30) for row in corpus.page("a", 0, "x", counter)}
    assert starts == {0, 9, 10, 11}


def test_too_little_text_is_the_operators_to_mend(tmp_path):
    with pytest.raises(OperatorError, match="no train shard has the 5 tokens"):
        corpus_of(tmp_path, counting_manifest(tmp_path, [4, 4]))
    with pytest.raises(OperatorError, match="no held-out shard"):
        corpus_of(tmp_path, counting_manifest(tmp_path, [5], [4])).held_out(1)


def test_held_out_rows_are_disjoint_and_evenly_spread(tmp_path):
    corpus = corpus_of(tmp_path, counting_manifest(tmp_path, [5], [17, 3, 21]))
    starts = [[page[:, 0].tolist() for page in corpus.held_out(limit)] for limit in (9, 1)]
    assert starts == [[[0, 5, 10], [20, 25, 30], [35]], [[0, 10, 25]]]


def test_a_shard_that_belies_its_manifest_is_invalid(tmp_path):
    manifest = counting_manifest(tmp_path, [9000], vocab_size=257)
    with pytest.raises(InvalidError, match="beyond the vocabulary"):
        corpus_of(tmp_path, manifest).page("a", 0, "x", 0)
    (tmp_path / manifest.train[0].file).write_bytes(b"cut")
    with pytest.raises(InvalidError, match="has 3 bytes"):
        corpus_of(tmp_path, manifest).page("a", 0, "x", 0)


def assert_serves(stream, corpus, block, counters):
    for counter in counters:
        served_block, page = stream.next(PATIENCE)
        assert served_block == block
        assert torch.equal(page, corpus.page("a", block, "x", counter))


def test_a_stream_without_a_thread_switches_blocks_at_once(large):
    corpus, threads = corpus_of(*large), set(threading.enumerate())
    stream = PageStream(corpus, "a", ahead=0)
    assert stream.next(0) is None
    stream.reseed(1, "x")
    assert_serves(stream, corpus, 1, range(3))
    stream.reseed(2, "x", start=5)
    assert_serves(stream, corpus, 2, range(5, 8))
    assert set(threading.enumerate()) <= threads


def test_the_old_block_is_served_for_as_long_as_the_new_ones_shards_download(large):
    corpus, downloaded, later = corpus_of(*large), threading.Event(), 9 * WINDOW_BLOCKS
    at_hand = corpus.shards_for("a", 1)
    slow = corpus_of(*large, lambda shard: shard in at_hand or downloaded.wait())
    stream = PageStream(slow, "a", ahead=2)
    stream.reseed(1, "x")
    assert_serves(stream, corpus, 1, range(3))

    stream.reseed(later, "x", start=4)
    assert_serves(stream, corpus, 1, range(3, 40))

    downloaded.set()
    counter = 40
    while (served := stream.next(PATIENCE))[0] == 1:
        assert torch.equal(served[1], corpus.page("a", 1, "x", counter))
        counter += 1
    assert torch.equal(served[1], corpus.page("a", later, "x", 4))
    assert_serves(stream, corpus, later, range(5, 20))
    stream.close()


def test_a_readers_error_surfaces_and_costs_no_page(large):
    failures = [UnavailableError("the Hub is down")]

    def fail_once(shard):
        if failures:
            raise failures.pop()

    stream = PageStream(corpus_of(*large, fail_once), "a")
    stream.reseed(1, "x")
    with pytest.raises(UnavailableError):
        stream.next(PATIENCE)
    assert_serves(stream, corpus_of(*large), 1, range(3))
    stream.close()


def test_closing_ends_the_threads_and_every_wait(large):
    others = set(threading.enumerate())
    stream = PageStream(corpus_of(*large), "a")
    stream.reseed(1, "x")
    stream.next(PATIENCE)
    ours = set(threading.enumerate()) - others
    stream.close()
    assert stream.next() is None
    for thread in ours:
        thread.join(PATIENCE)
    assert ours
    assert not any(thread.is_alive() for thread in ours)
