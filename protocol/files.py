"""Atomic writes: a reader, or a restart, sees the old file or the new one and never a mix."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DRAFT_SUFFIX = ".draft"


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a draft's path to write to, and move the draft over `path` if all went well.

    `durable` also survives a power cut. Files that are checked by digest when read can do without.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_DRAFT_SUFFIX}")
    try:
        yield draft
        if durable:
            replace_durably(draft, path)
        else:
            draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def replace_durably(source: Path, path: Path) -> None:
    """Even after a power cut, `path` is its old self or the whole of `source`."""
    _flush(source)
    source.replace(path)
    _flush(path.parent)


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as draft:
        draft.write_bytes(data)


def remove_drafts(folder: Path) -> None:
    """Remove what killed writers left behind. Only for a folder that nobody is writing to."""
    for draft in folder.rglob(f".*{_DRAFT_SUFFIX}"):
        draft.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
