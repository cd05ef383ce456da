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
    """Round 4's contributions have a flipped bit."""
    home, repo, path = Home.open(tmp_path), played.run.repo, "rounds/4/contributions.bin"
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
    assert "rounds 1-2  FAIL: non-finite values" in output


def test_verify_exits_with_3_at_the_first_difference(home):
    output, code = finished(home, "verify", "--round", "4")
    assert code == 3
    assert "does NOT verify; the first difference is in its contributions" in output


@pytest.mark.soak
@pytest.mark.parametrize(("round", "code", "replays"), [(LAST, 0, True), (2, 4, False)])
def test_verify_succeeds_only_if_it_checked_everything(home, played, round, code, replays):
    output, found = finished(home, "verify", "--round", str(round), "--json")
    digest = played.world.seal(round).state_digest if replays else None
    assert (found, json.loads(output)["state_digest"]) == (code, digest)
