import asyncio
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from node.cli.status import render
from node.monitor.metrics import encode_metrics
from node.monitor.server import Monitor
from node.monitor.tracking import Tracker
from node.system.home import Home
from node.system.settings import NodeSettings, RoleName, WalletChoice
from protocol.base.errors import OperatorError
from tests.simulation.world import simulate

ROOT = Path(__file__).parents[3]


def monitor_of(node, role):
    monitor = Monitor(NodeSettings(role, wallet=WalletChoice(hotkey=node.name)))
    monitor.watch(node.peer, node.role)
    return monitor


@pytest.fixture(scope="module")
def seen():
    """A miner's statuses at some moments of a run, with what was really so."""

    async def story(world):
        miner, (validator,) = world.miners[0], world.validators
        world.start_all()
        await world.reach(world.run.start_block + 5)
        monitor, found = monitor_of(miner, RoleName.MINER), {"troubles": set(), "rates": set()}
        while world.block < world.run.boundary(3) - 3:
            await asyncio.sleep(5)
            status = monitor.status()
            found["troubles"].add(status.trouble)
            found["rates"].add(status.tokens_per_second)
        found["well"], found["journal"] = status, list(miner.peer.journal.entries)
        found["validator"] = monitor_of(validator, RoleName.VALIDATOR).status()
        miner.faults["chain down"] += 1
        await world.reach(world.block + 25)
        found["cut off"] = monitor.status()
        return world, found

    return simulate(story, validators=1, miners=2, spec={"publish": {"eval_pages": 1}})


def samples(status):
    families = text_string_to_metric_families(encode_metrics(status).decode())
    return {(s.name, s.labels.get("status")): s.value for each in families for s in each.samples}


def test_a_status_tells_what_the_validator_and_the_journal_do(seen):
    world, found = seen
    status, report = found["well"], world.report(2)
    assert (status.round, status.state_digest) == (2, world.seal(2).state_digest)
    assert status.block + status.blocks_to_boundary == world.run.boundary(status.next_round)
    assert [(each.round, each.status) for each in status.verdicts] == [
        (1, "SUCCESS"),
        (2, "SUCCESS"),
    ]
    assert (status.share, status.held_out_loss) == (report.shares[1], report.held_out.loss)
    assert status.loss == found["journal"][-1].loss
    assert status.bytes_sent >= sum(entry.bytes_sent for entry in found["journal"]) > 0
    assert pytest.approx(16 / 65) in [rate for rate in found["rates"] if rate]
    assert found["validator"].verdicts[-1].reason == "a validator that sealed the round"


def test_a_node_is_ready_all_through_its_rounds_until_its_chain_falls_silent(seen):
    _, found = seen
    assert found["troubles"] == {None}
    assert "the chain has shown no block" in found["cut off"].trouble
    assert samples(found["cut off"])["swarm_ready", None] == 0


def test_the_metrics_carry_the_status(seen):
    status = seen[1]["well"]
    values = samples(status)
    assert (values["swarm_round", None], values["swarm_share", None]) == (2, status.share)
    assert values["swarm_verdicts_total", "SUCCESS"] == 2
    assert (values["swarm_last_verdict", "SUCCESS"], values["swarm_last_verdict", "FAIL"]) == (1, 0)


def test_the_alerts_and_the_docs_name_the_metrics_that_there_are(seen):
    served = {name for name, _ in samples(seen[1]["well"]) if name.startswith("swarm_")}
    (group,) = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"]
    used = {name for rule in group["rules"] for name in re.findall(r"swarm_\w+", rule["expr"])}
    assert used and used <= served
    assert served <= set(re.findall(r"swarm_\w+", (ROOT / "docs/monitoring.md").read_text()))


def test_a_reason_reaches_the_terminal_as_text(seen):
    status = seen[1]["well"].model_dump(mode="json")
    status["verdicts"][-1] |= {"status": "FAIL", "reason": "[bold]no[/] \x1b[2J"}
    console = Console(width=100)
    with console.capture() as capture:
        console.print(render([status]))
    assert "round 2 FAIL: [bold]no[/] \ufffd[2J" in capture.get()
    assert f"round 3 in {status['blocks_to_boundary']} blocks" in capture.get()
    assert "`node explain 1`" in capture.get()


async def test_a_starting_node_is_healthy_but_not_ready_and_tells_no_secret(tmp_path):
    token = "hf_" + "a" * 34
    monitor = Monitor(NodeSettings(RoleName.MINER, tmp_path, wallet=WalletChoice(hotkey=token)))
    answers = {}
    async with monitor.serving(), aiohttp.ClientSession(monitor.url) as session:
        for path in ("/healthz", "/readyz", "/status", "/metrics", "/api/now", "/api/rounds", "/"):
            async with session.get(path) as response:
                answers[path] = response.status
                assert token not in await response.text()
    assert monitor.url.startswith("http://127.0.0.1:")
    assert {path for path, status in answers.items() if status != 200} == {"/readyz", "/api/rounds"}


async def test_a_node_comes_back_on_its_port_and_starts_even_if_that_is_taken(tmp_path, caplog):
    settings = NodeSettings(RoleName.VALIDATOR, tmp_path)
    async with Monitor(settings).serving() as first:
        taken = replace(settings, http_port=urlsplit(first.url).port)
        async with Monitor(taken).serving() as second:
            assert second.url != first.url
    assert "the dashboard takes another port" in caplog.text
    async with Monitor(settings).serving() as again:
        assert again.url == first.url


async def test_a_node_starts_without_its_page(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("node.monitor.dashboard.files", lambda _: tmp_path)
    monitor = Monitor(NodeSettings(RoleName.VALIDATOR, tmp_path))
    async with monitor.serving(), aiohttp.ClientSession(monitor.url) as session:
        assert [(await session.get(path)).status for path in ("/", "/status")] == [404, 200]
    assert "page cannot be read" in caplog.text


async def test_the_command_finds_a_running_node_without_loading_torch(tmp_path, seen):
    class Settled(Monitor):
        def status(self):
            return seen[1]["well"].model_copy(update={"hotkey": "5key", "url": self.url})

    async def run(*flags):
        command = [sys.executable, "-X", "importtime", "-m", "node", "status", "--home", tmp_path]
        done = await asyncio.to_thread(subprocess.run, [*command, *flags], capture_output=True)
        assert done.returncode == 0
        assert not re.search(rb"\| +(torch|bittensor)$", done.stderr, re.MULTILINE)
        return done.stdout.decode()

    async with Settled(NodeSettings(RoleName.MINER)).serving() as monitor:
        with monitor.listed(Home(tmp_path), "5key"):
            printed, status = await run(), json.loads(await run("--json"))
    assert "round 2 SUCCESS" in printed
    assert {key: status[key] for key in ("uid", "round", "state_digest", "repo", "url")} == {
        "uid": 1,
        "round": 2,
        "state_digest": seen[0].seal(2).state_digest,
        "repo": "sim/m0",
        "url": monitor.url,
    }


async def test_watching_shows_each_new_round_and_outlasts_the_node(tmp_path, seen):
    status = seen[1]["well"].model_copy(update={"hotkey": "5key"})

    class Settled(Monitor):
        def status(self):
            return status

    async def read_until(words):
        await asyncio.wait_for(watcher.stdout.readuntil(words.encode()), 60)

    command = [sys.executable, "-m", "node", "status", "--watch", "--home", tmp_path]
    async with Settled(NodeSettings(RoleName.MINER)).serving() as monitor:
        watcher = None
        try:
            with monitor.listed(Home(tmp_path), "5key"):
                watcher = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
                await read_until("2 applied")
            await read_until("No node answers")
            status.round = 3
            with monitor.listed(Home(tmp_path), "5key"):
                await read_until("3 applied")
            assert watcher.returncode is None
        finally:
            if watcher:
                watcher.kill()
                await watcher.wait()


def test_a_wandb_project_must_have_a_name(tmp_path):
    with pytest.raises(OperatorError, match="ENTITY/PROJECT"):
        Tracker("a/b/c", tmp_path)


@pytest.mark.soak
async def test_each_round_is_logged_to_wandb_once(tmp_path, seen, monkeypatch, caplog):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr("node.monitor.tracking.FINISH_SECONDS", 60)
    tracker, status = Tracker("swarm", tmp_path), seen[1]["well"]
    await tracker.note(status)
    await tracker.note(status.model_copy(update={"held_out_loss": 1234.5}))
    await tracker.finish()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert repr(status.held_out_loss).encode() in record.read_bytes()
    assert b"1234.5" not in record.read_bytes()
    assert not [each for each in caplog.records if each.name.startswith("node.")]
