"""A swept blob's file is reused, and never served or left to pile up."""

import pytest

from protocol.base.errors import NotFoundError
from protocol.state.blobs import BlobStore

SIZE = 2**18


def test_the_next_blob_of_that_length_takes_over_a_swept_blob_s_file(tmp_path):
    store = BlobStore(tmp_path / "blobs")
    old = store.put(b"a" * SIZE)
    (tmp_path / "link").hardlink_to(tmp_path / "blobs" / old)
    store.sweep()
    with pytest.raises(NotFoundError):
        store.get(old)

    new = store.put(b"b" * SIZE)

    assert store.get(new) == b"b" * SIZE
    assert [path.name for path in (tmp_path / "blobs").iterdir()] == [new]
    assert (tmp_path / "link").samefile(tmp_path / "blobs" / new)


def test_a_file_that_nothing_took_over_is_gone_after_the_next_sweep(tmp_path):
    store = BlobStore(tmp_path)
    held = store.put(b"h" * SIZE)
    store.hold("test", [held])
    for extra in range(1, 4):
        store.put(bytes(SIZE + extra))
        store.sweep()
        assert len(list(tmp_path.iterdir())) == 2
    store.sweep()
    assert [path.name for path in tmp_path.iterdir()] == [held]
    assert store.get(held) == b"h" * SIZE
