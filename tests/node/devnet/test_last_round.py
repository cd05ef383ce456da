from types import SimpleNamespace

from node.devnet.demo.peers import VALIDATOR
from node.devnet.demo.runner import Demo
from node.monitor.feed import Feed
from node.monitor.server import Monitor
from node.system.home import Home
from node.system.settings import NodeSettings, RoleName, WalletChoice
from tests.node.tools.played import LAST, played

__all__ = ["played"]


async def test_the_demo_goes_on_until_its_dashboard_has_the_last_round(
    played, tmp_path, monkeypatch
):
    monkeypatch.setattr("node.devnet.demo.runner.PAGE_SECONDS", 0)
    monkeypatch.setattr("node.devnet.demo.runner.PAGE_PATIENCE_SECONDS", 60)
    home, feed = Home(tmp_path), Feed(await played.observer(), reads_chain=False)
    settings = NodeSettings(RoleName.VALIDATOR, wallet=WalletChoice(hotkey=VALIDATOR))
    async with Monitor(settings).serving() as monitor:
        monitor._dashboard.feed = feed
        with monitor.listed(home, "5key"):
            await Demo._show_last_round(SimpleNamespace(home=home), LAST)
            assert feed.judged == LAST
