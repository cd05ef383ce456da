"""The all-reduce against a reference that shares no code with it."""

import json
import struct

import pytest
import safetensors.torch
import torch

from node.miner.inner_loop import chain_pages
from node.owner.launching.corpus import open_folder
from tests.node.owner.recipes.families import FAMILIES
from tests.simulation import invariants
from tests.simulation.world import simulate

PART_HEADER = 94


def decode(payload):
    """The dense format of docs/codecs.md."""
    _, _, bits, count = struct.unpack_from("<BBHI", payload)
    blocks, top = -(-count // 256), 2**bits - 1
    scales = torch.frombuffer(bytearray(payload[8 : 8 + 2 * blocks]), dtype=torch.bfloat16)
    packed = int.from_bytes(payload[8 + 2 * blocks :], "little")
    codes = torch.tensor([packed >> (bits * n) & top for n in range(256 * blocks)])
    levels = ((2 * codes - top) / top).view(blocks, 256)
    return (levels * scales.float()[:, None]).flatten()[:count]


def at_four_bits(values):
    """Sixteen even levels up to each block's largest magnitude, rounded up to a bfloat16."""
    blocks = torch.nn.functional.pad(values, (0, -len(values) % 256)).view(-1, 256)
    largest = blocks.abs().amax(1, keepdim=True)
    scales = ((largest.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    codes = (blocks * (torch.tensor(7.5) / scales).nan_to_num(posinf=0) + 8).floor().clamp(0, 15)
    return ((2 * codes - 15) / 15 * scales).flatten()[: len(values)]


def published_weights(world, round):
    repo = world.repos[world.run.repo]
    tensors = safetensors.torch.load(repo.commits[repo.tags[f"sim.{round}.0"]]["model.safetensors"])
    return [tensors[name].flatten() for name in sorted(tensors)]


def test_plain_torch_gives_the_same_global_weights():
    async def story(world):
        world.start_all()
        await world.finish_round(3)
        tensors, config = published_weights(world, 0), world.run.spec.update
        weights = torch.cat(tensors)
        momentum = torch.zeros_like(weights)
        for round in (1, 2, 3):
            seal = world.seal(round)
            caps = torch.tensor(seal.caps).repeat_interleave(torch.tensor(list(map(len, tensors))))
            total = torch.zeros_like(weights)
            for member in seal.roster:
                parts = json.loads(world.blobs[member.manifest.digest])["message"]["parts"]
                values = torch.cat([decode(world.blobs[p["digest"]][PART_HEADER:]) for p in parts])
                total += (values * member.clip).clamp(-caps, caps) * member.weight
            result = at_four_bits(total * (1 / sum(member.weight for member in seal.roster)))
            momentum = momentum * config.outer_momentum + result
            weights = weights - (result + momentum * config.outer_momentum) * config.outer_rate
            assert len(seal.roster) == 4
            assert result.abs().mean() > 1e-4
            torch.testing.assert_close(
                torch.cat(published_weights(world, round)), weights, rtol=0, atol=1e-7
            )
        for node in world.miners:
            torch.testing.assert_close(
                node.role.contributor.feedback.ref, weights, rtol=0, atol=1e-7
            )

    simulate(story, spec={"publish": {"eval_pages": 0}})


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


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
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
