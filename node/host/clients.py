"""`Chain` and `Hub`, over the link to a private run's host."""

import asyncio
import hashlib
import io
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from node.host import wire
from node.host.link import Link
from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.files import draft_beside, replace_durably
from protocol.base.interfaces import Neuron, SubnetRules, Written
from protocol.base.progress import Progress


class PrivateChain:
    """It is also the node's `Guard`: with each block, the host says whose peers are members'."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._block = -1
        self._ours: list[str] = []
        self._members: frozenset[str] = frozenset()

    def admits(self, peer_id: str) -> bool:
        return peer_id in self._members

    async def vouch_for(self, peer_id: str) -> None:
        self._ours = [peer_id]
        with suppress(UnavailableError):  # each reading of the block says it again
            await self._poll(-1)

    async def finalized_block(self) -> int:
        return await self._poll(self._block)

    async def next_block(self) -> int:
        return await self._poll(self._block)

    async def block_hash(self, block: int) -> str:
        return await self._link.ask(wire.BLOCK_HASH, wire.AtBlock(block=block))

    async def rules(self) -> SubnetRules:
        return await self._link.ask(wire.RULES, wire.Message())

    async def neurons(self, block: int) -> Sequence[Neuron]:
        return await self._link.ask(wire.NEURONS, wire.AtBlock(block=block))

    async def commitments(self, block: int, hotkeys: Collection[str]) -> Mapping[str, Written]:
        return await self._link.ask(wire.COMMITMENTS, wire.AtBlock(block=block, hotkeys=[*hotkeys]))

    async def commit(self, data: bytes) -> None:
        await self._link.ask(wire.COMMIT, wire.Commitment(data=data))

    async def set_weights(self, weights: Mapping[int, float]) -> None:
        await self._link.ask(wire.SET_WEIGHTS, wire.Weights(weights=dict(weights)))

    async def _poll(self, after: int) -> int:
        head = await self._link.ask(wire.HEAD, wire.Poll(after=after, peer_ids=self._ours))
        self._block, self._members = head.block, head.peer_ids
        return head.block


class PrivateHub:
    def __init__(self, link: Link, user: str) -> None:
        self._link = link
        self._user = user

    async def whoami(self) -> str:
        return self._user

    async def create(self, repo: str) -> None:
        await self._link.ask(wire.CREATE, wire.InRepo(repo=repo))

    async def resolve(self, repo: str, revision: str = "main") -> str:
        return await self._link.ask(wire.RESOLVE, wire.InRepo(repo=repo, revision=revision))

    async def files(self, repo: str, commit: str) -> Mapping[str, int]:
        return await self._link.ask(wire.FILES, wire.InRepo(repo=repo, revision=commit))

    async def read(self, repo: str, commit: str, path: str, limit: int) -> bytes:
        content = io.BytesIO()
        await self._fetch(wire.FileAt(repo=repo, revision=commit, path=path), "", content, limit)
        return content.getvalue()

    async def read_range(self, repo: str, commit: str, path: str, span: range) -> bytes:
        at, content = wire.FileAt(repo=repo, revision=commit, path=path), io.BytesIO()
        await self._fetch(at, f"{span.start}-{span.stop - 1}", content, len(span))
        if content.tell() < len(span):
            raise InvalidError("a file on the host ends too soon")
        return content.getvalue()

    async def download(self, repo: str, commit: str, path: str, to: Path, limit: int) -> None:
        at = wire.FileAt(repo=repo, revision=commit, path=path)
        draft = draft_beside(to, hashlib.sha256(at.model_dump_json().encode()).hexdigest()[:16])
        to.parent.mkdir(parents=True, exist_ok=True)
        for other in to.parent.iterdir():
            if other != draft and other.name.rsplit(".", 2)[0] == f".{to.name}":
                other.unlink(missing_ok=True)
        draft.touch()
        with draft.open("r+b") as file:
            # The last byte is asked for again, so that a finished draft has a valid range.
            start = file.seek(max(draft.stat().st_size - 1, 0))
            await self._fetch(at, f"{start}-" if start else "", file, limit)
        await asyncio.to_thread(replace_durably, draft, to)

    async def upload(self, repo: str, files: Mapping[str, Path]) -> None:
        await self._send(repo, files)

    async def commit(
        self,
        repo: str,
        files: Mapping[str, bytes | Path],
        message: str,
        *,
        delete: Collection[str] = (),
        parent: str | None = None,
    ) -> str:
        sent = await self._send(repo, files)
        change = wire.Change(
            repo=repo, files=sent, delete=[*delete], message=message, parent=parent
        )
        return await self._link.ask(wire.CHANGE, change)

    async def tag(self, repo: str, commit: str, name: str) -> None:
        await self._link.ask(wire.TAG, wire.Tag(repo=repo, revision=commit, name=name))

    async def prune(self, repo: str, max_commits: int | None, writes: int) -> int:
        """Returns how many of the Hub's rationed writes it used: none, since a host rations
        none."""
        if max_commits is not None:
            await self._link.ask(wire.PRUNE, wire.Prune(repo=repo, max_commits=max_commits))
        return 0

    async def _fetch(self, at: wire.FileAt, span: str, out: BinaryIO, limit: int) -> None:
        headers = {"Range": f"bytes={span}"} if span else {}
        async with self._link.request(
            "GET", wire.FILE, params=at.model_dump(), headers=headers, moves=limit
        ) as response:
            if response.content_length is None or (response.status == 206) != bool(span):
                raise UnavailableError("the host did not give the bytes that were asked for")
            if (size := out.tell() + response.content_length) > limit:
                raise InvalidError(f"a file on the host is over its limit of {limit:,} bytes")
            progress = Progress(f"downloading {at.path}", size, done=out.tell())
            async for piece in response.content.iter_any():
                progress.add(out.write(piece))

    async def _send(self, repo: str, files: Mapping[str, bytes | Path]) -> dict[str, str]:
        """Sends what the host lacks. Returns each file's SHA-256."""
        digests = await asyncio.to_thread(lambda: {k: _sha256(v) for k, v in files.items()})
        contents = {digests[name]: content for name, content in files.items()}
        lacking = await self._link.ask(wire.LACKING, wire.Offer(repo=repo, digests=[*contents]))
        for digest in contents.keys() & lacking:
            with _open(contents[digest]) as file:
                upload = wire.Upload(repo=repo, sha256=digest, size=file.seek(0, io.SEEK_END))
                file.seek(0)
                async with self._link.request(
                    "PUT", wire.FILE, params=upload.model_dump(), data=file, moves=upload.size
                ):
                    pass
        return digests


def _open(content: bytes | Path) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def _sha256(content: bytes | Path) -> str:
    with _open(content) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
