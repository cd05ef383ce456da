"""A Hub dataset's files, each downloaded when its turn comes and removed after it."""

import glob
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from protocol.base.errors import OperatorError
from protocol.clients.hub import fetch_public, survey_public

_ADDRESS = re.compile(r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<within>.*?))?/*")
_DATA_FILE = re.compile(
    r"\.(parquet|arrow|(csv|tsv|jsonl|ndjson|json|txt)(\.(gz|bz2|xz|zst|zstd))?)$", re.IGNORECASE
)
_NOT_DATA = re.compile(
    r"(^|/)(\.|(dataset_infos?|state|requirements|license)\.\w+$)", re.IGNORECASE
)
_TEST_SPLIT = re.compile(r"(^|[/._-])(test|validation|valid|val|dev|eval)[/._-]", re.IGNORECASE)


@dataclass(frozen=True)
class HubDataset:
    repo: str
    commit: str
    sizes: dict[str, int]
    """Each chosen file's size in bytes, by path."""

    @classmethod
    def survey(cls, address: str) -> "HubDataset":
        if not (parts := _ADDRESS.fullmatch(address)):
            raise OperatorError(f"{address} should be hf://datasets/OWNER/NAME, or a path in it")
        listing = survey_public(parts["repo"], repo_type="dataset")
        paths = choose_files(sorted(listing.sizes), parts["within"] or "")
        if not paths:
            raise OperatorError(
                f"{address} has no Parquet, JSON Lines or text file to train on; check the path"
            )
        return cls(parts["repo"], listing.commit, {path: listing.sizes[path] for path in paths})

    @contextmanager
    def download(self, path: str, scratch: Path | None) -> Iterator[Path]:
        folder = scratch or Path(tempfile.mkdtemp())
        try:
            fetch_public(
                self.repo,
                [glob.escape(path)],
                repo_type="dataset",
                revision=self.commit,
                into=folder,
            )
            yield folder / path
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def choose_files(paths: list[str], within: str) -> list[str]:
    """A pattern takes all data that it matches. A folder leaves out test and validation splits."""
    data = [path for path in paths if _DATA_FILE.search(path) and not _NOT_DATA.search(path)]
    if within in paths or any(mark in within for mark in "*?["):
        return [path for path in data if path == within or fnmatchcase(path, within)]
    prefix = f"{within}/" if within else ""
    inside = (path for path in data if path.startswith(prefix))
    return [path for path in inside if not _TEST_SPLIT.search(path.removeprefix(prefix))]
