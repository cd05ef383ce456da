"""The backend that takes bittensor's client to a devnet's chain server."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import bittensor as bt

from node.devnet.chain.runtime import SIGNING_PREFIX
from protocol.base.errors import RefusedError, UnavailableError

_REGISTER_SECONDS = 60.0


class DevnetSubstrate(bt.RpcSubstrate):
    """`url` is where the chain server is mounted, such as `http://127.0.0.1:8000/chain`.

    The base class never gets its websocket, so what the devnet lacks raises `ConnectionNotReady`.
    """

    def __init__(self, url: str) -> None:
        super().__init__(url.rstrip("/"))
        self._session: aiohttp.ClientSession | None = None

    async def connect(self) -> None:
        if self._session is None:
            self._session = aiohttp.ClientSession()

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def block_number(self) -> int:
        return int((await self.request("head"))["head"])

    async def finalized_block_number(self) -> int:
        return int((await self.request("head"))["finalized"])

    async def block_time(self) -> float:
        return float((await self.request("head"))["block_seconds"])

    async def block_hash(self, block: int | None = None) -> str:
        if block is None:
            return str((await self.request("head"))["hash"])
        return str(await self.request(f"hash/{block}"))

    async def blocks(self, *, finalized: bool = False) -> AsyncIterator[dict[str, Any]]:
        """Only the finalized ones, whatever is asked."""
        async with self._response("finalized", None) as response:
            async for line in response.content:
                yield {"header": json.loads(line)}

    async def query(
        self,
        module: str,
        storage_function: str,
        params: list[Any] | None = None,
        block_hash: str | None = None,
    ) -> Any:
        return await self._state("storage", f"{module}.{storage_function}", params, block_hash)

    async def query_batch(
        self,
        module: str,
        storage_function: str,
        param_sets: list[list[Any]],
        block_hash: str | None = None,
    ) -> list[Any]:
        item = f"{module}.{storage_function}"
        return list(await self._state("storage_batch", item, param_sets, block_hash))

    async def runtime_call(
        self, api: str, method: str, params: list[Any], block_hash: str | None = None
    ) -> Any:
        return await self._state("api", f"{api}.{method}", params, block_hash)

    async def compose(self, call: Any) -> Any:
        return call

    async def estimate_fee(self, call: Any, keypair: Any) -> bt.Balance:
        return self.balance(0)

    async def submit(
        self,
        call: Any,
        keypair: Any,
        *,
        nonce: int | None = None,
        period: int | None = None,
        wait_for_inclusion: bool = True,
        wait_for_finalization: bool = True,
    ) -> bt.ExtrinsicResult:
        """Always waits for inclusion. A salt stands in for the nonce, and the era is fixed."""
        module, function, params = call
        extrinsic = json.dumps(
            {
                "version": 1,
                "hotkey": keypair.ss58_address,
                "born": await self.block_hash(),
                "salt": secrets.token_hex(8),
                "call": {"function": f"{module}.{function}", **params},
            },
            default=lambda data: "0x" + bytes(data).hex(),
        )
        submission = {
            "extrinsic": extrinsic,
            "signature": bytes(keypair.sign(SIGNING_PREFIX + extrinsic.encode())).hex(),
            "wait_for_finalization": wait_for_finalization,
        }
        try:
            outcome = await self.request("submit", submission)
        except bt.ChainError as error:
            return bt.ExtrinsicResult(success=False, message=error.message, error=error)
        if message := outcome["error"]:
            return bt.ExtrinsicResult(False, message, outcome["hash"], error=bt.ChainError(message))
        return bt.ExtrinsicResult(True, "Success", outcome["hash"])

    async def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        async with self._response(path, body) as response:
            return json.loads(await response.read())

    @asynccontextmanager
    async def _response(
        self, path: str, body: dict[str, Any] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """GET, or POST a body, and fail as the client's own backend would."""
        if self._session is None:
            raise bt.RpcConnectionError("the connection to the devnet is closed")
        method, url = "GET" if body is None else "POST", f"{self.endpoint}/{path}"
        try:
            async with self._session.request(
                method, url, json=body, allow_redirects=False
            ) as response:
                status = response.status
                if status == 429:
                    wait = response.headers.get("Retry-After")
                    raise bt.RpcPolicyError("too many requests", retry_after=wait)
                if response.content_type != "application/json":
                    raise bt.RpcConnectionError(f"{url} answered {status} {response.reason}")
                if status != 200:
                    code = (
                        bt.ErrorCode.NOT_FOUND if status == 404 else bt.ErrorCode.INVALID_ARGUMENT
                    )
                    raise bt.ChainError(str((await response.json()).get("error")), code=code)
                yield response
        except (aiohttp.ClientError, ValueError) as error:
            raise bt.RpcConnectionError(f"no answer from {self.endpoint}: {error}") from error

    async def _state(
        self, kind: str, item: str, keys: list[Any] | None, block_hash: str | None
    ) -> Any:
        read = {"kind": kind, "item": item, "keys": keys or [], "block_hash": block_hash}
        return await self.request("read", read)


async def register(url: str, hotkey: str, *, validator: bool, replace: int | None = None) -> int:
    """The hotkey's UID, once a finalized block shows it."""
    substrate = DevnetSubstrate(url)
    await substrate.connect()
    wanted = {"hotkey": hotkey, "validator": validator, "replace": replace}
    try:
        answer = await asyncio.wait_for(substrate.request("register", wanted), _REGISTER_SECONDS)
    except bt.ChainError as error:
        raise RefusedError(f"cannot register on the devnet: {error}") from error
    except (bt.RpcConnectionError, TimeoutError) as error:
        cause = str(error) or "no answer"
        raise UnavailableError(f"cannot register on the devnet: {cause}") from error
    finally:
        await substrate.close()
    return int(answer["uid"])
