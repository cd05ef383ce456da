"""The dashboard's page and its API, for a node or for an outsider. Everything is read-only."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from node.monitor.feed import Feed
from node.monitor.status import NodeStatus
from node.monitor.views import now_view, rounds_view, verdict_view
from node.system.host_names import own_names_only
from node.system.redaction import redact_json
from node.system.serving import url_of
from protocol.state.journal import Journal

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


def local_url(host: str, port: int) -> str:
    """Where this machine reaches a server that listens there."""
    return url_of({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


Guests = Callable[[], list[dict[str, Any]]]
"""A host's: for each, its name, role, state and hotkey."""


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
        self._status = status
        # Read now, so that an upgrade under a running node cannot mix two versions.
        self._assets = {
            each.name: each.read_bytes()
            for each in (files("node.monitor") / "page").iterdir()
            if PurePath(each.name).suffix in _TYPES
        }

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
        node = self._status().model_dump() if self._status else None
        view: dict[str, Any] = {"version": 1, "node": node, "run": None}
        if self.feed:
            self.feed.look()
            view |= now_view(self.feed, self.journal)
        if self.guests:
            neurons = self.feed.observer.view.neurons if self.feed else {}
            uids: dict[str | None, int] = {hotkey: each.uid for hotkey, each in neurons.items()}
            view["guests"] = [each | {"uid": uids.get(each["hotkey"])} for each in self.guests()]
        return answer_json(view)

    async def _answer_rounds(self, _: web.Request) -> web.Response:
        if self.feed is None:
            raise web.HTTPServiceUnavailable(text="the node is starting\n")
        self.feed.look()
        return answer_json({"version": 1, **rounds_view(self.feed)})

    async def _answer_verdict(self, request: web.Request) -> web.Response:
        number, uid = (int(request.match_info[key]) for key in ("round", "uid"))
        view = verdict_view(self.feed, number, uid) if self.feed else None
        if view is None:
            raise web.HTTPNotFound(text="no such verdict is shown\n")
        return answer_json({"version": 1, **view})


async def _answer_health(_: web.Request) -> web.Response:
    """No outage of the chain or the Hub fails this, because no restart would mend one."""
    return web.Response(text="ok\n")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
