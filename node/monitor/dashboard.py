"""The dashboard's page and its API, for a node or for an outsider. Everything is read-only."""

import logging
import socket
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.resources import files
from pathlib import Path, PurePath
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from node.monitor.feed import Feed
from node.monitor.guests import Guests
from node.monitor.status import NodeStatus
from node.monitor.views import guests_view, now_view, rounds_view, verdict_view
from node.system.host_names import own_names_only
from node.system.redaction import redact_json
from node.system.serving import bind, url_of
from protocol.base.errors import OperatorError
from protocol.state.journal import Journal

log = logging.getLogger(__name__)

USUAL_PORTS = range(20_000, 32_000)
"""Below those that Linux and macOS give to outgoing connections."""
PORTS_TRIED = 8
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def bind_usual(host: str, home: Path, name: str) -> socket.socket:
    """On a port that follows from the home and the name, so an open page outlasts a restart."""
    first = zlib.crc32(bytes(home.expanduser().resolve() / name))
    for attempt in range(first, first + PORTS_TRIED):
        with suppress(OperatorError):
            return bind(host, USUAL_PORTS[attempt % len(USUAL_PORTS)], "")
    return bind(host, 0, "--http-host")


def local_url(host: str, port: int) -> str:
    """Where this machine reaches a server that listens there."""
    return url_of({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def answer_json(content: Any) -> web.Response:
    # A diverged loss is NaN, which no browser parses.
    body = to_json(redact_json(content), inf_nan_mode="null")
    return web.Response(body=body, content_type="application/json")


class Dashboard:
    def __init__(self, status: Callable[[], NodeStatus] | None = None) -> None:
        self.feed: Feed | None = None
        """None until the node has found its run."""
        self.journal: Journal | None = None
        self.guests: Guests | None = None
        self.activities: Callable[[], Mapping[str, str] | None] = lambda: None
        self._status = status
        # Read now, so that an upgrade under a running node cannot mix two versions.
        self._assets = _read_assets()

    def app(self, host: str = "127.0.0.1") -> web.Application:
        """`host` is where it will listen."""
        app = web.Application(middlewares=[own_names_only(host, "--http-host")])
        app.on_response_prepare.append(_add_headers)
        app.router.add_get("/", self._answer_asset)
        app.router.add_get("/page/{name}", self._answer_asset)
        app.router.add_get("/api/now", self._answer_now)
        app.router.add_get("/api/rounds", self._answer_rounds)
        app.router.add_get("/api/rounds/{round:[0-9]{1,10}}/{uid:[0-9]{1,5}}", self._answer_verdict)
        app.router.add_get("/healthz", _answer_health)
        return app

    async def _answer_asset(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in self._assets:
            raise web.HTTPNotFound
        kind = _TYPES[PurePath(name).suffix]
        return web.Response(body=self._assets[name], content_type=kind, charset="utf-8")

    async def _answer_now(self, _: web.Request) -> web.Response:
        if self.feed:
            await self.feed.look_and_wait()
        node = self._status().model_dump() if self._status else None
        view: dict[str, Any] = {"version": 1, "node": node, "run": None}
        if self.feed:
            view |= now_view(self.feed, self.journal)
        if self.guests:
            view["guests"] = guests_view(self.guests(), self.feed, self.activities())
        return answer_json(view)

    async def _answer_rounds(self, _: web.Request) -> web.Response:
        if (feed := self.feed) is None:
            raise web.HTTPServiceUnavailable(text="the node is starting\n")
        await feed.look_and_wait()
        return answer_json({"version": 1, **rounds_view(feed)})

    async def _answer_verdict(self, request: web.Request) -> web.Response:
        number, uid = (int(request.match_info[key]) for key in ("round", "uid"))
        view = verdict_view(self.feed, number, uid) if self.feed else None
        if view is None:
            raise web.HTTPNotFound(text="no such verdict is shown\n")
        return answer_json({"version": 1, **view})


def _read_assets() -> dict[str, bytes]:
    try:
        found = (files("node.monitor") / "page").iterdir()
        return {
            each.name: each.read_bytes() for each in found if PurePath(each.name).suffix in _TYPES
        }
    except OSError as error:
        log.error("the dashboard's page cannot be read (%s); install swarm-node again", error)
        return {}


async def _answer_health(_: web.Request) -> web.Response:
    """No outage of the chain or the Hub fails this, because no restart would mend one."""
    return web.Response(text="ok\n")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
