"""A private run's repos on its host. Every member reads all of them, and writes only its own."""

import asyncio
import hashlib
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from node.host import wire
from node.host.members import HOST_NAME, Member, Members
from node.stores.repos import HubStore, Repo, check_path
from node.system.settings import RoleName
from protocol.base.errors import ConflictError, NotFoundError, QuotaError, RefusedError
from protocol.base.files import draft_beside, make_folder, replace_durably
from protocol.state.archive import FINAL_TAG, ROLLBACK_TAG, SPEC

T = TypeVar("T")

QUOTAS = {RoleName.MINER: 64 * 2**20, RoleName.VALIDATOR: 2**30}
"""The most that a guest's own repo takes: a miner's config, or a validator's verdicts."""
OWN_HISTORY_BYTES = 4 * 2**20
UNCOMMITTED_SECONDS = 600
"""How long an upload with no commit counts against a quota. `node doctor` leaves some."""
FREE_BYTES = 2**30
"""Of the disk, which the run's history leaves free."""
_DISK_BLOCK = 4096
_OWNERS_PATHS = (SPEC, "rounds/0/", "amendments/", "base/", "data/")


class HostFiles:
    """The store is not thread-safe and waits for the disk, so it runs on a thread of its own."""

    def __init__(self, folder: Path, members: Members, run_repo: str, history_bytes: int) -> None:
        self.coordinators: Callable[[], Collection[str]] = tuple
        """The hotkeys that may write to the run's repo, beside the host's own."""
        self._folder = folder
        self._members = members
        self._run_repo = run_repo
        self._history_bytes = history_bytes
        self._history_taken = history_bytes
        self._store = HubStore(folder, {}, durable=True)
        self._thread = ThreadPoolExecutor(1, "repos")
        self._uploading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def create(self, member: Member, wanted: wire.InRepo) -> None:
        def create() -> None:
            self._check_access(member, wanted.repo)
            if not self._store.exists(wanted.repo):
                self._make_room(member)
                self._store.reserve(wanted.repo).commit(None, {}, member.name, "Initial commit")

        await self._in_turn(create)

    async def resolve(self, _: Member, at: wire.InRepo) -> str:
        return await self._in_turn(lambda: self._store.find(at.repo).resolve(at.revision))

    async def files(self, _: Member, at: wire.InRepo) -> dict[str, int]:
        def top() -> dict[str, int]:
            repo = self._store.find(at.repo)
            files = repo.read(repo.resolve(at.revision)).files
            return {name: file.size for name, file in files.items() if "/" not in name}

        return await self._in_turn(top)

    async def locate(self, at: wire.FileAt) -> Path:
        def locate() -> Path:
            repo = self._store.find(at.repo)
            if (file := repo.read(repo.resolve(at.revision)).files.get(at.path)) is None:
                raise NotFoundError("there is no such file")
            return repo.blob_path(file.sha256)

        return await self._in_turn(locate)

    async def link_checkpoint(self, commit: str, folder: Path) -> dict[str, Path]:
        """The files at the top of the run's repo, as links that outlive the commit."""

        def link() -> dict[str, Path]:
            repo = self._store.find(self._run_repo)
            files = repo.read(repo.resolve(commit)).files
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            links = {name: folder / name for name in files if "/" not in name}
            for name, path in links.items():
                path.hardlink_to(repo.blob_path(files[name].sha256))
            return links

        return await self._in_turn(link)

    async def last_change(self) -> float:
        """The Unix time of the newest commit in the run's repo."""

        def read() -> float:
            repo = self._store.find(self._run_repo)
            return repo.read(repo.refs.main).time

        return await self._in_turn(read)

    async def lacking(self, member: Member, offer: wire.Offer) -> list[str]:
        def lacking() -> list[str]:
            repo = self._writable(member, offer.repo)
            places = (repo.blob_path, repo.upload_path)
            return [each for each in offer.digests if not any(at(each).exists() for at in places)]

        return await self._in_turn(lacking)

    async def take(self, member: Member, upload: wire.Upload, body: AsyncIterator[bytes]) -> None:
        """Receives an upload. Those under a quota take turns, or several would pass one check."""
        is_rationed = self._is_rationed(member, upload.repo)
        async with self._uploading[member.name] if is_rationed else nullcontext():
            repo = await self._in_turn(lambda: self._writable(member, upload.repo, upload.size))
            path = repo.upload_path(upload.sha256)
            await asyncio.to_thread(make_folder, path.parent)
            draft = draft_beside(path)
            try:
                await _receive(upload, body, draft)
                await asyncio.to_thread(replace_durably, draft, path)
            finally:
                draft.unlink(missing_ok=True)

    async def change(self, member: Member, change: wire.Change) -> str:
        def commit() -> str:
            repo = self._writable(member, change.repo, 0)
            head = repo.refs.main
            if change.parent not in (None, head):
                raise ConflictError("the repo has moved on since that commit")
            if change.repo == self._run_repo and member.name != HOST_NAME:
                _check_not_owners([*change.files, *change.delete])
            old, deleted = repo.read(head).files, set(change.delete)
            files = {name: file for name, file in old.items() if name not in deleted}
            files |= {check_path(name): repo.add_uploaded(to) for name, to in change.files.items()}
            if files != old:
                repo.commit(head, files, member.name, change.message)
                if change.repo == self._run_repo:
                    self._trim_run(repo)
                else:
                    repo.trim(history_bytes=OWN_HISTORY_BYTES)
            return repo.refs.main

        return await self._in_turn(commit)

    async def tag(self, member: Member, tag: wire.Tag) -> None:
        def move() -> None:
            repo = self._writable(member, tag.repo, 0)
            repo.tag(tag.name, repo.resolve(tag.revision), move=True)

        await self._in_turn(move)

    async def prune(self, member: Member, prune: wire.Prune) -> None:
        """Drops a member's oldest commits, so that readers of the newest are not disturbed. The
        run's repo is limited by its bytes instead, in `_trim_run`."""

        def trim() -> None:
            repo = self._writable(member, prune.repo)
            if prune.repo != self._run_repo:
                repo.trim(commits=max(prune.max_commits, 2))

        await self._in_turn(trim)

    def close(self) -> None:
        self._thread.shutdown()

    async def _in_turn(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _trim_run(self, repo: Repo) -> None:
        """Drops old commits beyond the history's budget, or sooner if the disk is nearly full."""
        room = self._history_taken + shutil.disk_usage(self._folder).free - FREE_BYTES
        limit = min(self._history_bytes, room)
        self._history_taken = repo.trim(history_bytes=limit, keep=(ROLLBACK_TAG, FINAL_TAG))

    def _check_access(self, member: Member, name: str) -> None:
        coordinates = name == self._run_repo and member.hotkey in self.coordinators()
        if not coordinates and name.partition("/")[0] != member.name:
            raise RefusedError(f"{member.name} may write only to a repo named {member.name}/NAME")

    def _writable(self, member: Member, name: str, more: int | None = None) -> Repo:
        self._check_access(member, name)
        repo, quota = self._store.find(name), QUOTAS[member.role]
        is_checked = more is not None and self._is_rationed(member, name)
        if is_checked:
            repo.drop_uploads(UNCOMMITTED_SECONDS)
            if _disk_use(self._folder / name) + (more or 0) > quota:
                raise QuotaError(f"a {member.role}'s own repo holds at most {quota >> 20} MiB")
        return repo

    def _is_rationed(self, member: Member, name: str) -> bool:
        return member.name != HOST_NAME and name != self._run_repo

    def _make_room(self, member: Member) -> None:
        """Removes this guest's earlier repo, since it may have only one, and revoked guests'
        repos."""
        others = {each.name for each in self._members.joined().values()} - {member.name}
        for name in self._store.names():
            if name.partition("/")[0] not in {HOST_NAME, *others}:
                self._store.remove(name)


def _check_not_owners(paths: Collection[str]) -> None:
    """Refuses the owner's files, so that a coordinator cannot delete the amendment that dismisses
    it."""
    if any(path.startswith(_OWNERS_PATHS) for path in paths):
        raise RefusedError("only the host changes the run's spec, amendments, base and data")


async def _receive(upload: wire.Upload, body: AsyncIterator[bytes], draft: Path) -> None:
    digest = hashlib.sha256()
    with draft.open("wb") as file:
        async for piece in body:
            if file.tell() + len(piece) > upload.size:
                raise RefusedError("the upload is longer than was declared")
            digest.update(piece)
            await asyncio.to_thread(file.write, piece)
    if digest.hexdigest() != upload.sha256:
        raise RefusedError("the upload does not match its digest")


def _disk_use(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # an upload's draft
            total += max(path.stat().st_size, _DISK_BLOCK)
    return total
