"""A node's read-only HTTP API."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self

from aiohttp import web

from node.home import Home
from node.monitor.running import Listing
from node.serving import bind, serving, url_of
from node.settings import NodeSettings
from protocol.files import write_atomically
from protocol.peer import Peer, Role


class Monitor:
    def __init__(self, settings: NodeSettings) -> None:
        self.url = ""
        self._settings = settings
        self._name = settings.wallet.hotkey or settings.role.value
        self._hotkey: str | None = None
        self._peer: Peer | None = None
        self._role: Role | None = None

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Self]:
        app = web.Application()
        app.router.add_get("/status", self._answer_status)
        host = self._settings.http_host
        async with serving(app, bind(host, self._settings.http_port, "--http-port")) as port:
            self.url = url_of("127.0.0.1" if host == "0.0.0.0" else host, port)
            yield self

    @contextmanager
    def listed(self, home: Home, hotkey: str) -> Iterator[None]:
        """Let `node status` find us."""
        self._hotkey = hotkey
        path = home.running / f"{hotkey}.json"
        write_atomically(path, Listing(self._name, hotkey, self.url).encode(), durable=False)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)

    def watch(self, peer: Peer, role: Role) -> None:
        self._peer, self._role = peer, role

    def status(self) -> dict[str, Any]:
        peer = self._peer
        head = peer.state.head.message if peer and peer.state.recent else None
        return {
            "version": 1,
            "name": self._name,
            "role": self._settings.role.value,
            "hotkey": self._hotkey,
            "uid": peer.neuron.uid if peer and peer.neuron else None,
            "round": head.round if head else None,
            "state_digest": head.state_digest if head else None,
            "phase": peer.journal.phase if peer else "starting",
            "block": peer.clock.block if peer else None,
            "run": peer.run.repo if peer else None,
            "repo": peer.settings.repo if peer else None,
            "url": self.url,
        }

    async def _answer_status(self, _: web.Request) -> web.Response:
        return web.json_response(self.status())
