import re

import pytest

from node.monitor.advice import advice_for
from node.monitor.feed import Feed
from node.monitor.guests import read_guests
from node.monitor.views import guests_view, rounds_view
from node.system.backend import PRIVATE_NETWORK
from protocol.base.reasons import Code
from protocol.messages import Amendment
from tests.node.tools.played import LAST, SKIPPED
from validator.publishing.totals import TOTALS


def listed(played):
    """ada and grace train, mallory fails, alan joined and runs nothing, and linus never came."""
    nodes = {"ada": "m0", "grace": "m1", "mallory": "stale", "alan": "absent"}
    joined = [(name, "joined", played.nodes[node].address) for name, node in nodes.items()]
    return [
        {"name": name, "role": "miner", "state": state, "hotkey": hotkey}
        for name, state, hotkey in (*joined, ("linus", "invited", None))
    ]


async def test_a_share_is_of_all_the_tokens_that_the_run_has_merged(played):
    reports = [played.world.report(n) for n in range(1, LAST + 1) if n != SKIPPED]
    verdicts = [verdict for report in reports for verdict in report.verdicts]
    rows = await read_guests(listed(played), (await played.observer()).archive)
    for row in rows[:4]:
        assert row.tokens == sum(each.tokens for each in verdicts if each.hotkey == row.hotkey)
        assert row.share == pytest.approx(row.tokens / sum(each.tokens for each in verdicts))
    assert [(row.name, row.verdict, bool(row.tokens)) for row in rows] == [
        ("ada", "SUCCESS", True),
        ("grace", "SUCCESS", True),
        ("mallory", "FAIL", False),
        ("alan", "NOT_ALIVE", False),
        ("linus", None, False),
    ]
    assert rows[-1].share is rows[-1].uid is None


async def test_guests_are_named_before_any_round_and_with_damaged_totals(played):
    archive = (await played.observer()).archive
    played.newest[TOTALS] = b'{"tokens": {"x": -1}}'
    assert {row.share for row in await read_guests(listed(played), archive)} == {None}
    played.repo.head = played.repo.tags["sim.0.0"]
    rows = await read_guests(listed(played), archive)
    assert [(row.tokens, row.share, row.verdict) for row in rows] == [(0, None, None)] * 5


async def hosts_view(played, live=None):
    played.run.network = PRIVATE_NETWORK
    feed = Feed(await played.observer(), reads_chain=False)
    await feed.refresh()
    return feed, {each["name"]: each for each in guests_view(listed(played), feed, live)}


async def test_a_hosts_api_says_who_trains_who_is_away_and_who_has_not_joined(played):
    feed, guests = await hosts_view(played, {played.nodes["m0"].address: "training"})
    assert {name: (each["state"], each["activity"]) for name, each in guests.items()} == {
        "ada": ("joined", "training"),
        "grace": ("joined", "away"),
        "mallory": ("joined", "starting"),
        "alan": ("joined", "not started"),
        "linus": ("invited", None),
    }
    assert guests["ada"]["share"] + guests["grace"]["share"] == pytest.approx(1)
    by_uid = {each["uid"]: each["share"] for each in rounds_view(feed)["peers"]}
    assert by_uid[guests["ada"]["uid"]] == guests["ada"]["share"]


async def test_nobody_is_training_once_the_run_has_ended(played):
    feed, guests = await hosts_view(played)
    assert guests["ada"]["activity"] == guests["grace"]["activity"] == "training"
    played.run.amendments = [Amendment(from_round=1, rounds=1)]
    assert {each["activity"] for each in guests_view(listed(played), feed, None)} == {None}


async def test_a_private_run_is_advised_of_no_wallet_repo_or_chain(played):
    verdict = played.world.verdicts(LAST)["stale"]
    for code in set(Code) - {Code.OWNER}:
        advice = advice_for(verdict.model_copy(update={"code": code}), private=True)
        assert not re.search("wallet|--repo|--network|chain|subnet|Hub", advice)
