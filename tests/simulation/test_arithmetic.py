"""What a swarm computes, against plain torch."""

import json
from itertools import cycle
from unittest import mock

import pytest
import safetensors.torch
import torch

from node.miner.inner_loop import chain_pages
from node.owner.launching.corpus import open_folder
from protocol.sync.sync import Sync
from tests.node.owner.recipes.families import FAMILIES
from tests.simulation import invariants
from tests.simulation.virtual import PROCESS
from tests.simulation.world import simulate


def published_weights(world, round):
    repo = world.repos[world.run.repo]
    tensors = safetensors.torch.load(repo.commits[repo.tags[f"sim.{round}.0"]]["model.safetensors"])
    return [tensors[name].flatten() for name in sorted(tensors)]


def test_plain_torch_gives_the_same_global_weights():
    """At 16 bits, so that the reference needs no codec. Reducers may clip and lengthen a little."""

    async def story(world):
        cuts, sign = {}, Sync.sign

        def noting(sync, progress):
            if progress.values is not None:  # Its memory is used again.
                cuts[sync.plan.id, PROCESS.get().node.address] = progress.values.clone()
            return sign(sync, progress)

        with mock.patch.object(Sync, "sign", noting):
            world.start_all()
            await world.finish_round(2)
        start, config = torch.cat(published_weights(world, 0)), world.run.spec.update
        weights, momentum = start.clone(), torch.zeros_like(start)
        log, fragments = world.miners[0].peer.log, world.miners[0].peer.rule.layout.fragments
        for entry in (each for round in log.sealed for each in round if each.members()):
            plan, at = entry.record.message.done.id, fragments[entry.fragment].slice
            mean = torch.stack([cuts[plan, each] for each in entry.members()]).mean(0)
            momentum[at] = momentum[at] * config.outer_momentum + mean
            weights[at] -= (mean + momentum[at] * config.outer_momentum) * config.outer_rate
        found = torch.cat(published_weights(world, 2))
        assert (weights - start).abs().mean() > 1e-4
        assert (found - weights).norm() < 0.02 * (weights - start).norm()

    update = {"fragments": 2, "bits": 16, "result_bits": 16, "result_norm": 0, "outer_rate": 0.7}
    simulate(story, validators=1, miners=2, spec={"update": update}, step_blocks=5)


def test_a_miners_published_config_names_the_very_batches_that_it_trained_on():
    async def story(world):
        miner, trained = world.miners[0], []
        world.start_all()
        await world.reach(world.run.start_block - 2)
        trainer = miner.role.contributor.inner_loop.trainer
        step = trainer.step
        trainer.step = lambda page, *more: trained.append(page) or step(page, *more)
        await world.reach(world.run.boundary(1) + 2)
        repo = world.repos["sim/m0"]
        config = json.loads(repo.commits[repo.head]["config.json"])
        [block], [count] = config["block_list"], config["page_counts"]
        assert (config["inner_step"], config["last_allreduce_block"]) == (
            count,
            world.run.start_block,
        )
        assert list(repo.tags) == [f"sim.0.{count}"]
        corpus, digest = open_folder(world.run.spec, world.data), ""
        block_hash, [rows] = world.ledger.block_hash(block), config["swarm_miner"]["rows"]
        for counter, page in enumerate(trained[:count]):
            assert torch.equal(corpus.page(miner.address, block, block_hash, counter, rows), page)
            digest = chain_pages(digest, page)
        assert count > 1
        assert config["swarm_miner"]["page_digests"] == [digest]

    simulate(story, miners=1, validators=1)


@pytest.mark.parametrize(
    ("family", "optimizer"),
    [*((each, "kron") for each in FAMILIES), *zip(FAMILIES, cycle(["muon", "adamw"]))],
)
def test_every_family_trains_in_a_swarm(family, optimizer):
    async def story(world):
        world.start_all()
        await world.finish_round(2)
        invariants.check_safety(world)
        invariants.check_recovery(world, 2)
        assert world.report(2).held_out.loss < world.report(1).held_out.loss

    inner = {"optimizer": optimizer, "batch_size": 8, "sequence_length": 16, "learning_rate": 0.003}
    spec = {"model": FAMILIES[family], "inner": inner, "publish": {"eval_pages": 2}}
    simulate(story, miners=2, validators=1, spec=spec)
