"""The local Hub's answers to readers, who need no token."""

from datetime import UTC, datetime
from pathlib import PurePosixPath

from aiohttp import web

from node.devnet.hub.faults import Download, Faults
from node.stores.repos import Commit, File, HubError, HubStore, Repo

MAX_ANSWER_BYTES = 50 * 10**9
_LFS_POINTER_BYTES = 134


def repo_name(request: web.Request) -> str:
    return f"{request.match_info['owner']}/{request.match_info['name']}"


class Reads:
    def __init__(self, store: HubStore, faults: Faults) -> None:
        self._store = store
        self._faults = faults

    async def info(self, request: web.Request) -> web.StreamResponse:
        _, commit_id, commit = self._find(request)
        return web.json_response(
            {
                "id": repo_name(request),
                "author": request.match_info["owner"],
                "sha": commit_id,
                "private": False,
                "lastModified": _date(commit),
                "siblings": [{"rfilename": p, "size": f.size} for p, f in commit.files.items()],
            }
        )

    async def refs(self, request: web.Request) -> web.StreamResponse:
        repo, head, _ = self._find(request)
        tags = [
            {"name": name, "ref": f"refs/tags/{name}", "targetCommit": commit_id}
            for name, commit_id in repo.refs.tags.items()
        ]
        main = {"name": "main", "ref": "refs/heads/main", "targetCommit": head}
        return web.json_response(
            {"branches": [main], "tags": tags, "converts": [], "pullRequests": []}
        )

    async def commits(self, request: web.Request) -> web.StreamResponse:
        repo, head, _ = self._find(request)
        return web.json_response(
            [
                {
                    "id": commit_id,
                    "title": commit.message,
                    "message": "",
                    "authors": [{"user": commit.author}],
                    "date": _date(commit),
                }
                for commit_id, commit in repo.history(head)
            ]
        )

    async def tree(self, request: web.Request) -> web.StreamResponse:
        _, commit_id, commit = self._find(request)
        top = PurePosixPath(request.match_info.get("path", ""))
        entries: dict[PurePosixPath, dict[str, object]] = {}
        for name, file in commit.files.items():
            path = PurePosixPath(name)
            for folder in path.parents:
                entries[folder] = {"type": "directory", "path": str(folder), "oid": commit_id}
            entries[path] = _describe(name, file)
        if top.parts and top not in entries:
            raise HubError(404, "Entry not found", "EntryNotFound")
        depth = None if request.query.get("recursive", "").lower() in ("1", "true") else 1
        return web.json_response(
            [entry for path, entry in entries.items() if top in path.parents[:depth]]
        )

    async def paths_info(self, request: web.Request) -> web.StreamResponse:
        files, asked = self._find(request)[2].files, (await request.post()).getall("paths", [])
        held = [path for path in map(str, asked) if path in files]
        return web.json_response([_describe(path, files[path]) for path in held])

    async def file(self, request: web.Request) -> web.StreamResponse:
        repo, commit_id, commit = self._find(request)
        headers = {"X-Repo-Commit": commit_id}
        if (file := commit.files.get(request.match_info["path"])) is None:
            headers |= {"X-Error-Code": "EntryNotFound", "X-Error-Message": "Entry not found"}
            return web.Response(status=404, headers=headers)
        if request.method == "GET" and len(range(file.size)[request.http_range]) > MAX_ANSWER_BYTES:
            raise HubError(400, "This file is too large for one request")
        # aiohttp makes its own ETag from the file's time. The client prefers this one.
        headers |= {"X-Linked-Etag": f'"{file.oid}"', "X-Linked-Size": str(file.size)}
        return Download(repo.blob_path(file.sha256), headers)

    def _find(self, request: web.Request) -> tuple[Repo, str, Commit]:
        repo = self._store.find(repo_name(request))
        revision = request.match_info.get("revision", "main")
        commit_id = repo.resolve(revision)
        if self._faults.stale and revision == "main":
            commit_id = repo.read(commit_id).parent or commit_id
        return repo, commit_id, repo.read(commit_id)


def _describe(path: str, file: File) -> dict[str, object]:
    entry: dict[str, object] = {"type": "file", "path": path, "size": file.size, "oid": file.oid}
    if file.git_id is None:
        entry["lfs"] = {"oid": file.sha256, "size": file.size, "pointerSize": _LFS_POINTER_BYTES}
    return entry


def _date(commit: Commit) -> str:
    return datetime.fromtimestamp(commit.time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
