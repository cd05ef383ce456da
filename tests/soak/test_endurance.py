"""Two hundred rounds, in which nothing may grow but what the Hub keeps by design."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import pytest

from node.system.home import Home
from protocol.state import archive
from tests.rig.checks import conclude
from tests.rig.runs import Plan
from tests.rig.swarm import Swarm

pytestmark = pytest.mark.soak

ROUNDS, WINDOW = 200, 40
"""The second window of rounds is compared with the last; the first is for warming up."""
MAX_COMMITS = 8
PLAN = Plan(
    block_seconds=0.1,
    blocks_per_round=80,
    announce=10,
    collect=20,
    reduce=30,
    slot=64,
    changes={"publish": {"eval_pages": 1, "keep_rounds": 4, "max_commits": MAX_COMMITS}},
)
ALLOWED = {"memory": 8 * 2**20, "descriptors": 3, "threads": 3, "disk": 128 * 2**10}
"""The disk's share is for the journal, which grows until it holds 128 rounds."""


def size_of(folder):
    total = 0
    for parent, _, names in os.walk(folder):  # unlike rglob, it passes over what has just gone
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total


def measure(swarm):
    for node in (swarm.devnet, *swarm.nodes.values()):
        main = psutil.Process(node.process.pid)
        for name, process in (
            (node.name, main),
            *((f"{node.name} p2pd", p) for p in main.children()),
        ):
            yield name, "memory", process.memory_info().rss
            yield name, "descriptors", process.num_fds()
            yield name, "threads", process.num_threads()
    for node in swarm.nodes.values():
        yield node.name, "disk", size_of(Home(node.home).node(node.hotkey))
    hub = size_of(Home(swarm.home).devnet / "hub")
    yield "hub", "history", hub
    yield "devnet", "disk", size_of(Home(swarm.home).devnet) - hub


def kept_by_design(swarm, number):
    """What a round adds to the Hub until `hub_rounds` have passed: its seal, its verdicts in two
    repos, and in every commit that is kept, their three entries and a line of the training log."""
    outside, repo = swarm.outside, swarm.run.repo
    seal, report = (
        len(outside.file(repo, archive.round_path(number, name)))
        for name in (archive.SEAL, archive.REPORT)
    )
    line = len(outside.file(repo, "trainer_state.json")) / number
    return seal + 2 * report + (MAX_COMMITS + 1) * (3 * 200 + line)


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("swarm"), PLAN) as swarm:
        swarm.start_devnet()
        swarm.start(swarm.add("first", "validator"), swarm.add("open"))
        swarm.start(swarm.add("closed", "miner", "--no-inbound"))
        yield swarm


@pytest.fixture(scope="module")
def series(swarm):
    """Plays the rounds, and measures after each."""
    series = defaultdict(list)
    for _ in range(ROUNDS):
        swarm.settle(swarm.next_round())
        swarm.recover()
        for name, what, amount in measure(swarm):
            series[name, what].append(amount)
    return series


def test_memory_descriptors_threads_and_disk_stay_flat(swarm, series):
    slope = kept_by_design(swarm, swarm.outside.index().judged)
    allowed, grown = ALLOWED | {"history": slope * (ROUNDS - 2 * WINDOW)}, []

    print(f"\nthe Hub may grow by {slope:,.0f} bytes a round")
    for (name, what), amounts in series.items():
        early, late = median(amounts[WINDOW : 2 * WINDOW]), median(amounts[-WINDOW:])
        print(f"{name:12} {what:12} {early:14,.0f} {late:14,.0f} {late - early:+12,.0f}")
        grown += [(name, what)] if late - early > allowed[what] else []
    assert not grown


def test_every_round_has_one_seal_and_blames_nobody(swarm, series):
    conclude(swarm, swarm.run.round(swarm.outside.head.round))

    assert len(swarm.seals) > ROUNDS
