"""What a launch checks of the Hub, and when its run starts."""

import pytest

from node.owner.launching.launch import launch, revise
from protocol.base.errors import OperatorError
from tests.simulation.services import SimChain, SimHub
from tests.simulation.world import BLOCK_SECONDS, simulate


def launch_another(hub_bytes_a_second=1e9, **changes):
    async def story(world):
        node = world.validators[0]
        node.hub_bytes_a_second = hub_bytes_a_second
        spec = revise(world.run.spec, start_block=None, data={}, **changes)
        scratch, hub, chain = world.folder / "again", SimHub(world, node), SimChain(world, node)
        run = await launch(spec, world.data, world.owner, hub, chain, scratch, lead=5)
        return run.start_block - world.block, world.now / BLOCK_SECONDS

    return simulate(story, miners=0)


def test_the_lead_counts_from_when_round_0_has_been_uploaded():
    lead, blocks_taken = launch_another(hub_bytes_a_second=200, repo="owner/slow")
    assert blocks_taken > 40 and lead >= 0


def test_several_coordinators_need_an_organizations_repo():
    with pytest.raises(OperatorError, match="create an organization"):
        launch_another(repo="sim/personal")


def test_a_corpus_with_more_shards_than_a_folder_holds_is_refused(monkeypatch):
    monkeypatch.setattr("node.owner.launching.run_repo.FILES_A_FOLDER", 10)
    with pytest.raises(OperatorError, match="larger --shard-tokens"):
        simulate(None, shard_tokens=400)
