"""`node dashboard --repo`, as a process, through bittensor's websocket client and huggingface_hub.
The servers behind them hold a run that the real loops have played."""

import asyncio
import math
import re
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

import aiohttp
import pytest

from protocol.clients.hub import HuggingFaceHub
from tests.node.tools.played import LAST, SKIPPED
from tests.protocol.clients.chain.rpc_node import rpc_node
from tests.rig.forks import ROOT, environment
from tests.rig.hub import serve_hub

PROGRAM = """
from node.cli.main import main
from node.monitor import feed
feed.CHAIN_PAUSE_BLOCKS = feed.HUB_PAUSE_BLOCKS = 0  # or news would take half a minute
main()
"""


@asynccontextmanager
async def public_run(played, folder):
    """The Hub has it up to round 2."""
    async with (
        asyncio.timeout(300),
        serve_hub(folder / "hub") as (played.server, url),
        rpc_node(played.world.ledger) as played.chain,
    ):
        played.hub = HuggingFaceHub(url, "devnet-owner")
        await played.hub.create(played.run.repo)
        await played.hub.commit(played.run.repo, played.tagged(2), "Round 2")
        processes = []

        async def start(*flags):
            command = ["dashboard", "--home", folder / "home", "--network", played.chain.url]
            variables = environment() | {"HF_ENDPOINT": url, "HF_HOME": str(folder / "cache")}
            options = {"cwd": ROOT, "env": variables, "stdout": PIPE, "stderr": PIPE}
            arguments = sys.executable, "-c", PROGRAM, *command, *flags
            processes.append(await asyncio.create_subprocess_exec(*arguments, **options))
            return processes[-1]

        try:
            yield start
        finally:
            for process in processes:
                if process.returncode is None:
                    process.kill()
                await process.wait()


async def address_of(process):
    line = await process.stdout.readline()
    assert line, (await process.stderr.read()).decode()
    return re.search(r"http://\S+", line.decode())[0]


async def test_it_follows_a_run_through_an_outage_of_the_hub_and_new_blocks(played, tmp_path):
    async def get(path):
        async with aiohttp.request("GET", url + path) as response:
            return await response.json()

    async def until(holds):
        while not ((now := await get("/api/now"))["run"] and holds(now)):
            await asyncio.sleep(0.1)
        return now

    world, repo = played.world, played.run.repo
    async with public_run(played, tmp_path) as start:
        url = await address_of(process := await start("--repo", repo))
        now = await until(lambda now: now["judged"])
        assert (now["judged"], now["head"], now["node"], now["rates"]) == (2, LAST, None, None)

        played.server.faults.answer(403, times=math.inf)
        await until(lambda now: now["problem"])
        played.server.faults.clear()
        await played.hub.commit(repo, played.newest, f"Round {LAST}")
        await until(lambda now: now["judged"] == LAST and not now["problem"])
        rounds = await get("/api/rounds")
        verdicts = {each["round"]: each["verdicts"] for each in rounds["rounds"]}
        assert (verdicts[SKIPPED], verdicts[LAST]) == (None, "SSSSFA")
        assert rounds["losses"][-1] == [LAST, world.report(LAST).held_out.loss]
        verdict = (await get(f"/api/rounds/{LAST}/4"))["verdict"]
        assert verdict["reason"] == world.verdicts(LAST)["stale"].reason

        world.ledger.advance()
        await played.chain.push_finalized()
        rates = (await until(lambda now: now["state"]["name"] == "live"))["rates"]
        tokens = sum(each.tokens for each in world.report(LAST).verdicts)
        assert rates["tokens_per_second"] == pytest.approx(
            tokens / (46 * now["run"]["block_seconds"])
        )
        process.terminate()
        assert await process.wait() == 0


@pytest.mark.soak
async def test_it_refuses_a_wrong_repo_and_comes_back_at_the_same_address(played, tmp_path):
    async with public_run(played, tmp_path) as start:
        process = await start("--repo", "owner/other")
        complaint = (await process.stderr.read()).decode()
        assert await process.wait() == 1
        assert "owner/other" in complaint and "Traceback" not in complaint
        addresses = set()
        for _ in range(2):
            addresses.add(await address_of(process := await start("--repo", played.run.repo)))
            process.kill()
            await process.wait()
        assert len(addresses) == 1
