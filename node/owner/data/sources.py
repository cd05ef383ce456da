"""The files of a corpus, local or in a Hub dataset, in an order that never changes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from node.owner.data.folder import is_prepared
from protocol.base.errors import OperatorError

_DATASET_MARKS = ("dataset_dict.json", "dataset_info.json")
_DATASET_FILES = (*_DATASET_MARKS, "state.json")
"""What `datasets` saves beside the Arrow files."""


@dataclass(frozen=True)
class SourceFile:
    name: str
    size: int
    version: str
    """Changes when the content does, so that a resumed preparation can tell."""
    local: Callable[[], AbstractContextManager[Path]]
    """The file on this disk, for the length of a `with`."""
    named: bool = False
    """Asked for by name, rather than found in a folder."""


def list_files(sources: Sequence[str], out: Path | None = None) -> list[SourceFile]:
    files: dict[str, SourceFile] = {}
    for source in sources:
        try:
            found = list((_hub_files if source.startswith("hf:") else _local_files)(source, out))
        except OSError as error:
            raise OperatorError(
                f"cannot read {error.filename}: {error.strerror}; "
                "check the path (a Hub dataset is hf://datasets/OWNER/NAME)"
            ) from None
        for file in found:
            files.setdefault(file.name, file)
    return list(files.values())


def _hub_files(address: str, out: Path | None) -> Iterator[SourceFile]:
    from node.owner.data.hub_dataset import HubDataset

    dataset = HubDataset.survey(address)
    for path, size in dataset.sizes.items():
        download = partial(dataset.download, path, out / ".download" if out else None)
        # Not the commit: an edit of the dataset's card should not undo days of work.
        yield SourceFile(f"hf://datasets/{dataset.repo}/{path}", size, str(size), download)


def _local_files(source: str, out: Path | None) -> Iterator[SourceFile]:
    path = Path(source).expanduser()
    if is_prepared(path):
        raise OperatorError(f"{path} is prepared already; name it as the run's data.path")
    if path.is_dir():
        for found in _walk(path, out.resolve() if out else None):
            yield _local_file(found, named=False)
    elif path.exists() and not path.is_file():
        raise OperatorError(f"{path} is a pipe or a device, which cannot resume; give a file")
    else:
        yield _local_file(path, named=True)


def _local_file(path: Path, *, named: bool) -> SourceFile:
    status = path.stat()
    name, version = os.path.normpath(path.absolute()), str(status.st_mtime_ns)
    return SourceFile(name, status.st_size, version, lambda: nullcontext(path), named)


def _walk(folder: Path, out: Path | None) -> Iterator[Path]:
    """Links to folders are not followed, since they can loop."""
    is_dataset = any((folder / name).is_file() for name in _DATASET_MARKS)
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (is_dataset and path.name in _DATASET_FILES):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (
            path.is_symlink() or path.resolve() == out or is_prepared(path)
        ):
            yield from _walk(path, out)
