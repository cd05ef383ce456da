"""Public models, tokenizers and datasets, by name, through the user's own endpoint and cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, snapshot_download
from huggingface_hub.utils._paths import filter_repo_objects
from huggingface_hub.utils.tqdm import tqdm

from protocol.base.errors import NotFoundError, OperatorError, RefusedError
from protocol.base.progress import Progress, doing
from protocol.clients.hub.attempts import prepare_library
from protocol.clients.hub.failures import LIBRARY_ERRORS, failure_of


@dataclass(frozen=True)
class Listing:
    commit: str
    sizes: dict[str, int]
    """Of every file, by path."""


def fetch_public(
    repo: str,
    patterns: Sequence[str],
    *,
    repo_type: str = "model",
    revision: str | None = None,
    into: Path | None = None,
) -> Path:
    """A folder with the repo's files that match, and any that were fetched there before.

    It is in the user's cache, unless `into` names a folder whose files the caller may delete.
    """
    with _explained(repo, repo_type), doing(f"fetching {repo}"):
        folder = Path(
            snapshot_download(
                repo,
                repo_type=repo_type,
                revision=revision,
                local_dir=into,
                allow_patterns=list(patterns),
                tqdm_class=_bars_into(Progress(f"downloading {repo}", 0)),
            )
        )
    paths = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    if not any(filter_repo_objects(paths, allow_patterns=list(patterns))):
        raise OperatorError(
            f"The {repo_type} {repo!r} has no file that matches {', '.join(patterns)}. "
            "Check the name, or give a local path."
        )
    return folder


def _bars_into(progress: Progress) -> type[tqdm]:
    """The library's own bars are off. It counts the bytes received and the bytes written on two of
    them, whose totals grow as it starts on each file; we show whichever is further."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]
            self._counts_bytes = options.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes:
                self.n += n or 0
                progress.total = max(progress.total, int(self.total or 0))
                progress.reach(int(self.n))

    return Bar


def list_public(repo: str, *, repo_type: str = "model") -> list[str]:
    with _explained(repo, repo_type):
        return HfApi().list_repo_files(repo, repo_type=repo_type)


def survey_public(repo: str, *, repo_type: str = "model") -> Listing:
    """The files of the latest commit, for a job too long to trust that `main` stays put."""
    api = HfApi()
    with _explained(repo, repo_type):
        commit = api.repo_info(repo, repo_type=repo_type).sha or "main"
        tree = api.list_repo_tree(repo, repo_type=repo_type, revision=commit, recursive=True)
        return Listing(commit, {f.path: f.size for f in tree if isinstance(f, RepoFile)})


@contextmanager
def _explained(repo: str, repo_type: str) -> Iterator[None]:
    prepare_library()
    try:
        yield
    except LIBRARY_ERRORS as error:
        # The library reports a failed request as a miss in its cache.
        failure = failure_of(
            error.__cause__ or error if isinstance(error, FileNotFoundError) else error
        )
        if isinstance(failure, RefusedError):
            cure = "If it is gated, accept its terms on the Hub first."
        elif isinstance(failure, NotFoundError):
            cure = "Check the name (OWNER/NAME), and set HF_TOKEN if it is private."
        else:
            cure = "Check the network and the free disk space and try again, or give a local path."
        raise OperatorError(f"Cannot get the {repo_type} {repo!r}: {failure}. {cure}") from None
