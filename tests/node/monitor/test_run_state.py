"""A run that has ended, stalled or stopped is never shown as live, nor with a rate."""

import asyncio

import pytest
from rich.console import Console
from torch import nn

from node import api
from node.backends import feed_dashboard
from node.cli.status import render
from node.devnet.access import IfAbsent, reach_devnet
from node.devnet.owner import ensure_run
from node.devnet.server import hosting
from node.host.members import find_host
from node.host.membership import own_member
from node.monitor.dashboard import Dashboard
from node.monitor.server import Monitor
from node.monitor.views import now_view
from node.system.home import Home
from node.system.settings import NodeSettings, RoleName, Target
from protocol.base.tasks import first_of
from tests.node.host.test_launch import hosting as hosting_privately
from tests.node.monitor.test_status import monitor_of
from tests.protocol.clients.p2p.peers import free_port
from tests.simulation import world as simulation
from tests.simulation.world import simulate


def shown(status):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(render([status.model_dump(mode="json")]))
    return capture.get()


async def until(dashboard, state):
    while not dashboard.feed or now_view(dashboard.feed, None)["state"]["name"] != state:
        if dashboard.feed:
            dashboard.feed.look()
        await asyncio.sleep(0.02)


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
    assert ended.swarm_tokens_per_second is ended.blocks_to_boundary is ended.syncs is None


def test_a_new_host_waits_for_its_first_member_and_a_miner_that_is_cut_off_has_no_rate():
    async def story(world):
        (validator,), (miner,) = world.validators, world.miners
        validator.start()
        await world.reach(world.run.start_block + 5)
        host = monitor_of(validator, RoleName.VALIDATOR)
        alone = host.status()
        miner.start()
        await world.reach(world.block + 15)
        member = monitor_of(miner, RoleName.MINER)
        member.status()
        await world.reach(world.block + 4)
        joined, training = host.status(), member.status()
        miner.faults["chain down"] += 1
        await world.reach(world.block + 4)
        return alone, joined, training, member.status()

    options = {"validators": 1, "miners": 1, "step_blocks": 2, "spec": {"network": "private"}}
    alone, joined, training, cut = simulate(story, **options)
    assert (alone.run_state.name, alone.trouble, joined.run_state.name) == ("waiting", None, "live")
    assert "first member" in shown(alone) and "`node invite NAME`" in shown(alone)
    assert training.tokens_per_second > 0
    assert (cut.run_state.name, cut.tokens_per_second, cut.syncs) == ("disconnected", None, None)


async def test_an_open_dashboard_lets_a_stopped_host_start_and_follows_it(tmp_path, monkeypatch):
    monkeypatch.setattr("node.backends.WATCH_SECONDS", 0.05)
    home, dashboard = Home.open(tmp_path), Dashboard()
    spec = api.write_spec(nn.Linear(3, 2), tmp_path / "run.yaml")
    async with hosting_privately(home, spec, ("127.0.0.1", free_port())) as server:
        await server.chain.wait_for_seat(validator := own_member(find_host(home), "validator"))

    async def story():
        await until(dashboard, "stopped")
        monitor = Monitor(NodeSettings(RoleName.VALIDATOR, tmp_path))
        async with hosting_privately(home, None), monitor.serving():
            with monitor.listed(home, validator.hotkey):
                await until(dashboard, "waiting")

    async with asyncio.timeout(120):
        target = Target().in_home(tmp_path)
        await first_of(story(), feed_dashboard(home, target, dashboard, lambda _: None))


async def test_an_open_dashboard_lets_a_stopped_devnet_start_and_follows_it(tmp_path, monkeypatch):
    monkeypatch.setattr("node.backends.WATCH_SECONDS", 0.05)
    home, dashboard = Home.open(tmp_path), Dashboard()
    async with hosting(home, block_seconds=0.05) as devnet:
        await ensure_run(home, devnet, None)

    async def story():
        await until(dashboard, "stopped")
        async with reach_devnet(home, None, IfAbsent.START):
            await until(dashboard, "live")
        await until(dashboard, "stopped")

    async with asyncio.timeout(120):
        await first_of(story(), feed_dashboard(home, Target(), dashboard, lambda _: None))
