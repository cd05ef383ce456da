import pytest

from node.monitor.guests import read_guests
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
