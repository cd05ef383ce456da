"""One short run, played once by the real loops, of which each test gets a copy to tamper with."""

import copy
import functools

import pytest

from node.miner.contributor import Contributor
from node.monitor.observer import observe
from node.stores.ledger import Ledger
from protocol.messages import sign
from protocol.state.archive import REPORT, round_path
from tests.simulation.services import SimChain, SimHub
from tests.simulation.world import build_miner, simulate

LAST, SKIPPED = 5, 3
PUBLISH = {"eval_pages": 1, "keep_rounds": 4, "checkpoint_every": 2}


class Stale(Contributor):
    def describe(self, *arguments):
        return super().describe(*arguments).model_copy(update={"base": "0" * 64})


@functools.cache
def _play():
    async def story(world):
        world.add("stale", functools.partial(build_miner, contributor=Stale))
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


class Played:
    def __init__(self):
        self.world = world = copy.copy(_play())
        world.repos, world.ledger = copy.deepcopy(world.repos), Ledger.load(world.ledger.dump())
        self.run, self.nodes = copy.copy(world.run), world.nodes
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
