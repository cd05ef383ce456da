"""The demo's cheating peers, in the real loops. Whether cheating pays is the benchmark's matter."""

import torch

from node.devnet.misbehaving.cheating import Shirker, cheater_for
from node.devnet.misbehaving.cheats import CHEATS, decode
from node.miner.loop import Miner
from protocol.messages.reduction import payload_of
from protocol.training.data.pages import PageStream
from protocol.training.trainer import Trainer
from tests.simulation.world import LOCAL, SimTrainingThread, simulate


def add(world, kind, name=None):
    def build(process, shards):
        peer = process.peer
        pages = PageStream(shards.corpus, CHEATS[kind].pages_of(peer.me), ahead=0)
        inner_loop = Shirker(Trainer(peer.config, peer.run.spec.inner, LOCAL), pages)
        thread = SimTrainingThread(process)
        return Miner(
            peer, cheater_for(kind, name or kind, world.folder, peer, inner_loop, thread), shards
        )

    return world.add(name or kind, build)


async def start(world):
    """Once the late registrations are final."""
    await world.reach(world.ledger.head)
    world.start_all()


def sent(node):
    manifest, peer = node.role.contributor.pending.message, node.peer
    parts = range(peer.rule.layout.parts)
    return decode(peer.rule, [payload_of(manifest, index, peer.store.get) for index in parts])


def cosine(one, other):
    return float(torch.cosine_similarity(one, other, dim=0))


def test_every_kind_delivers_a_contribution_in_good_order():
    async def story(world):
        nodes = {kind: add(world, kind) for kind in CHEATS}
        add(world, "twin", "twin-sibling")
        await start(world)
        await world.finish_round(2)
        verdicts = world.verdicts(2)
        missing = [
            kind for kind in CHEATS if not (verdicts[kind].merged or verdicts[kind].rejected)
        ]
        assert not {kind: verdicts[kind].reason for kind in missing}
        assert verdicts["zero"].rejected
        assert verdicts["m0"].merged
        assert nodes["noise"].steps == 0
        assert world.verdicts(1)["lazy"].tokens == 10 * world.verdicts(1)["m0"].tokens

    simulate(story, validators=1, miners=1)


def test_a_copier_gets_its_loot_from_the_hub_and_a_twin_from_its_sibling():
    async def story(world):
        copier, twin = add(world, "copy"), add(world, "twin")
        sibling, updates = add(world, "twin", "twin-sibling"), {}
        victims = (*world.miners, twin, sibling)
        for round in (1, 2):
            for node in (*victims, copier):
                world.when(
                    node, round, "seal", lambda n=node, r=round: updates.update({(n, r): sent(n)})
                )
        await start(world)
        await world.finish_round(2)
        assert max(cosine(updates[copier, 2], updates[each, 1]) for each in victims) > 0.7
        assert cosine(updates[twin, 2], updates[sibling, 2]) > 0.7

    simulate(story, validators=1, miners=1)


def test_validators_put_the_same_questions_and_new_ones_in_each_round():
    async def story(world):
        world.start_all()
        await world.finish_round(3)
        first, second = (
            [report.message.audits for report in each.role.records.reports]
            for each in world.validators
        )
        assert first == second
        assert len({audits[0].gain for audits in first}) == 3

    simulate(story, validators=2, miners=4)
