"""Shares one ledger between processes over HTTP, makes its blocks and keeps it on disk."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Literal, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from bittensor import sp_core
from pydantic import BaseModel, Field, ValidationError, field_validator

from node.devnet.chain.runtime import SIGNING_PREFIX, Extrinsic, Runtime
from node.stores.ledger import KEPT_BLOCKS, Ledger
from protocol.base.errors import NotFoundError, RefusedError, disk_trouble
from protocol.base.files import write_atomically
from protocol.base.signing import digest_of, signature_is_valid

log = logging.getLogger(__name__)

VALIDATOR_STAKE = 10_000.0
MAX_REQUEST_BYTES = 64 * 1024
MAX_EXTRINSICS_PER_BLOCK = 1024
_SILENT_BLOCKS = 4

_Body = TypeVar("_Body", bound=BaseModel)


Hold = Callable[[], Awaitable[None]]


class Fault(Enum):
    ERROR = auto()
    """Every request gets a 503."""
    THROTTLE = auto()
    """Every request gets a 429, and is told to wait for a second."""
    HANG = auto()
    """No request is answered until the fault ends, and then with a 503."""
    STALE = auto()
    """Reads stay at the block where the fault began."""


class _Read(BaseModel):
    kind: Literal["storage", "storage_batch", "api"]
    item: str
    keys: list[int | str | list[int | str]]
    block_hash: str | None


class _Submission(BaseModel):
    extrinsic: str
    signature: str = Field(pattern="^[0-9a-f]{128}$")
    wait_for_finalization: bool


class _Registration(BaseModel):
    hotkey: str = Field(max_length=64)
    validator: bool
    replace: int | None = None

    @field_validator("hotkey")
    @classmethod
    def _is_an_address(cls, hotkey: str) -> str:
        sp_core.ss58_decode(hotkey)
        return hotkey


class ChainServer:
    """Until `run` starts the chain is held: it moves only to finalize what is submitted."""

    def __init__(self, ledger: Ledger, path: Path) -> None:
        self.ledger = ledger
        self.runtime = Runtime(ledger)
        self.app = web.Application(middlewares=[self._guard])
        self.app.add_routes(
            [
                web.get("/head", self._head),
                web.get("/finalized", self._push_finalized),
                web.get(r"/hash/{block:-?\d{1,18}}", self._hash),
                web.get("/weights", self._weights),
                web.post("/read", self._read),
                web.post("/submit", self._submit),
                web.post("/register", self._register),
            ]
        )
        self.app.on_shutdown.append(self._release_waiters)
        self._path = path
        self._held = True
        self._stopping = False
        self._changed = asyncio.Event()
        self._fault: Fault | None = None
        self._fault_began = 0
        self._queued = 0
        self._first_block = ledger.head
        self._seen: dict[int, set[str]] = {}
        """Digests of the extrinsics that were taken, by the block that each was born in."""

    def tick(self) -> None:
        self.ledger.advance()
        self._queued = 0
        self._seen.pop(self.ledger.head - KEPT_BLOCKS, None)
        self._save()
        self._wake()

    async def run(self, block_seconds: float, hold: Hold | None = None) -> None:
        """`hold` is awaited before each block, and may so delay it."""
        self._held = False
        loop = asyncio.get_running_loop()
        due = loop.time()
        while True:
            # After a stall, a burst of blocks would pass deadlines that no peer could meet.
            due = max(due + block_seconds, loop.time() + block_seconds / 2)
            await asyncio.sleep(due - loop.time())
            if hold:
                await hold()
            try:
                self.tick()
            except OSError as error:  # the block stands, and the next one saves it
                log.error("could not save the devnet's chain: %s", disk_trouble(error))
                self._wake()

    def inject(self, fault: Fault | None) -> None:
        """Misbehave until the next call. Blocks are made meanwhile."""
        self._fault, self._fault_began = fault, self.ledger.head
        self._wake()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._fault is Fault.THROTTLE:
            raise web.HTTPTooManyRequests(headers={"Retry-After": "1"})
        if self._fault in (Fault.ERROR, Fault.HANG):
            await self._until(lambda: self._fault is not Fault.HANG)
            raise web.HTTPServiceUnavailable
        try:
            return await handler(request)
        except ValidationError as error:
            problem = error.errors()[0]
            message = f"malformed request: {problem['loc']}: {problem['msg']}"
            return web.json_response({"error": message}, status=400)
        except RefusedError as error:
            return web.json_response({"error": str(error)}, status=403)
        except NotFoundError as error:
            return web.json_response({"error": str(error)}, status=404)

    async def _head(self, _: web.Request) -> web.Response:
        head = self._visible_head()
        return web.json_response(
            {
                "head": head,
                "hash": self.ledger.block_hash(head),
                "finalized": self._visible_finalized(),
                "block_seconds": self.ledger.rules.block_seconds,
            }
        )

    async def _push_finalized(self, request: web.Request) -> web.StreamResponse:
        """A subscription: a line for the current block, and one whenever it moves."""
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        sent = None
        # Only a write shows that a client has gone, so a chain that stands still hangs up.
        with suppress(ConnectionError, TimeoutError):
            while not self._stopping and self._fault in (None, Fault.STALE):
                changed, block = self._changed, self._visible_finalized()
                if block != sent:
                    header = {"number": block, "hash": self.ledger.block_hash(block)}
                    await response.write(json.dumps(header).encode() + b"\n")
                    sent = block
                async with asyncio.timeout(_SILENT_BLOCKS * self.ledger.rules.block_seconds):
                    await changed.wait()
        return response

    async def _hash(self, request: web.Request) -> web.Response:
        block = self._visible(int(request.match_info["block"]))
        return web.json_response(self.ledger.block_hash(block))

    async def _weights(self, _: web.Request) -> web.Response:
        return web.json_response(self.ledger.weights())

    async def _read(self, request: web.Request) -> web.Response:
        read = await _body(request, _Read)
        block = self._visible_head()
        if read.block_hash is not None:
            block = self._visible(self.ledger.block_of(read.block_hash))
        answer = getattr(self.runtime, read.kind)
        return web.json_response(answer(read.item, read.keys, block))

    async def _submit(self, request: web.Request) -> web.Response:
        submission = await _body(request, _Submission)
        extrinsic = Extrinsic.model_validate_json(submission.extrinsic)
        signed = SIGNING_PREFIX + submission.extrinsic.encode()
        if not signature_is_valid(extrinsic.hotkey, signed, bytes.fromhex(submission.signature)):
            raise RefusedError("the signature is not the hotkey's")
        born, digest = self.ledger.block_of(extrinsic.born), digest_of(signed)
        if born < self._first_block or digest in self._seen.get(born, ()):
            raise RefusedError("this extrinsic was sent before, or predates the devnet's restart")
        if self._queued >= MAX_EXTRINSICS_PER_BLOCK:
            raise web.HTTPTooManyRequests(headers={"Retry-After": "1"})
        receipt = self.runtime.dispatch(extrinsic)
        self._queued += 1
        self._seen.setdefault(born, set()).add(digest)
        block = self.ledger.head + 1
        self._finalize_if_held()
        await self._until(lambda: receipt.settled)
        if submission.wait_for_finalization:
            await self._until(lambda: self.ledger.finalized >= block)
        return web.json_response({"hash": self.ledger.block_hash(block), "error": receipt.error})

    async def _register(self, request: web.Request) -> web.Response:
        """Answers once the registration is finalized, so the caller's next read shows it."""
        wanted = await _body(request, _Registration)
        known = self.ledger.uid_of(wanted.hotkey) is not None
        uid = self.ledger.register(
            wanted.hotkey,
            stake=VALIDATOR_STAKE if wanted.validator else 0.0,
            permit=wanted.validator,
            replace=wanted.replace,
        )
        block = self.ledger.neurons(self.ledger.head)[uid].registered_at
        if not known or self.ledger.finalized < block:
            self._save()
            self._finalize_if_held()
        await self._until(lambda: self.ledger.finalized >= block)
        return web.json_response({"uid": uid})

    def _finalize_if_held(self) -> None:
        if self._held:
            for _ in range(self.ledger.finality_lag + 1):
                self.tick()

    def _visible_head(self) -> int:
        return self._fault_began if self._fault is Fault.STALE else self.ledger.head

    def _visible_finalized(self) -> int:
        return max(0, self._visible_head() - self.ledger.finality_lag)

    def _visible(self, block: int) -> int:
        if block > self._visible_head():
            raise NotFoundError(f"there is no block {block} yet")
        return block

    def _save(self) -> None:
        write_atomically(self._path, self.ledger.dump())

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._stopping:
                raise web.HTTPServiceUnavailable
            await self._changed.wait()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _release_waiters(self, _: web.Application) -> None:
        self._stopping = True
        self._wake()


async def _body(request: web.Request, model: type[_Body]) -> _Body:
    # A sub-application inherits its parent's limit, which is sized for model weights.
    return model.model_validate_json(await request.clone(client_max_size=MAX_REQUEST_BYTES).read())
