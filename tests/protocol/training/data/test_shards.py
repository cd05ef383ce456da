import json

import numpy as np
import pytest

from protocol.base.errors import InvalidError
from protocol.training.data.shards import MAX_MANIFEST_BYTES, Shard, ShardIndex, ShardWriter

DOCUMENTS = [np.arange(start, start + 4) for start in range(0, 28, 4)]
MANIFEST = ShardIndex(300, (Shard("a.bin", 9, 7, "0" * 64),), (Shard("b.bin", 5, 4, "f" * 64),))


def write(folder, documents, **options):
    with ShardWriter(folder, "train", 300, shard_tokens=10, **options) as writer:
        for document in documents:
            writer.write(document, 3)
    return writer.shards


def test_shards_end_between_documents_and_match_their_entries(tmp_path):
    shards = write(tmp_path, DOCUMENTS)
    assert [(shard.tokens, shard.text_bytes) for shard in shards] == [(12, 9), (12, 9), (4, 3)]
    data = b"".join((tmp_path / shard.file).read_bytes() for shard in shards)
    assert data == b"".join(token.to_bytes(2, "little") for token in range(28))
    shards[0].verify(tmp_path / shards[0].file)
    with pytest.raises(InvalidError, match="digest"):
        shards[0].verify(tmp_path / shards[1].file)


@pytest.mark.parametrize(("vocab_size", "width"), [(256, 1), (257, 2), (65536, 2), (65537, 4)])
def test_tokens_take_as_few_bytes_as_they_can(tmp_path, vocab_size, width):
    with ShardWriter(tmp_path, "held_out", vocab_size) as writer:
        writer.write([vocab_size - 1], 1)
    (shard,) = writer.shards
    assert (tmp_path / shard.file).read_bytes() == (vocab_size - 1).to_bytes(width, "little")


def test_an_interrupted_writer_leaves_whole_shards_and_resumes(tmp_path):
    folder = tmp_path / "resumed"
    writer = ShardWriter(folder, "train", 300, shard_tokens=10)
    with pytest.raises(KeyboardInterrupt), writer:
        for document in DOCUMENTS[:4]:
            writer.write(document, 3)
        raise KeyboardInterrupt
    assert [path.name for path in folder.iterdir()] == ["train-000000.bin"]
    assert write(folder, DOCUMENTS[3:], finished=writer.shards) == write(tmp_path, DOCUMENTS)


@pytest.mark.parametrize("tokens", [[300], [-1], [0.5]])
def test_a_token_outside_the_vocabulary_is_not_wrapped_around(tmp_path, tokens):
    with pytest.raises(ValueError, match="from 0 to 299"):
        write(tmp_path, [tokens])


def test_a_manifest_survives_encoding():
    assert ShardIndex.parse(MANIFEST.encode()) == MANIFEST


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"version": True},
        {"dtype": "uint8"},
        {"vocab_size": "300"},
        {"train": []},
        {"train": {}},
        {"train": [7]},
        {"extra": 1},
    ],
)
def test_an_odd_manifest_is_invalid(change):
    with pytest.raises(InvalidError):
        ShardIndex.parse(json.dumps(json.loads(MANIFEST.encode()) | change).encode())


@pytest.mark.parametrize(
    "change",
    [
        *({"file": name} for name in ("../a.bin", "/a.bin", "a.bin\n", "a.json", "B.bin", 3)),
        *({"tokens": count} for count in (0, 9.0, True, 2**40)),
        {"text_bytes": -1},
        {"sha256": "0" * 63},
        {"url": "elsewhere"},
    ],
)
def test_an_odd_shard_is_invalid(change):
    content = json.loads(MANIFEST.encode())
    content["train"][0] |= change
    with pytest.raises(InvalidError):
        ShardIndex.parse(json.dumps(content).encode())


def test_bytes_that_are_no_manifest_are_invalid():
    oversized = MANIFEST.encode() + b" " * MAX_MANIFEST_BYTES
    for data in (b"", b"\xff", b"[]", b"[" * 100_000, b"9" * 5000, oversized):
        with pytest.raises(InvalidError):
            ShardIndex.parse(data)
