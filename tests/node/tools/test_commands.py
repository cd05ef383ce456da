"""The commands as a user runs them, on the disk of a devnet that has stopped."""

import asyncio
import json
import subprocess
import sys
from contextlib import contextmanager

import aiohttp
import pytest

from node.devnet.server import hosting, hub_token
from node.system.home import Home
from protocol.clients.hub import HuggingFaceHub
from tests.node.tools.played import LAST


@pytest.fixture
async def home(played, tmp_path):
    """Round 4's weights have a flipped bit."""
    home, repo, path = Home.open(tmp_path), played.run.repo, "model.safetensors"
    home.devnet.mkdir()
    (home.devnet / "ledger.json").write_bytes(played.world.ledger.dump())
    data = played.newest[path]
    files = played.newest | {path: data[:-1] + bytes([data[-1] ^ 1])}
    async with hosting(home) as devnet:
        hub = HuggingFaceHub(devnet.url, hub_token("owner"))
        await hub.create(repo)
        await hub.commit(repo, files, "the run so far")
        devnet.set_run(repo)
    return home


@contextmanager
def started(home, *arguments):
    command = [sys.executable, "-m", "node", *arguments, "--home", home.root]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(home, *arguments):
    with started(home, *arguments) as process:
        return process.communicate(timeout=120)[0], process.returncode


async def test_explain_answers_while_the_dashboard_serves_the_same_devnet(home):
    with started(home, "dashboard") as dashboard:
        url = dashboard.stdout.readline().split()[-1]
        async with asyncio.timeout(60), aiohttp.ClientSession(url) as session:
            while len((await (await session.get("/api/rounds")).json())["rounds"]) < LAST:
                await asyncio.sleep(0.05)
        output, code = finished(home, "explain", "4", "--round", "2")
        dashboard.terminate()
        assert dashboard.wait(timeout=60) == 0
    assert code == 0
    assert "round 2  FAIL: it trained from state" in output


def test_verify_exits_with_3_at_the_first_difference(home):
    output, code = finished(home, "verify", "--round", "4")
    assert code == 3
    assert "does NOT verify; the first difference is in its checkpoint" in output


@pytest.mark.soak
def test_verify_says_what_it_could_not_check(home, played):
    output, code = finished(home, "verify", "--json")
    result = json.loads(output)
    assert (code, result["state_digest"]) == (0, played.world.seal(LAST).state_digest)
    assert "syncs" in result["not_public"][0]
