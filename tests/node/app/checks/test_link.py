import asyncio
from types import SimpleNamespace

import pytest

from node.app.checks.findings import Level
from node.app.checks.link import check_link, measure_link
from protocol.base.errors import UnavailableError
from tests.simulation.virtual import VirtualLoop

NEED = 20_000_000


class DistantHub:
    def __init__(self, down, up):
        self.down, self.up = down, up

    async def resolve(self, repo):
        return "commit"

    async def files(self, repo, commit):
        return {"config.json": 900, "model.safetensors": 4 * 10**9}

    async def read_range(self, repo, commit, path, span):
        assert path == "model.safetensors"
        await asyncio.sleep(0.2 + 8 * len(span) / self.down)

    async def upload(self, repo, files):
        await asyncio.sleep(0.6 + sum(8 * file.stat().st_size for file in files.values()) / self.up)


def measure(folder, down, up, own_repo="me/mine"):
    loop, run = VirtualLoop(0), SimpleNamespace(repo="owner/run")
    try:
        return loop.run_until_complete(
            measure_link(DistantHub(down, up), run, own_repo, folder, NEED)
        )
    finally:
        loop.close()


@pytest.mark.parametrize(
    ("down", "up", "level"),
    [(1e9, 1e9, Level.OK), (30e6, 30e6, Level.OK), (1e9, 8e6, Level.WARN), (8e6, 1e9, Level.WARN)],
)
def test_a_link_is_never_overrated_and_the_hubs_delay_fails_no_good_one(tmp_path, down, up, level):
    link = measure(tmp_path, down, up)
    assert link.down <= down
    assert link.up <= up
    finding = check_link(link, NEED)
    assert finding.level is level
    assert "a round needs 20.0 Mbit/s each way" in finding.text


def test_without_a_repo_the_uplink_is_said_to_be_unmeasured(tmp_path):
    finding = check_link(measure(tmp_path, 1e9, 1, None), NEED)
    assert "up not measured" in finding.text


def test_a_dead_link_is_given_up(tmp_path):
    with pytest.raises(UnavailableError, match="took over 30 s"):
        measure(tmp_path, 100, 100)
