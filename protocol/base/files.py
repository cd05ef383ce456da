"""Atomic writes: a reader, or a restart, sees the old file or the new one and never a mix."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DRAFT_SUFFIX = ".draft"


@contextmanager
def replacing(path: Path, *, durable: bool = True, spare: Path | None = None) -> Iterator[Path]:
    """Yield a draft's path to write to, and move the draft over `path` if all went well.

    `durable` also survives a power cut. Files that are checked by digest when read can do without.
    A `spare` file, if it is there, becomes the draft: see `overwrite`.
    """
    make_folder(path.parent, durable=durable)
    draft = draft_beside(path)
    if spare:
        with suppress(FileNotFoundError):
            spare.rename(draft)
    try:
        yield draft
        if durable:
            replace_durably(draft, path)
        else:
            draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def make_folder(folder: Path, *, durable: bool = True) -> None:
    """Also flushes each parent's entry, without which a power cut could lose the files in it."""
    if folder.is_dir():
        return
    new = [each for each in (folder, *folder.parents) if durable and not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in new:
        _flush(each.parent)


def draft_beside(path: Path, tag: str = "") -> Path:
    """A name that `remove_drafts` will clear away. Without a tag, it is a new one each time."""
    return path.with_name(f".{path.name}.{tag or uuid.uuid4().hex[:8]}{_DRAFT_SUFFIX}")


def replace_durably(source: Path, path: Path) -> None:
    """Even after a power cut, `path` holds either its old content or all of `source`."""
    _flush(source)
    source.replace(path)
    _flush(path.parent)


def overwrite(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Write over what the file holds. In a virtual machine, pages that are in the cache already
    can be written twenty times as fast as new ones."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.writelines(chunks)
        file.truncate()


def write_atomically(
    path: Path, data: bytes, *, durable: bool = True, spare: Path | None = None
) -> None:
    with replacing(path, durable=durable, spare=spare) as draft:
        overwrite(draft, [data])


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
