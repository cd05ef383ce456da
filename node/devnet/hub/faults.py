"""Trouble that the local Hub can be told to have."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

Respond = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Download(web.FileResponse):
    """A file response that a fault can look into."""

    def __init__(self, path: Path, headers: Mapping[str, str]) -> None:
        super().__init__(path, headers=headers)
        self.path = path


@dataclass
class _Fault:
    match: str
    times: float
    respond: Callable[[web.Request, Respond], Awaitable[web.StreamResponse]]


class Faults:
    """Each fault meets the next `times` requests whose "METHOD /path" contains the regex `match`.

    `times` may be `math.inf`.
    """

    def __init__(self) -> None:
        self.requests = 0
        self.hanging = 0
        self.stale = False
        """While set, readers of `main` are given the commit before it."""
        self._faults: list[_Fault] = []
        self._cleared = asyncio.Event()

    def answer(
        self, status: int, *, retry_after: int | None = None, match: str = "", times: float = 1
    ) -> None:
        async def respond(_request: web.Request, _proceed: Respond) -> web.StreamResponse:
            headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
            return web.json_response({"error": "An injected fault"}, status=status, headers=headers)

        self._faults.append(_Fault(match, times, respond))

    def hang(self, *, match: str = "", times: float = 1) -> None:
        """Say nothing until `clear`."""

        async def respond(_request: web.Request, _proceed: Respond) -> web.StreamResponse:
            self.hanging += 1
            await self._cleared.wait()
            return web.Response(status=503)

        self._faults.append(_Fault(match, times, respond))

    def delay(self, seconds: float, *, match: str = "", times: float = 1) -> None:
        """Do what was asked at once, and say so only later."""

        async def respond(request: web.Request, proceed: Respond) -> web.StreamResponse:
            response = await proceed(request)
            await asyncio.sleep(seconds)
            return response

        self._faults.append(_Fault(match, times, respond))

    def cut(self, after_bytes: int, *, match: str = "GET .*/resolve/", times: float = 1) -> None:
        """Drop the connection after that many bytes of a download."""

        async def respond(request: web.Request, proceed: Respond) -> web.StreamResponse:
            response = await proceed(request)
            if not isinstance(response, Download):
                return response
            return await _cut_short(request, response.path, after_bytes)

        self._faults.append(_Fault(match, times, respond))

    def clear(self) -> None:
        self.stale = False
        self.hanging = 0
        self._faults.clear()
        self._cleared.set()
        self._cleared = asyncio.Event()

    async def apply(self, request: web.Request, proceed: Respond) -> web.StreamResponse:
        self.requests += 1
        for fault in self._faults:
            if fault.times > 0 and re.search(fault.match, f"{request.method} {request.path}"):
                fault.times -= 1
                return await fault.respond(request, proceed)
        return await proceed(request)


async def _cut_short(request: web.Request, path: Path, after_bytes: int) -> web.StreamResponse:
    start, size = request.http_range.start or 0, path.stat().st_size
    response = web.StreamResponse(status=206 if start else 200)
    response.content_length = size - start
    if start:
        response.headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
    response.force_close()
    await response.prepare(request)
    with path.open("rb") as file:
        file.seek(start)
        await response.write(file.read(after_bytes))
    return response
