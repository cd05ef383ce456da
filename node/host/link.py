"""A member's connection to its host: TLS to one pinned certificate, with our token on it."""

import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from pydantic import ValidationError

from node.host import wire
from node.host.mark import Mark
from node.host.members import NoMemberError
from node.host.wire import A, Call, Q
from protocol.base.errors import (
    ConflictError,
    NotFoundError,
    NotSentError,
    QuotaError,
    RefusedError,
    UnavailableError,
)
from protocol.base.schema import as_reason

CONNECT_SECONDS = 5.0
SILENCE_SECONDS = 30.0
"""More than the longest block, for which a commitment waits."""
_CALL_SECONDS = 120.0
_SLOWEST_BYTES_PER_SECOND = 50_000
_MAX_ERROR_BYTES = 4096

_ERRORS: dict[int, type[UnavailableError]] = {
    wire.NO_MEMBER: NoMemberError,
    wire.REFUSED: RefusedError,
    wire.NOT_FOUND: NotFoundError,
    wire.CONFLICT: ConflictError,
    wire.OVER_QUOTA: QuotaError,
}


class WrongHostError(NotSentError):
    """Something else answers at the host's address. We have told it nothing."""


class Link:
    """Each call is one attempt. After a failure to connect, the next tries the next address."""

    def __init__(
        self, addresses: Sequence[str], fingerprint: str, token: str, mark: Mark | None = None
    ) -> None:
        self._mark = mark or Mark(None)
        self.addresses = list(addresses)
        self.on_refusal: Callable[[NoMemberError], None] = lambda error: None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=aiohttp.Fingerprint(bytes.fromhex(fingerprint))),
            headers={"Authorization": f"Bearer {token}", "Accept-Encoding": "identity"},
            auto_decompress=False,
        )

    async def aclose(self) -> None:
        self._mark.save()
        await self._session.close()

    async def ask(self, call: Call[Q, A], question: Q) -> A:
        async with self.request("POST", call.path, data=question.model_dump_json()) as response:
            body = await _read_at_most(response, wire.MAX_MESSAGE_BYTES)
        try:
            return call.answer.validate_json(body)
        except ValidationError:
            raise UnavailableError("the host's answer is malformed, or too long") from None

    @asynccontextmanager
    async def request(
        self,
        method: str,
        path: str,
        *,
        moves: int = 0,
        headers: Mapping[str, str] | None = None,
        **options: Any,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """`moves` is about how many bytes it carries. The timeout grows with that, since the host
        sends nothing while it flushes an upload."""
        address, total = self.addresses[0], _CALL_SECONDS + moves / _SLOWEST_BYTES_PER_SECOND
        silence = None if method == "PUT" else SILENCE_SECONDS
        timeout = aiohttp.ClientTimeout(total, sock_connect=CONNECT_SECONDS, sock_read=silence)
        try:
            async with self._session.request(
                method,
                f"https://{address}{path}",
                headers={wire.MARK: self._mark.text, **(headers or {})},
                timeout=timeout,
                allow_redirects=False,
                **options,
            ) as response:
                if response.status not in (200, 206):
                    raise await self._failure(response)
                self._mark.take(response.headers.get(wire.MARK, ""))
                yield response
        except (aiohttp.ServerFingerprintMismatch, aiohttp.ClientSSLError):
            self._pass_over(address)
            raise WrongHostError(
                f"what answers at {address} is not the host that wrote the invitation"
            ) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            self._pass_over(address)
            raise NotSentError(f"the host does not answer at {address}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(f"the host fell silent ({type(error).__name__})") from None

    def _pass_over(self, address: str) -> None:
        self.addresses.remove(address)
        self.addresses.append(address)

    async def _failure(self, response: aiohttp.ClientResponse) -> UnavailableError:
        reason = f"it has status {response.status}"
        with suppress(ValueError, LookupError, TypeError):
            reason = as_reason(json.loads(await _read_at_most(response, _MAX_ERROR_BYTES))["error"])
        error = _ERRORS.get(response.status, UnavailableError)(f"the host says: {reason}")
        if isinstance(error, NoMemberError):
            self.on_refusal(error)
        return error


async def _read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    body = bytearray()
    while len(body) < limit and (piece := await response.content.read(limit - len(body))):
        body += piece
    return bytes(body)
