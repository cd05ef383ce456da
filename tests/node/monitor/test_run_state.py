"""A run that has ended, stalled or stopped is never shown as live, nor with a rate."""

import asyncio

import pytest
from rich.console import Console

from node.backends import feed_dashboard
from node.cli.status import render
from node.devnet.access import IfAbsent, reach_devnet
from node.devnet.owner import ensure_run
from node.devnet.server import hosting
from node.monitor.dashboard import Dashboard
from node.monitor.views import now_view
from node.system.home import Home
from node.system.settings import RoleName, Target
from protocol.base.tasks import first_of
from tests.node.monitor.test_status import monitor_of
from tests.simulation import world as simulation
from tests.simulation.world import simulate


def shown(status):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(render([status.model_dump(mode="json")]))
    return capture.get()


def test_a_validator_whose_miners_left_says_that_the_run_has_stalled():
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        monitor = monitor_of(world.validators[0], RoleName.VALIDATOR)
        live = shown(monitor.status())
        world.miners[0].kill()
        await world.finish_round(7)  # round 3 seals what the miner left
        return live, shown(monitor.status())

    live, stalled = simulate(story, validators=1, miners=1)
    assert "by all" in live
    assert "stalled" not in live
    assert "The run has stalled after round 3: 4 rounds in a row were skipped" in stalled
    assert "by all" not in stalled


def test_rate_and_countdown_follow_a_slow_chain_and_end_with_the_run(monkeypatch):
    async def story(world):
        monkeypatch.setattr(simulation, "BLOCK_SECONDS", 36)
        world.start_all()
        await world.finish_round(1)
        monitor = monitor_of(world.validators[0], RoleName.VALIDATOR)
        slow = monitor.status()
        await world.reach(world.run.round(2).end)
        return slow, monitor.status(), world.seal(1).roster[0].tokens

    slow, ended, tokens = simulate(story, validators=1, miners=1, spec={"rounds": 2})
    assert slow.block_seconds == pytest.approx(36, rel=0.05)
    assert slow.swarm_tokens_per_second == pytest.approx(tokens / (46 * 36), rel=0.05)
    assert "The run ended after round 2." in shown(ended)
    assert ended.swarm_tokens_per_second is ended.blocks_to_boundary is None


async def test_an_open_dashboard_lets_a_stopped_devnet_start_and_follows_it(tmp_path, monkeypatch):
    monkeypatch.setattr("protocol.state.block_times.LEAST_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr("node.backends.WATCH_SECONDS", 0.05)
    home, dashboard = Home.open(tmp_path), Dashboard()
    async with hosting(home, block_seconds=0.05) as devnet:
        await ensure_run(home, devnet, None)

    async def until(state):
        while not dashboard.feed or now_view(dashboard.feed, None)["state"]["name"] != state:
            if dashboard.feed:
                dashboard.feed.look()
            await asyncio.sleep(0.02)

    async def story():
        await until("stopped")
        async with reach_devnet(home, None, IfAbsent.START):
            await until("live")
        await until("stopped")

    async with asyncio.timeout(120):
        await first_of(story(), feed_dashboard(home, Target(), dashboard, lambda _: None))
