import socket

import pytest
from aiohttp import ClientSession
from aiohttp.test_utils import TestClient, TestServer

from node.devnet.server import hosting
from node.monitor.dashboard import Dashboard
from node.monitor.server import Monitor
from node.system.home import Home
from node.system.settings import NodeSettings, RoleName

LOCAL = ["127.0.0.1:8080", "LocalHost:1", "localhost.", "[::1]:80", "192.0.2.7", "a.localhost"]
PRIVATE = ["validator:7576", "host.docker.internal:7576", "miner.swarm.svc.cluster.local"]
PUBLIC = ["example.com", "localhost.example.com:80", "127.0.0.1.example.com", "local.example.com."]
NAMED = ["gpu.example.org:8080"]


@pytest.mark.parametrize(
    ("bound", "answered"),
    [
        ("127.0.0.1", LOCAL),
        ("0.0.0.0", LOCAL + PRIVATE),
        ("GPU.example.org", LOCAL + PRIVATE + NAMED),
    ],
)
async def test_the_dashboard_answers_only_to_names_that_no_site_can_own(bound, answered):
    names = [*LOCAL, *PRIVATE, *PUBLIC, *NAMED, socket.gethostname()]
    async with TestClient(TestServer(Dashboard().app(bound))) as client:
        found = {n: (await client.get("/api/now", headers={"Host": n})).status for n in names}
    assert found == {n: 200 if n in [*answered, socket.gethostname()] else 421 for n in names}


async def test_every_route_of_a_node_and_of_a_devnet_is_guarded(tmp_path):
    async with (
        Monitor(NodeSettings(RoleName.MINER, tmp_path)).serving() as node,
        hosting(Home.open(tmp_path)) as devnet,
        ClientSession() as client,
    ):
        urls = [node.url + path for path in ("/", "/status", "/metrics", "/healthz")]
        for url in (*urls, f"{devnet.url}/chain/head"):
            assert (await client.get(url)).status == 200
        for url in (*urls, f"{devnet.url}/chain/head", f"{devnet.url}/api/models/a/b"):
            assert (await client.get(url, headers={"Host": "example.com"})).status == 421
