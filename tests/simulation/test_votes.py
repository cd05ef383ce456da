"""A lying coordinator has the first slot. Two others outvote it; a lone one is refused."""

import re
from functools import partial

import pytest

from node.devnet.demo import peers
from node.devnet.misbehaving.liars import LIARS
from node.devnet.misbehaving.miners import KINDS
from node.miner.loop import Miner
from protocol.base.reasons import Code
from protocol.commitments import Commitment
from protocol.swarm.requests import Kind
from tests.simulation import invariants
from tests.simulation.chaos import Fault, Storm
from tests.simulation.test_amendments import amend_as_owner, roll_back
from tests.simulation.world import build_miner, simulate

THREE = {"validators": 3, "coordinators": 3, "miners": 3}


def sealer(world, round):
    return (seal := world.seal(round)) and world.by_address[seal.hotkey].name


def victim_of(world):
    return min(world.miners, key=lambda node: node.address)


def test_the_demo_offers_every_liar():
    assert sorted(peers.LIARS) == sorted(LIARS)


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("false-pay", "tokens, and the seal says"),
        ("false-piece", "another state than it names"),
        ("false-state", "another state than it names"),
        ("false-block", "is dated block 1000"),
        ("ghost-anchor", "no majority had voted for"),
        ("false-head", "never anchored"),
        ("censor", "plainly false"),
    ],
)
def test_a_liar_is_outvoted_and_named_and_the_next_slot_merges_everybody(kind, why):
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        assert sealer(world, 1) == "v1"
        assert world.seal(1).members == {node.address for node in world.miners}
        newcomer = world.add("newcomer")
        await world.reach(world.ledger.head)
        newcomer.start()
        await world.finish_round(2)
        invariants.check_safety(world)
        invariants.check_nobody_honest_is_caught(world)
        assert newcomer.peer.view.head.round == 2
        for judge in world.honest_validators:
            verdicts = [world.verdicts(round, judge)["v0"] for round in (1, 2)]
            [caught] = [each for each in verdicts if each.code == Code.OUTVOTED]
            assert re.search(why, caught.reason)

    simulate(story, liars={0: kind}, **THREE)


def test_a_miner_that_is_left_out_is_paid_by_the_voters():
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        victim = victim_of(world)
        assert sealer(world, 1) == "v0" and victim.address not in world.seal(1).members
        for judge in world.honest_validators:
            report, verdict = world.report(1, judge), world.verdicts(1, judge)[victim.name]
            assert (verdict.code, verdict.merged) == (Code.LEFT_OUT, False)
            assert report.shares[victim.uid] > 0.3

    simulate(story, liars={0: "omit"}, **THREE)


def test_a_true_rejection_is_voted_for_and_not_paid():
    async def story(world):
        cheater = world.miners[0]
        cheater.build = partial(build_miner, contributor=KINDS["nan"][1])
        world.start_all()
        await world.finish_round(1)
        assert sealer(world, 1) == "v0"
        for judge in world.validators:
            assert world.verdicts(1, judge)["m0"].rejected
            assert cheater.uid not in world.report(1, judge).shares

    simulate(story, **THREE)


class TwoFaced(Miner):
    """Shows the voters that it works, and keeps that or its manifest from the first coordinator."""

    hidden = Kind.RECORD

    async def start(self):
        peer, ask = self.peer, self.peer.rpc.ask

        async def asking(hotkey, request, limit):
            if (hotkey, request.kind) == (peer.run.spec.coordinators[0], self.hidden):
                if self.hidden is Kind.ANNOUNCE:
                    return b""
                request = request._replace(wait=False)
            return await ask(hotkey, request, limit)

        peer.rpc.ask = asking
        await super().start()

    async def _put_in_dht(self, round, manifest):
        pass


@pytest.mark.parametrize("hidden", [Kind.RECORD, Kind.ANNOUNCE])
def test_a_miner_cannot_get_an_honest_coordinator_outvoted(hidden):
    async def story(world):
        miner = type("TwoFaced", (TwoFaced,), {"hidden": hidden})
        world.miners[0].build = partial(build_miner, miner=miner)
        world.start_all()
        await world.finish_round(1)
        assert sealer(world, 1) == "v0" and world.miners[0].address not in world.seal(1).members
        invariants.check_nobody_honest_is_caught(world)

    simulate(story, **THREE)


def test_an_anchor_that_is_taken_back_counts_for_a_voter_that_missed_its_block():
    async def story(world):
        storm, voter = Storm(world), world.validators[1]
        storm.schedule(Fault("chain down", "v1", 1, "has voted", 10))
        world.when(world.validators[0], 1, "anchoring", partial(world.event, voter, "has voted"))
        world.start_all()
        await world.finish_round(1)
        liar = world.ledger.commitments(world.block)[world.validators[0].address]
        assert Commitment.parse(liar.data, world.run).anchor is None
        assert storm.spells and sealer(world, 1) == "v0" and ("v1", 1) not in world.signed
        await world.finish_round(2)
        invariants.check_safety(world)

    simulate(story, liars={0: "erased-anchor"}, **THREE)


def test_with_no_majority_nothing_is_sealed_and_no_work_is_lost():
    async def story(world):
        world.start_all()
        for voter in world.validators[1:]:
            voter.kill()
        await world.finish_round(1)
        assert world.signed["v0", 1] and world.seal(1) is None
        world.validators[2].start()
        await world.finish_round(3)
        steps = sum(each.tokens for n in (2, 3) if world.seal(n) for each in world.seal(n).roster)
        assert steps >= 3 * 3 * 2 * world.run.spec.inner.page_tokens

    simulate(story, **THREE)


def test_a_false_vote_is_not_counted():
    async def story(world):
        async def forge(caller, request):
            return bytes(64)

        world.start_all()
        await world.reach(world.run.start_block + 5)
        world.validators[1].peer.rpc.on(Kind.VOTE, forge)
        await world.finish_round(1)
        assert sealer(world, 1) == "v0"

    simulate(story, **THREE)


@pytest.mark.parametrize("kind", ["false-pay", "false-block", "false-state"])
def test_a_lone_coordinators_invalid_seal_is_applied_and_paid_by_nobody(kind, caplog):
    async def story(world):
        world.start_all()
        await world.finish_round(2)
        assert invariants.chain_head(world).round == 1
        assert {anchor.round for _, anchor, _ in world.applied} == {0}
        assert not world.ledger.weights()

    simulate(story, liars={0: kind}, coordinators=1, miners=2)
    assert "we will not apply round 1's seal" in caplog.text


def test_a_lone_coordinators_ghost_anchor_is_mended_by_a_rollback():
    async def story(world):
        honest = world.validators[1]
        world.start_all()
        await world.finish_round(1)
        assert honest.peer.view.head.round == 1
        rollback = await roll_back(world, 0)
        await amend_as_owner(world, from_round=4, rollback=rollback, coordinators=(honest.address,))
        await world.finish_round(5)
        assert sealer(world, 5) == "v1" and len(world.seal(5).roster) == 2

    simulate(story, liars={0: "ghost-anchor"}, coordinators=1, miners=2)
