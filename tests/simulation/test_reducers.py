"""A reducer that lies, withholds or equivocates costs only itself."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from node.devnet.demo import peers
from node.devnet.misbehaving.reducers import REDUCERS
from node.miner.loop import Miner
from protocol.base.reasons import Code
from protocol.swarm.requests import Kind, Request
from protocol.sync.sync import Progress, parts_of
from tests.simulation import invariants
from tests.simulation.world import BLOCK_SECONDS, build_miner, simulate

BUSY = {"validators": 1, "step_blocks": 4}


def ended(world):
    """The sealed entries that end a sync, as the first validator has them."""
    log = world.validators[0].peer.log
    return [entry for each in log.sealed for entry in each if entry.record.message.done]


def share_of_turns(world, node):
    """Of the last round's syncs, those in which it was given a part."""
    log, layout = world.validators[0].peer.log, world.witness.rule.layout
    plans = [(e.record.message.done, e.roster) for e in log.sealed[-1] if e.roster]
    turns = [node.address in {e.reducer for e in parts_of(*each, layout)} for each in plans]
    return sum(turns) / len(turns)


def play(kind, rounds, check, **options):
    async def story(world):
        world.start_all()
        await world.finish_round(rounds)
        invariants.check_safety(world)
        for round in range(1, rounds + 1):
            statuses = world.statuses(round)
            assert {statuses[node.name] for node in world.miners[1:]} == {"SUCCESS"}
        assert not world.witness.resets
        check(world, world.miners[0], [world.verdicts(n + 1)["m0"] for n in range(rounds)])

    simulate(story, reducers={0: kind}, **BUSY | options)


def test_the_demo_offers_every_lying_reducer():
    assert sorted(peers.REDUCERS) == sorted(REDUCERS)


@pytest.mark.parametrize(
    ("kind", "why"), [("false-sum", "not its inputs' sum"), ("two-sums", "signed two results")]
)
def test_a_signed_lie_fails_its_reducer_which_gets_no_more_parts(kind, why):
    def check(world, liar, verdicts):
        assert any(each.code == Code.FALSE_SUM and why in each.reason for each in verdicts)
        assert share_of_turns(world, liar) == 0

    play(kind, 2 if kind == "two-sums" else 3, check)


def test_a_result_beyond_the_public_bound_is_never_applied():
    def check(world, liar, verdicts):
        assert any(each.payload for each in signed_by(world, liar))
        moved = (each for e in ended(world) for each in e.outcomes if each.members)
        assert liar.address not in {each.reducer for each in moved}

    play("long-sum", 1, check)


def signed_by(world, node):
    parts = invariants.parts_by_plan(world)
    results = world.witness.results.items()
    return [e for (plan, i), es in results if parts[plan][i].reducer == node.address for e in es]


@pytest.mark.parametrize("kind", ["withhold", "serve-validators", "own-sum"])
def test_a_reducer_that_serves_the_others_badly_gets_ever_fewer_parts(kind):
    def check(world, liar, verdicts):
        liars, *others = (share_of_turns(world, node) for node in world.miners)
        # A member that the liar has made late sits out a few syncs too.
        assert liars < 0.35 and min(others) >= 0.75, (liars, others)

    play(kind, 2, check)


def test_a_reducer_that_shows_no_inputs_fails():
    def check(world, liar, verdicts):
        assert any("did not show what it had added up" in each.reason for each in verdicts)

    play("hide-inputs", 2, check, miners=2)


@pytest.mark.parametrize("has_proof", [False, True])
def test_one_members_false_complaints_cost_no_reducer_anything(has_proof):
    async def story(world):
        slanderer, validator = world.miners[0], world.validators[0]
        sent = []

        def slander(sync, named):
            for part in named:
                request = Request(Kind.COMPLAINT, sync.plan.id, part, wait=has_proof)
                asking = slanderer.peer.rpc.ask(validator.address, request, 0)
                sent.append(asyncio.gather(asking, return_exceptions=True))

        world.start_all()
        await world.reach(world.run.start_block)
        slanderer.peer.follower.on_applied = slander
        await world.finish_round(1)
        assert len(sent) > 15
        assert set(world.statuses(1).values()) == {"SUCCESS"}
        assert all(share_of_turns(world, node) > 0.8 for node in world.miners)

    simulate(story, miners=3, **BUSY)


class Hasty(Miner):
    """Answers each sync at once, long before the others have taken their step."""

    steps = 0

    async def start(self):
        async def progress(fragment):
            values = torch.full([self.peer.rule.layout.fragments[fragment].size], 1e-4)
            return Progress(values if self.steps else None, self.steps, 0)

        await super().start()
        self.peer.follower.source = SimpleNamespace(has_work=True, progress=progress)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_quick_pass_or_input_makes_no_reducer_close_with_a_minority(steps):
    async def story(world):
        hasty = world.miners[0]
        hasty.build = partial(build_miner, miner=type("Hasty", (Hasty,), {"steps": steps}))
        world.start_all()
        await world.reach(world.run.start_block + 12)  # by now each has the others' addresses
        early = {plan.id for e in world.witness.records.values() for plan in e.message.open}
        await world.finish_round(1)
        plans = (plan for e in world.witness.records.values() for plan in e.message.open)
        full = {plan.id for plan in plans if plan.expected == "f"} - early
        witness, parts, sizes = world.witness, invariants.parts_by_plan(world), []
        for (plan, index), [result] in witness.results.items():
            sent = [
                e for node in world.miners[1:] for e in witness.contributions[plan, index, node]
            ]
            values = (
                witness.rule.decode(parts[plan][index].span, e.payload) for e in sent if e.steps
            )
            # A part may hold only the rows of tokens that nobody has read.
            if plan in full and all(each.any() for each in values):
                assert witness.contributions[plan, index, hasty]
                sizes.append(len(result.members))
        assert len(sizes) > 5 and min(sizes) >= 2, sizes

    simulate(story, validators=1, step_blocks=8)  # twice `deadlines.collect`


def test_a_reducer_that_restarts_within_a_sync_signs_no_second_result():
    async def story(world):
        coordinator, reducer = world.validators[0], world.miners[0]

        def restart():
            coordinator.role.steps.sequencer._yields_until = world.now + 30 * BLOCK_SECONDS
            reducer.kill()
            reducer.start()

        world.when(reducer, 0, "reducing", restart)
        world.start_all()
        await world.finish_round(1)
        sent = world.witness.contributions
        assert any(len(each) == 2 for (_, _, node), each in sent.items() if node is reducer)
        invariants.check_safety(world)

    simulate(story, miners=3, validators=1, step_blocks=10)
