import asyncio
import re

import pytest
from aiohttp.test_utils import TestClient, TestServer

from node.monitor.dashboard import Dashboard
from node.monitor.feed import SHOWN_ROUNDS, Feed
from node.monitor.views import rounds_view
from protocol.base.errors import UnavailableError
from protocol.state.archive import INDEX, Index
from tests.node.monitor.crowd import crowd
from tests.node.tools.played import LAST, SKIPPED
from tests.simulation.services import SimHub
from tests.simulation.virtual import VirtualLoop


class CountingHub(SimHub):
    def __init__(self, world):
        super().__init__(world, None)
        self.requests, self.paths, self.failure = 0, [], None

    async def _request(self):
        self.requests += 1
        if self.failure:
            raise self.failure

    async def read(self, repo, commit, path, limit):
        self.paths.append(path)
        return await super().read(repo, commit, path, limit)


@pytest.fixture
async def client(played, monkeypatch):
    """Of a dashboard at which nobody has looked yet."""
    monkeypatch.setattr("node.monitor.feed.FRESH_WAIT_SECONDS", 60)
    dashboard = Dashboard()
    dashboard.feed = Feed(await played.observer(), reads_chain=True)
    async with TestClient(TestServer(dashboard.app())) as client:
        yield client


def in_virtual_time(story):
    loop = VirtualLoop(0)
    try:
        loop.run_until_complete(story())
    finally:
        loop.close()


async def look_for(feed, seconds):
    for _ in range(seconds):
        feed.look()
        await asyncio.sleep(1)


async def test_the_api_gives_what_the_validator_signed(played, client):
    view = await (await client.get("/api/rounds")).json()
    verdicts = {each["round"]: each["verdicts"] for each in view["rounds"]}
    assert (verdicts[SKIPPED], verdicts[LAST]) == (None, "SSSSFA")
    assert view["losses"][-1] == [LAST, played.world.report(LAST).held_out.loss]
    last, steps = view["rounds"][-1], played.world.seal(LAST).outer_steps
    results = played.run.spec.update.result_bytes(10_800)
    assert last["outer_steps"] == steps > 0
    assert last["result_bytes"] == pytest.approx(steps * results, rel=0.05)
    one = await (await client.get(f"/api/rounds/{LAST}/4")).json()
    assert one["verdict"]["reason"] == played.world.verdicts(LAST)["stale"].reason
    now = await (await client.get("/api/now")).json()
    assert (now["head"], now["round"]["boundary"]) == (LAST, played.run.boundary(LAST))


async def test_the_page_names_only_its_own_assets(client):
    response = await client.get("/")
    assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assets = re.findall(r'(?:href|src)="([^"]+)"', await response.text())
    assert len(assets) >= 4
    for asset in assets:
        assert asset.startswith("page/")
        assert (await client.get(f"/{asset}")).status == 200


async def test_the_page_says_that_a_lower_loss_is_better(client):
    assert "loss <small>lower is better" in await (await client.get("/")).text()


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/api/now", 405),
        ("GET", "/page/..%2Fserver.py", 404),
        ("GET", f"/api/rounds/{SKIPPED}/0", 404),
        ("GET", "/api/rounds/1/999", 404),
        ("GET", "/api/rounds/x/0", 404),
    ],
)
async def test_anything_else_is_refused(client, method, path, status):
    assert (await client.request(method, path)).status == status


def test_the_hub_is_read_only_for_news_and_each_round_only_once(played):
    async def story():
        hub, newest = CountingHub(played.world), played.repo.head
        feed = Feed(await played.observer(hub), reads_chain=True)
        await asyncio.sleep(600)
        assert hub.requests == 0
        played.repo.head = played.repo.tags["sim.2.0"]
        await look_for(feed, 300)
        assert (feed.judged, hub.paths.count(INDEX)) == (2, 10)
        played.repo.head = newest
        await look_for(feed, 60)
        spent = hub.requests
        await look_for(feed, 300)
        assert (feed.judged, hub.requests) == (LAST, spent)
        files = [path for path in hub.paths if path != INDEX]
        assert len(files) == len(set(files))

    in_virtual_time(story)


def test_a_hub_that_asks_for_a_pause_gets_it_and_the_page_says_so(played):
    async def story():
        hub = CountingHub(played.world)
        feed = Feed(await played.observer(hub), reads_chain=False)
        hub.failure = UnavailableError("too many requests", retry_after=200)
        await look_for(feed, 190)
        assert (hub.requests, feed.problem) == (1, "too many requests")
        hub.failure = None
        await look_for(feed, 20)
        assert (feed.judged, feed.problem) == (LAST, None)

    in_virtual_time(story)


async def test_neither_a_miners_report_nor_a_lying_index_is_believed(played):
    played.republish(played.world.report(LAST), "m0")
    played.newest[INDEX] = Index(judged=10**9).model_dump_json().encode()
    feed = Feed(await played.observer(), reads_chain=False)
    await feed.refresh()
    assert (feed.judged, feed.rounds[LAST]) == (LAST, None)


async def test_a_long_run_shows_its_last_rounds_and_its_whole_curve(played):
    feed = Feed(await crowd(played, uids=8), reads_chain=False)
    await feed.refresh()
    view = rounds_view(feed)
    assert [each["round"] for each in view["rounds"]] == list(range(61 - SHOWN_ROUNDS, 61))
    assert [number for number, _ in view["losses"]] == [n for n in range(1, 61) if n != 55]
