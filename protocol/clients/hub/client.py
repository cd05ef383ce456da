"""`Hub` over the real client."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    constants,
    hf_hub_url,
)
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.utils._headers import build_hf_headers

from protocol.base.errors import RefusedError, UnavailableError
from protocol.clients.hub import downloads
from protocol.clients.hub.attempts import SLOW_PATIENCES, Attempts
from protocol.clients.hub.failures import LIBRARY_ERRORS, TOKEN_CURE, failure_of
from protocol.clients.hub.uploads import Uploads

T = TypeVar("T")

_REAL_HUB = "https://huggingface.co"
_XET_DISABLED_BY_USER = constants.HF_HUB_DISABLE_XET
_CALL_PATIENCES = 10
"""Bounds a whole call, which may be several requests, each of which may trickle."""
_SLOWEST_BYTES_PER_SECOND = 50_000
_PATHS_A_QUERY = 500


class HuggingFaceHub:
    """With no endpoint: the user's own endpoint and, unless one is given, token.

    A request is given up after `patience` seconds without progress. Large files go through `xet`,
    by default only for the real Hub.
    """

    def __init__(
        self,
        endpoint: str | None,
        token: str | None,
        *,
        patience: float = 30.0,
        xet: bool | None = None,
    ) -> None:
        self._attempts = Attempts(patience)
        self._call_seconds = _CALL_PATIENCES * patience
        # None lets the library send the user's token; False forbids it.
        self._token = token or (False if endpoint else None)
        self._api = HfApi(endpoint=endpoint.rstrip("/") if endpoint else None, token=self._token)
        if xet is None:
            xet = self._api.endpoint == _REAL_HUB and not _XET_DISABLED_BY_USER
        self._uploads = Uploads(self._api, SLOW_PATIENCES * patience, with_xet=xet)

    async def whoami(self) -> str:
        self._need_token()
        return await self._call("name our account", lambda: str(self._api.whoami()["name"]))

    async def create(self, repo: str, *, private: bool | None = None) -> None:
        self._need_token()
        await self._call(
            f"create {repo}", lambda: self._api.create_repo(repo, private=private, exist_ok=True)
        )

    async def resolve(self, repo: str, revision: str = "main") -> str:
        def ask() -> str:
            commit = self._api.model_info(repo, revision=revision, expand=["sha"]).sha
            if not commit:
                raise UnavailableError("it named no commit")
            return commit

        return await self._call(f"resolve {revision} of {repo}", ask)

    async def files(self, repo: str, commit: str) -> Mapping[str, int]:
        return await self._call(f"list {repo}", lambda: self._list(repo, commit))

    async def read(self, repo: str, commit: str, path: str, limit: int) -> bytes:
        return await self._call(
            f"give {path} of {repo}",
            lambda: downloads.read(*self._locate(repo, commit, path), limit),
            moves=limit,
        )

    async def read_range(self, repo: str, commit: str, path: str, span: range) -> bytes:
        return await self._call(
            f"give {path} of {repo}",
            lambda: downloads.read_range(*self._locate(repo, commit, path), span),
            moves=len(span),
        )

    async def download(self, repo: str, commit: str, path: str, to: Path, limit: int) -> None:
        await self._call(
            f"give {path} of {repo}",
            lambda: downloads.download(*self._locate(repo, commit, path), to, limit),
            moves=limit,
        )

    async def upload(self, repo: str, files: Mapping[str, Path]) -> None:
        self._need_token()
        await self._call(
            f"take files for {repo}",
            lambda: self._uploads.send(repo, files),
            moves=sum(map(_size, files.values())),
        )

    async def commit(
        self,
        repo: str,
        files: Mapping[str, bytes | Path],
        message: str,
        *,
        delete: Collection[str] = (),
        parent: str | None = None,
    ) -> str:
        """A commit that would change nothing returns the head, whatever `parent` is."""
        self._need_token()
        unwanted = [path for path in delete if path not in files]

        def push() -> str:
            with self._uploads.for_commit(repo, files) as additions:
                return self._commit(repo, additions, self._present(repo, unwanted), message, parent)

        return await self._call(f"commit to {repo}", push, moves=sum(map(_size, files.values())))

    async def tag(self, repo: str, commit: str, name: str) -> None:
        self._need_token()
        await self._call(f"tag {name} in {repo}", lambda: self._tag(repo, commit, name))

    async def prune(self, repo: str, max_commits: int | None, writes: int) -> int:
        self._need_token()
        return await self._call(f"prune {repo}", lambda: self._prune(repo, max_commits, writes))

    async def _call(self, doing: str, work: Callable[[], T], *, moves: int = 0) -> T:
        seconds = self._call_seconds + moves / _SLOWEST_BYTES_PER_SECOND
        try:
            return await self._attempts.run(work, seconds)
        except (UnavailableError, *LIBRARY_ERRORS) as error:
            failure = failure_of(error)
        message = f"The Hub did not {doing}: {failure}"
        if isinstance(self._token, str):
            message = message.replace(self._token, "…")
        # Raised out here, so that no traceback shows the library's error with its headers.
        raise type(failure)(message, failure.retry_after)

    def _need_token(self) -> None:
        # The library's uploads would fall back on the user's token even though we forbid it.
        if self._token is False:
            raise RefusedError(f"There is no token for {self._api.endpoint}. {TOKEN_CURE}")

    def _locate(self, repo: str, commit: str, path: str) -> tuple[str, dict[str, str]]:
        url = hf_hub_url(repo, path, revision=commit, endpoint=self._api.endpoint)
        return url, build_hf_headers(token=self._token)

    def _list(self, repo: str, commit: str) -> dict[str, int]:
        tree = self._api.list_repo_tree(repo, revision=commit)
        return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}

    def _present(self, repo: str, paths: list[str]) -> list[str]:
        """The Hub refuses a commit that deletes a file which is not there."""
        starts = range(0, len(paths), _PATHS_A_QUERY)
        found = (self._api.get_paths_info(repo, paths[at : at + _PATHS_A_QUERY]) for at in starts)
        return [entry.path for entry in chain.from_iterable(found)]

    def _commit(
        self,
        repo: str,
        additions: list[CommitOperationAdd],
        delete: list[str],
        message: str,
        parent: str | None,
    ) -> str:
        deletions = [CommitOperationDelete(path, is_folder=False) for path in delete]
        return self._api.create_commit(
            repo, [*additions, *deletions], commit_message=message, parent_commit=parent
        ).oid

    def _tag(self, repo: str, commit: str, name: str) -> None:
        try:
            self._api.create_tag(repo, tag=name, revision=commit)
        except HfHubHTTPError as error:
            if error.response.status_code != 409:
                raise
            self._untag(repo, name)
            self._api.create_tag(repo, tag=name, revision=commit)

    def _untag(self, repo: str, name: str) -> None:
        with suppress(RevisionNotFoundError):
            self._api.delete_tag(repo, tag=name)

    def _prune(self, repo: str, max_commits: int | None, writes: int) -> int:
        commits = self._api.list_repo_commits(repo)
        if squashes := int(max_commits is not None and len(commits) > max_commits):
            self._api.super_squash_history(repo, commit_message=commits[0].title)
            commits = self._api.list_repo_commits(repo)
        history = {commit.commit_id for commit in commits}
        tags = self._api.list_repo_refs(repo).tags
        stale = sorted((tag.name for tag in tags if tag.target_commit not in history), key=_age)
        for name in (doomed := stale[: writes - squashes]):
            self._untag(repo, name)
        return squashes + len(doomed)


def _age(tag: str) -> list[int]:
    """Our tags end with a round and an inner step."""
    return [int(number) for number in re.findall(r"\.([0-9]{1,10})", tag)]


def _size(content: bytes | Path) -> int:
    if isinstance(content, bytes):
        return len(content)
    return content.stat().st_size if content.exists() else 0
