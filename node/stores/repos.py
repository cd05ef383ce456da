"""Model repos on disk, as the devnet's Hub and a private run's host keep them.

    OWNER/NAME/refs.json         main, the tags, and who else may write
    OWNER/NAME/commits/ID.json   a parent and a whole tree
    OWNER/NAME/steps/ID.json     what that commit replaced; made again if it is missing
    OWNER/NAME/blobs/SHA256      file contents
    OWNER/NAME/uploads/SHA256    contents that await their commit

A change counts once refs.json is replaced, so a killed server loses only what it had not answered.
A `durable` store also outlives a power cut: all that refs.json names is flushed before it.
"""

import hashlib
import math
import re
import shutil
import time
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from protocol.base.errors import OperatorError
from protocol.base.files import make_folder, remove_drafts, replace_durably, write_atomically

MAX_REPOS = 4096
MAX_FILES = 100_000
MAX_FOLDER_ENTRIES = 10_000
MAX_TAGS = 10_000
MAX_COMMITS = 8192
"""The most commits that `trim` keeps. Each may have a tag, and there must be room for one more."""

_NAME = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_REPO = re.compile(f"{_NAME}/{_NAME}")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,199}")
_COMMIT_ID = re.compile(r"[0-9a-f]{40}")
_MAX_PATH_CHARS = 512
_UPLOAD_SECONDS = 3600


class HubError(Exception):
    """An HTTP status, and the code by which huggingface_hub picks its exception."""

    def __init__(self, status: int, message: str, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class File(BaseModel, frozen=True):
    sha256: str
    size: int
    git_id: str | None = None
    """Git's name for a small file. A large one, which came by LFS, goes by its SHA-256."""

    @property
    def oid(self) -> str:
        return self.git_id or self.sha256


class Commit(BaseModel, frozen=True):
    version: Literal[1] = 1
    parent: str | None
    author: str
    message: str
    time: float
    files: dict[str, File]


class _Step(BaseModel, frozen=True):
    """The extra disk that keeping a commit's parent costs.

    A tree names two files for each round so far, while a commit changes only a few. So `trim` reads
    these small records, and no old trees.
    """

    version: Literal[1] = 1
    parent: str
    size: int
    """Of the parent's own file."""
    replaced: dict[str, int]
    """The size of each blob that the parent names and the commit does not."""


class Refs(BaseModel, frozen=True):
    version: Literal[1] = 1
    main: str = ""
    tags: dict[str, str] = {}
    writers: frozenset[str] = frozenset()


class Repo:
    def __init__(self, folder: Path, *, durable: bool = False) -> None:
        self._folder = folder
        self._durable = durable
        self._newest: tuple[str, Commit] | None = None
        """Nearly every request is for the newest commit, whose tree may have thousands of files."""
        self._steps: dict[str, _Step] = {}
        self._refs_path = folder / "refs.json"
        stored = self._refs_path.exists()
        try:
            self.refs = Refs.model_validate_json(self._refs_path.read_bytes()) if stored else Refs()
        except ValidationError:
            raise OperatorError(
                f"{self._refs_path} is damaged; remove {folder} to go on without that repo"
            ) from None

    def resolve(self, revision: str) -> str:
        commit_id = self.refs.main if revision == "main" else self.refs.tags.get(revision, revision)
        if not _COMMIT_ID.fullmatch(commit_id) or not self._commit_path(commit_id).exists():
            raise HubError(404, "Revision not found", "RevisionNotFound")
        return commit_id

    def read(self, commit_id: str) -> Commit:
        if self._newest and self._newest[0] == commit_id:
            return self._newest[1]
        commit = Commit.model_validate_json(self._commit_path(commit_id).read_bytes())
        if commit_id == self.refs.main:
            self._newest = commit_id, commit
        return commit

    def history(self, commit_id: str | None) -> Iterator[tuple[str, Commit]]:
        """Back to the first commit, or to the oldest that `trim` has left."""
        while commit_id is not None and self._commit_path(commit_id).exists():
            commit = self.read(commit_id)
            yield commit_id, commit
            commit_id = commit.parent

    def blob_path(self, sha256: str) -> Path:
        return self._folder / "blobs" / sha256

    def upload_path(self, sha256: str) -> Path:
        return self._folder / "uploads" / sha256

    def stored_bytes(self) -> int:
        """History counts: deleting a file frees nothing until a squash."""
        return sum(path.stat().st_size for path in self._folder.glob("blobs/*"))

    def add_small(self, content: bytes) -> File:
        sha256 = hashlib.sha256(content).hexdigest()
        if not self.blob_path(sha256).exists():
            write_atomically(self.blob_path(sha256), content, durable=self._durable)
        git_id = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        return File(sha256=sha256, size=len(content), git_id=git_id)

    def add_uploaded(self, sha256: str) -> File:
        blob = self.blob_path(sha256)
        if self.upload_path(sha256).exists():
            make_folder(blob.parent, durable=self._durable)
            (replace_durably if self._durable else Path.replace)(self.upload_path(sha256), blob)
        if not blob.exists():
            raise HubError(400, "An LFS file of this commit was never uploaded")
        return File(sha256=sha256, size=blob.stat().st_size)

    def commit(
        self, parent: str | None, files: Mapping[str, File], author: str, message: str
    ) -> str:
        if len(files) > MAX_FILES:
            raise HubError(400, f"A repo holds at most {MAX_FILES} files")
        entries = {name[: end.end()] for name in files for end in re.finditer("/|$", name)}
        folders = Counter(entry.rstrip("/").rpartition("/")[0] for entry in entries)
        if max(folders.values(), default=0) > MAX_FOLDER_ENTRIES:
            raise HubError(400, f"A folder holds at most {MAX_FOLDER_ENTRIES} entries")
        commit = Commit(
            parent=parent, author=author, message=message, time=time.time(), files=dict(files)
        )
        encoded = commit.model_dump_json().encode()
        commit_id = hashlib.sha1(encoded).hexdigest()
        write_atomically(self._commit_path(commit_id), encoded, durable=self._durable)
        self._update(main=commit_id)
        self._newest = commit_id, commit
        return commit_id

    def squash(self, author: str, message: str) -> None:
        self.commit(None, self.read(self.refs.main).files, author, message)
        self._collect_garbage()

    def tag(self, name: str, commit_id: str, *, move: bool = False) -> None:
        if not _TAG.fullmatch(name) or name == "main" or _COMMIT_ID.fullmatch(name):
            raise HubError(400, "Invalid tag name")
        if name in self.refs.tags and not move:
            raise HubError(409, "Tag reference exists already")
        if len(self.refs.tags) >= MAX_TAGS:
            raise HubError(400, f"A repo holds at most {MAX_TAGS} tags")
        self._update(tags={**self.refs.tags, name: commit_id})

    def untag(self, name: str) -> None:
        tags = dict(self.refs.tags)
        if (commit_id := tags.pop(name, None)) is None:
            raise HubError(404, "Tag not found", "RevisionNotFound")
        self._update(tags=tags)
        # Only a tag from before a squash can be all that keeps a commit.
        if all(commit_id != each for each, _ in self.history(self.refs.main)):
            self._collect_garbage()

    def trim(
        self,
        *,
        history_bytes: float = math.inf,
        commits: int = MAX_COMMITS,
        keep: Collection[str] = (),
    ) -> int:
        """Forget the oldest commits, with their tags, until at most so many are left, and take at
        most that much beside the newest. Unlike a squash, this keeps the ids of those that stay.
        The tags in `keep` stay whatever they take. Returns the bytes of the history that is left.
        """
        tags, newest = self.refs.tags, self.refs.main
        staying, blobs, spent = {newest}, self._blobs_of(newest), 0

        def cost(named: Mapping[str, int]) -> int:
            return sum(size for sha256, size in named.items() if sha256 not in blobs)

        for commit_id in {tags[name] for name in keep if name in tags} - staying:
            spent += cost(named := self._blobs_of(commit_id))
            staying.add(commit_id)
            blobs |= named
        for step in islice(self._steps_back(newest), commits - 1):
            if step.parent not in staying:
                if spent + (more := step.size + cost(step.replaced)) > history_bytes:
                    break
                spent += more
                staying.add(step.parent)
                blobs |= step.replaced
        if any(path.stem not in staying for path in self._folder.glob("commits/*")):
            self._update(tags={name: to for name, to in tags.items() if to in staying})
            self._remove_all_but(staying, blobs)
        return spent

    def drop_uploads(self, seconds: float) -> None:
        """Deletes the uploads that no commit has named for that long."""
        for path in self._folder.glob("uploads/*"):
            with suppress(FileNotFoundError):  # a draft, whose upload has just ended
                if path.stat().st_mtime < time.time() - seconds:
                    path.unlink()

    def grant(self, user: str) -> None:
        self._update(writers=self.refs.writers | {user})

    def _collect_garbage(self) -> None:
        commits: set[str] = set()
        blobs: set[str] = set()
        for tip in {self.refs.main, *self.refs.tags.values()}:
            for commit_id, commit in self.history(tip):
                if commit_id in commits:
                    break
                commits.add(commit_id)
                blobs.update(file.sha256 for file in commit.files.values())
        self._remove_all_but(commits, blobs)

    def _remove_all_but(self, commits: Container[str], blobs: Container[str]) -> None:
        for path in (*self._folder.glob("commits/*"), *self._folder.glob("steps/*")):
            if path.stem not in commits:
                self._steps.pop(path.stem, None)
                path.unlink()
        for path in self._folder.glob("blobs/*"):
            if path.name not in blobs:
                path.unlink()
        self.drop_uploads(_UPLOAD_SECONDS)

    def _blobs_of(self, commit_id: str) -> dict[str, int]:
        return {file.sha256: file.size for file in self.read(commit_id).files.values()}

    def _steps_back(self, commit_id: str) -> Iterator[_Step]:
        """Yields the steps back through the history, down to the oldest commit that is kept."""
        left = {path.stem for path in self._folder.glob("commits/*.json")}
        while step := self._steps.get(commit_id) or self._find_step(commit_id, left):
            self._steps[commit_id] = step
            if (commit_id := step.parent) not in left:
                return
            yield step

    def _find_step(self, commit_id: str, left: Container[str]) -> _Step | None:
        path = self._folder / "steps" / f"{commit_id}.json"
        with suppress(FileNotFoundError, ValidationError):
            return _Step.model_validate_json(path.read_bytes())
        commit = self.read(commit_id)
        if commit.parent is None or commit.parent not in left:
            return None
        ours, theirs = {f.sha256 for f in commit.files.values()}, self._blobs_of(commit.parent)
        step = _Step(
            parent=commit.parent,
            size=self._commit_path(commit.parent).stat().st_size,
            replaced={sha256: theirs[sha256] for sha256 in theirs.keys() - ours},
        )
        with suppress(OSError):  # a full disk is when trimming is needed most
            write_atomically(path, step.model_dump_json().encode(), durable=self._durable)
        return step

    def _commit_path(self, commit_id: str) -> Path:
        return self._folder / "commits" / f"{commit_id}.json"

    def _update(self, **changes: object) -> None:
        refs = self.refs.model_copy(update=changes)
        write_atomically(self._refs_path, refs.model_dump_json().encode(), durable=self._durable)
        self.refs = refs


class HubStore:
    def __init__(
        self, folder: Path, organizations: Mapping[str, str], *, durable: bool = False
    ) -> None:
        self.organizations = organizations
        """Maps each organization to its administrator. Every other namespace belongs to a user."""
        self.quota = math.inf
        """Bytes in one namespace, beyond which large files are refused."""
        make_folder(folder, durable=durable)
        remove_drafts(folder)
        self._folder = folder
        self._durable = durable
        self._repos = {
            refs.parent.relative_to(folder).as_posix(): Repo(refs.parent, durable=durable)
            for refs in folder.glob("*/*/refs.json")
        }

    def exists(self, name: str) -> bool:
        return name in self._repos and bool(self._repos[name].refs.main)

    def find(self, name: str) -> Repo:
        if not self.exists(name):
            raise HubError(404, "Repository not found", "RepoNotFound")
        return self._repos[name]

    def reserve(self, name: str) -> Repo:
        """The repo of that name, which does not exist to readers until its first commit."""
        if name not in self._repos:
            if not _REPO.fullmatch(name) or ".." in name or name.endswith(".git"):
                raise HubError(400, "Invalid repo name")
            if len(self._repos) >= MAX_REPOS:
                raise HubError(403, f"This repo holds at most {MAX_REPOS} repos")
            self._repos[name] = Repo(self._folder / name, durable=self._durable)
        return self._repos[name]

    def names(self) -> list[str]:
        return list(self._repos)

    def remove(self, name: str) -> None:
        del self._repos[name]
        (self._folder / name / "refs.json").unlink(missing_ok=True)
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def may_write(self, name: str, user: str) -> bool:
        namespace = name.partition("/")[0]
        if namespace not in self.organizations:
            return user == namespace
        granted = name in self._repos and user in self._repos[name].refs.writers
        return granted or user in (namespace, self.organizations[namespace])

    def check_quota(self, name: str, more: int) -> None:
        if self.quota == math.inf:
            return
        prefix = f"{name.partition('/')[0]}/"
        repos = (repo for each, repo in self._repos.items() if each.startswith(prefix))
        if more + sum(repo.stored_bytes() for repo in repos) > self.quota:
            raise HubError(403, "You have exceeded your public storage space")


def check_path(path: str) -> str:
    """Paths never reach our disk, but they do reach the disks of those who download."""
    if (
        len(path) > _MAX_PATH_CHARS
        or not path.isprintable()
        or "\\" in path
        or any(part in ("", ".", "..", ".git") for part in path.split("/"))
    ):
        raise HubError(400, "Invalid path in repo")
    return path
