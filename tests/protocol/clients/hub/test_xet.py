"""The real `hf_xet` client, against a mock of the few routes that an upload uses."""

import asyncio
import hashlib
import random
import threading
import time

import pytest
from aiohttp import web

from protocol.base.errors import QuotaError, UnavailableError
from protocol.clients.hub import HuggingFaceHub
from tests.rig.hub import serve_hub

REPO = "ada/model"
LARGE = random.Random(0).randbytes(1 << 20)


class MockXet:
    """It cannot unpack chunks, so a finished upload is taken to be `LARGE`."""

    def __init__(self):
        self.server = None
        self.received = 0
        self.full = self.hangs = False
        self.hanging, self.dropped = asyncio.Event(), asyncio.Event()

    def add_routes(self, app):
        app.router.add_get("/api/models/{owner}/{name}/xet-write-token/main", self.token)
        app.router.add_post("/cas/{version}/xorbs/{prefix}/{hash}", self.xorb)
        app.router.add_post("/cas/v1/shards", self.shard)
        app.router.add_post("/cas/shards", self.shard)

    async def token(self, request):
        if self.full:
            error = {"error": "You have exceeded your public storage space"}
            return web.json_response(error, status=403)
        cas, expiry = f"{request.url.origin()}/cas", int(time.time()) + 3600
        return web.json_response({"casUrl": cas, "accessToken": "xet", "exp": expiry})

    async def xorb(self, request):
        assert request.headers["Authorization"] == "Bearer xet"
        self.received += len(await request.read())
        if self.hangs:
            self.hanging.set()
            while request.transport and not request.transport.is_closing():
                await asyncio.sleep(0.01)
            self.dropped.set()
        return web.json_response({"was_inserted": True})

    async def shard(self, request):
        await request.read()
        path = self.server.store.find(REPO).upload_path(hashlib.sha256(LARGE).hexdigest())
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(LARGE)
        return web.json_response({"result": 1})


@pytest.fixture
async def served(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    mock = MockXet()
    (tmp_path / "large").write_bytes(LARGE)
    async with serve_hub(tmp_path / "hub", mock.add_routes) as (mock.server, url):
        await HuggingFaceHub(url, "devnet-ada").create(REPO)
        yield mock, url, {"large": tmp_path / "large"}


async def test_a_large_file_goes_through_xet_once(served):
    mock, url, files = served
    hub = HuggingFaceHub(url, "devnet-ada", xet=True)
    mock.server.faults.answer(503, match="/batch")
    await hub.upload(REPO, files)
    assert len(LARGE) <= (received := mock.received)
    commit = await hub.commit(REPO, files | {"small": b"1"}, "First")
    assert await hub.read(REPO, commit, "large", len(LARGE)) == LARGE
    assert mock.received == received


async def test_a_full_quota_is_named(served):
    mock, url, files = served
    mock.full = True
    with pytest.raises(QuotaError):
        await HuggingFaceHub(url, "devnet-ada", xet=True).commit(REPO, files, "First")


@pytest.mark.parametrize("cancelled", [False, True])
async def test_an_upload_that_stalls_or_is_cancelled_stops_and_the_next_works(served, cancelled):
    mock, url, files = served
    hub = HuggingFaceHub(url, "devnet-ada", patience=600 if cancelled else 0.5, xet=True)
    mock.hangs = True
    upload = asyncio.create_task(hub.commit(REPO, files, "First"))
    async with asyncio.timeout(30):
        await mock.hanging.wait()
        if cancelled:
            upload.cancel()
        else:
            with pytest.raises(UnavailableError, match="no progress"):
                await upload
        await mock.dropped.wait()
        while any(thread.name in ("hub", "xet") for thread in threading.enumerate()):
            await asyncio.sleep(0.01)
    mock.hangs = False
    assert "large" in await hub.files(REPO, await hub.commit(REPO, files, "Second"))
