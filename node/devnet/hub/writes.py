"""The local Hub's answers to writers. The token `devnet-NAME` is the user NAME."""

import hashlib
import hmac
import re
import secrets
from typing import Annotated, Literal

from aiohttp import web
from pydantic import Base64Bytes, BaseModel, Field, TypeAdapter

from node.devnet.hub.reads import repo_name
from node.stores.repos import MAX_FILES, File, HubError, HubStore, Repo, check_path
from protocol.base.files import replacing

MAX_FILE_BYTES = 500 * 10**9
LFS_FROM_BYTES = 128 << 10

_TOKEN = re.compile(r"Bearer devnet-([A-Za-z0-9_.-]{1,96})")
_PIECE_BYTES = 1 << 20

_Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
_Size = Annotated[int, Field(ge=0, le=MAX_FILE_BYTES)]
_Message = Annotated[str, Field(max_length=4096)]


class _NewRepo(BaseModel):
    name: str
    organization: str | None = None
    type: Literal["model"] = "model"


class _Offer(BaseModel):
    path: str
    size: _Size


class _Offers(BaseModel):
    files: list[_Offer] = Field(max_length=MAX_FILES)


class _Object(BaseModel):
    oid: _Sha256
    size: _Size


class _Batch(BaseModel):
    operation: Literal["upload"]
    objects: list[_Object] = Field(max_length=MAX_FILES)


class _Value(BaseModel):
    summary: _Message = ""
    parent: str | None = Field(None, alias="parentCommit")
    path: str = ""
    content: Base64Bytes = b""
    oid: _Sha256 = "0" * 64


class _Line(BaseModel):
    key: Literal["header", "file", "lfsFile", "deletedFile", "deletedFolder"]
    value: _Value


class _Tag(BaseModel):
    tag: str


class _Squash(BaseModel):
    message: _Message = "Squash the history"


_LINES = TypeAdapter(Annotated[list[_Line], Field(min_length=1, max_length=2 * MAX_FILES)])


class Writes:
    def __init__(self, store: HubStore) -> None:
        self._store = store
        self._secret = secrets.token_bytes(32)

    async def whoami(self, request: web.Request) -> web.StreamResponse:
        auth = {"type": "access_token", "accessToken": {"displayName": "devnet", "role": "write"}}
        return web.json_response({"type": "user", "name": _user(request), "orgs": [], "auth": auth})

    async def validate_card(self, _: web.Request) -> web.StreamResponse:
        return web.json_response({"errors": [], "warnings": []})

    async def create(self, request: web.Request) -> web.StreamResponse:
        user = _user(request)
        wanted = _NewRepo.model_validate_json(await request.read())
        name = f"{wanted.organization or user}/{wanted.name}"
        self._check_access(name, user)
        url = f"{request.url.origin()}/{name}"
        if self._store.exists(name):
            return web.json_response({"error": "This repo exists", "url": url}, status=409)
        self._store.reserve(name).commit(None, {}, user, "initial commit")
        return web.json_response({"url": url, "name": name})

    async def preupload(self, request: web.Request) -> web.StreamResponse:
        repo = self._writable_main(request)
        offers = _Offers.model_validate_json(await request.read())
        held = repo.read(repo.refs.main).files
        answers = [
            {
                "path": check_path(offer.path),
                "uploadMode": "lfs" if offer.size >= LFS_FROM_BYTES else "regular",
                "shouldIgnore": False,
                "oid": held[offer.path].oid if offer.path in held else None,
            }
            for offer in offers.files
        ]
        return web.json_response({"files": answers})

    async def lfs_batch(self, request: web.Request) -> web.StreamResponse:
        repo, name = self._writable(request), repo_name(request)
        answers = []
        for wanted in _Batch.model_validate_json(await request.read()).objects:
            answer = wanted.model_dump()
            if not (repo.blob_path(wanted.oid).exists() or repo.upload_path(wanted.oid).exists()):
                self._store.check_quota(name, wanted.size)
                path = f"/lfs/{name}/{wanted.oid}/{wanted.size}"
                href = f"{request.url.origin()}{path}?ticket={self._ticket(path)}"
                answer["actions"] = {"upload": {"href": href}}
            answers.append(answer)
        return web.json_response({"transfer": "basic", "objects": answers})

    async def lfs_put(self, request: web.Request) -> web.StreamResponse:
        """The client sends no token here. The ticket shows that a writer was given this URL."""
        ticket = request.query.get("ticket", "")
        if not ticket.isascii() or not hmac.compare_digest(ticket, self._ticket(request.path)):
            raise HubError(403, "This upload was not asked for")
        repo, sha256 = self._store.find(repo_name(request)), request.match_info["sha256"]
        size, digest = int(request.match_info["size"]), hashlib.sha256()
        with replacing(repo.upload_path(sha256), durable=False) as draft, draft.open("wb") as file:
            async for piece in request.content.iter_chunked(_PIECE_BYTES):
                if file.tell() + len(piece) > size:
                    raise HubError(413, "The upload is longer than was declared")
                digest.update(piece)
                file.write(piece)
            if digest.hexdigest() != sha256:
                raise HubError(400, "The upload does not match its digest")
        return web.Response()

    async def commit(self, request: web.Request) -> web.StreamResponse:
        repo = self._writable_main(request)
        ndjson = await request.read()
        header, *changes = _LINES.validate_json(b"[%s]" % b",".join(ndjson.splitlines()))
        if header.key != "header":
            raise HubError(400, "A commit starts with its header")
        head = repo.refs.main
        if not head.startswith(header.value.parent or ""):
            raise HubError(412, "A commit has happened since")
        files = dict(repo.read(head).files)
        for change in changes:
            _apply(change, files, repo)
        commit_id = repo.commit(head, files, _user(request), header.value.summary)
        url = f"{request.url.origin()}/{repo_name(request)}/commit/{commit_id}"
        return web.json_response({"success": True, "commitOid": commit_id, "commitUrl": url})

    async def tag(self, request: web.Request) -> web.StreamResponse:
        repo = self._writable(request)
        name = _Tag.model_validate_json(await request.read()).tag
        repo.tag(name, repo.resolve(request.match_info["revision"]))
        return web.json_response({})

    async def untag(self, request: web.Request) -> web.StreamResponse:
        self._writable(request).untag(request.match_info["revision"])
        return web.json_response({})

    async def squash(self, request: web.Request) -> web.StreamResponse:
        repo = self._writable_main(request)
        repo.squash(_user(request), _Squash.model_validate_json(await request.read()).message)
        return web.json_response({"commitId": repo.refs.main})

    def _writable(self, request: web.Request) -> Repo:
        self._check_access(repo_name(request), _user(request))
        return self._store.find(repo_name(request))

    def _writable_main(self, request: web.Request) -> Repo:
        repo = self._writable(request)
        if request.match_info["revision"] != "main":
            raise HubError(404, "The only branch is main", "RevisionNotFound")
        return repo

    def _check_access(self, name: str, user: str) -> None:
        if not self._store.may_write(name, user):
            raise HubError(403, "This user may not write to this repo")

    def _ticket(self, path: str) -> str:
        return hmac.new(self._secret, path.encode(errors="replace"), "sha256").hexdigest()


def _user(request: web.Request) -> str:
    if (match := _TOKEN.fullmatch(request.headers.get("Authorization", ""))) is None:
        raise HubError(401, "Invalid credentials in Authorization header")
    return match[1]


def _apply(change: _Line, files: dict[str, File], repo: Repo) -> None:
    path = check_path(change.value.path.removesuffix("/"))
    if change.key == "file":
        files[path] = repo.add_small(change.value.content)
    elif change.key == "lfsFile":
        files[path] = repo.add_uploaded(change.value.oid)
    else:
        inside = [name for name in files if name.startswith(f"{path}/")]
        doomed = inside if change.key == "deletedFolder" else {path} & files.keys()
        if not doomed:
            raise HubError(404, "A file with this name doesn't exist", "EntryNotFound")
        for name in doomed:
            del files[name]
