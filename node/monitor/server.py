"""A node's read-only HTTP API."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Self

from aiohttp import web

from node.monitor import metrics
from node.monitor.dashboard import Dashboard, answer_json, bind_usual, local_url
from node.monitor.feed import Feed
from node.monitor.guests import Guests
from node.monitor.observer import Observer
from node.monitor.running import Listing
from node.monitor.status import NodeStatus
from node.monitor.tracking import Tracker
from node.monitor.vitals import Vitals
from node.system.home import Home
from node.system.redaction import redact, redact_json
from node.system.serving import bind, serving
from node.system.settings import NodeSettings
from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically
from protocol.base.tasks import cancel, in_background
from protocol.peer import Peer, Role
from protocol.upgrade.run import WholeArchive

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 1.0


class Monitor:
    def __init__(self, settings: NodeSettings, guests: Guests | None = None) -> None:
        self.url = ""
        self._settings = settings
        self._name = settings.wallet.hotkey or settings.role.value
        self._hotkey: str | None = None
        self._vitals: Vitals | None = None
        self._dashboard = Dashboard(self.status)
        self._dashboard.guests = guests
        home = settings.home.expanduser()
        self._tracker = Tracker(settings.wandb, home) if settings.wandb else None

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Self]:
        host = self._settings.http_host
        app = self._dashboard.app(host)
        app.router.add_get("/status", self._answer_status)
        app.router.add_get("/readyz", self._answer_readiness)
        app.router.add_get("/metrics", self._answer_metrics)
        async with serving(app, self._bind()) as port:
            self.url = local_url(host, port)
            log.info("dashboard: %s", self.url)
            sampling = in_background("the monitor", self._sample())
            try:
                yield self
            finally:
                await cancel(sampling)
                if self._dashboard.feed:
                    await self._dashboard.feed.close()
                if self._tracker:
                    await self._tracker.finish()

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
        self._vitals = Vitals(peer, role)
        observer = Observer(WholeArchive(peer.run, peer.archive.hub), peer.clock, peer.view)
        self._dashboard.feed = Feed(observer, reads_chain=False)
        self._dashboard.journal = peer.journal
        self._dashboard.activities = self._vitals.activities

    def status(self) -> NodeStatus:
        role = self._settings.role.value
        status = NodeStatus(name=self._name, role=role, url=self.url, hotkey=self._hotkey)
        if self._vitals:
            self._vitals.fill(status)
        return status

    def _bind(self) -> socket.socket:
        """A run does not stay down for its dashboard's sake."""
        settings = self._settings
        if settings.http_port:
            try:
                return bind(settings.http_host, settings.http_port, "--http-port")
            except OperatorError as error:
                log.error("the dashboard takes another port, since we %s", error)
        return bind_usual(settings.http_host, settings.home, self._name)

    async def _sample(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            status = self.status()
            if self._tracker:
                await self._tracker.note(status)

    async def _answer_status(self, _: web.Request) -> web.Response:
        return answer_json(self.status().model_dump())

    async def _answer_readiness(self, _: web.Request) -> web.Response:
        if trouble := self.status().trouble:
            return web.Response(status=503, text=f"not ready: {redact(trouble)}\n")
        return web.Response(text="ready\n")

    async def _answer_metrics(self, _: web.Request) -> web.Response:
        status = NodeStatus.model_validate(redact_json(self.status().model_dump()))
        headers = {"Content-Type": metrics.CONTENT_TYPE}
        return web.Response(body=metrics.encode_metrics(status), headers=headers)
