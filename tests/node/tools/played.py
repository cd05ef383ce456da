"""One short run, played once by the real loops, of which each test gets a copy to tamper with."""

import copy
import functools

import pytest

from node.devnet.misbehaving.miners import NotANumber
from node.monitor.observer import observe
from node.stores.ledger import Ledger
from protocol.messages import sign
from protocol.state.archive import REPORT, round_path
from tests.simulation.services import SimChain, SimHub
from tests.simulation.short_rounds import on_a_budget, simulate_short
from tests.simulation.world import build_miner, simulate

LAST, SKIPPED = 5, 3
PUBLISH = {"eval_pages": 1, "keep_rounds": 4, "checkpoint_every": 2, "keep_contributions": 2}


@functools.cache
def _play():
    async def story(world):
        world.add("nan", functools.partial(build_miner, contributor=NotANumber))
        await world.reach(world.ledger.head)
        world.start_all()
        world.add("absent")
        await world.finish_round(SKIPPED - 1)
        for node in world.validators:
            node.freeze()
        await world.reach(world.run.round(SKIPPED).end)
        for node in world.validators:
            node.thaw()
        await world.finish_round(LAST)
        return world

    return simulate(story, miners=2, spec={"publish": PUBLISH})


@functools.cache
def _play_on_a_budget():
    async def story(world):
        world.start_all()
        await world.finish_round(10)
        return world

    return simulate_short(story, miners=2, validators=1, spec=on_a_budget(8e6))


class Played:
    def __init__(self, play=_play):
        self.world = world = copy.copy(play())
        world.repos, world.ledger = copy.deepcopy(world.repos), Ledger.load(world.ledger.dump())
        self.run, self.nodes = world.run, world.nodes
        self.repo = world.repos[world.run.repo]

    @property
    def newest(self):
        """The files of the run's newest commit."""
        return self.repo.commits[self.repo.head]

    def tagged(self, round):
        return self.repo.commits[self.repo.tags[f"sim.{round}.0"]]

    def squash(self):
        self.repo.commits, self.repo.tags = {self.repo.head: self.newest}, {}

    def republish(self, report, signer, **changes):
        node = self.nodes[signer]
        changed = report.model_copy(update={"hotkey": node.address, **changes})
        self.newest[round_path(changed.round, REPORT)] = sign(changed, node.hotkey).blob

    async def observer(self, hub=None):
        chain = SimChain(self.world, self.nodes["m0"])
        return await observe(self.run, hub or SimHub(self.world, None), chain)


@pytest.fixture
def played():
    return Played()


@pytest.fixture
def sampled():
    """Ten rounds, of which the Hub has one in every four, and of that one part."""
    return Played(_play_on_a_budget)
