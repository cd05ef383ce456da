"""Whatever happens to a coordinator, a round has at most one seal, and costs no miner anything."""

import asyncio
from itertools import product

import pytest

from tests.simulation import invariants
from tests.simulation.chaos import Fault, Storm
from tests.simulation.world import SPEC, simulate
from validator.auditing.sums import SumChecker
from validator.measuring.worker import ModelWorker


def run_with(faults, rounds, check, **options):
    async def story(world):
        storm = Storm(world)
        for fault in faults:
            storm.schedule(fault)
        world.start_all()
        await world.finish_round(rounds)
        assert storm.spells or not faults
        invariants.check_safety(world)
        check(world)

    simulate(story, **{"miners": 3} | options)


def sealer(world, round):
    seal = world.seal(round)
    return seal and world.by_address[seal.hotkey].name


def miners_statuses(world, round, validator=None):
    return {world.statuses(round, validator)[node.name] for node in world.miners}


@pytest.mark.parametrize("kind", ["kill", "freeze"])
@pytest.mark.parametrize("step", ["manifests", "merge", "close", "offering"])
def test_the_next_validator_takes_over(kind, step):
    def check(world):
        assert sealer(world, 1) == "v1"
        assert miners_statuses(world, 1) == {"SUCCESS"}

    run_with([Fault(kind, "v0", 1, step, blocks=25)], 1, check)


def between_records():
    """Its first round has eight records or more. With no delay, nobody hears of the last."""
    for count, number, delay in product((1, 2, 3), range(1, 9), (0, 1)):
        marks = [] if (count + number) % 3 == 0 and number % 2 == delay else [pytest.mark.soak]
        yield pytest.param(count, number, delay, marks=marks)


@pytest.mark.parametrize(("count", "number", "delay"), list(between_records()))
def test_a_coordinator_that_dies_between_two_records_costs_no_work(count, number, delay):
    def check(world):
        assert sealer(world, 2) == ("v0" if count == 1 else "v1")
        assert count == 1 or sealer(world, 1)
        assert miners_statuses(world, 2) == {"SUCCESS"}
        assert not world.witness.resets
        sealed = [seal for round in (1, 2) if (seal := world.seal(round))]
        steps = sum(each.tokens * each.share for seal in sealed for each in seal.roster)
        assert steps >= 2 * (2 * 46 // 10) * world.run.spec.inner.page_tokens

    fault = Fault("kill", "v0", 1, f"record {number}", 2 if count == 1 else 200, delay)
    run_with([fault], 2, check, validators=count, coordinators=count, miners=2, step_blocks=10)


@pytest.mark.parametrize("step", ["anchoring", "judge", "publishing"])
def test_a_round_that_was_anchored_stands_and_the_successor_publishes_it(step):
    def check(world):
        assert [sealer(world, 1), sealer(world, 2)] == ["v0", "v1"]
        assert miners_statuses(world, 1) == miners_statuses(world, 2) == {"SUCCESS"}
        assert world.report(1).hotkey == world.nodes["v1"].address

    run_with([Fault("kill", "v0", 1, step, blocks=200)], 2, check)


def test_a_coordinator_that_restarts_in_its_slot_signs_no_second_seal():
    def check(world):
        assert sealer(world, 1) == "v1"
        assert len(world.signed["v0", 1]) == 1

    run_with([Fault("kill", "v0", 1, "offering", blocks=0)], 1, check)


def test_an_anchor_that_comes_late_neither_counts_nor_erases_the_last():
    def check(world):
        written = world.ledger.commitments(world.block)[world.nodes["v0"].address]
        assert written.block > world.run.round(2).slots[0].end
        assert invariants.chain_head(world).round == 1
        assert world.seal(2) is None

    faults = [Fault("chain congested", "v0", 2, "merge", 20)]
    run_with(faults, 2, check, validators=1)


def test_an_anchor_whose_receipt_is_lost_counts():
    def check(world):
        assert sealer(world, 1) == "v0"
        assert miners_statuses(world, 1) == {"SUCCESS"}

    run_with([Fault("chain loses replies", "v0", 1, "merge", 20)], 1, check)


def test_an_anchor_that_the_pool_turns_away_is_sent_again_in_its_slot():
    async def story(world):
        first = world.validators[0]
        world.when(first, 1, "merge", lambda: first.faults.update({"nonce taken": 2}))
        world.start_all()
        await world.finish_round(1)
        assert not first.has("nonce taken")
        assert sealer(world, 1) == "v0"

    simulate(story, miners=1, validators=1)


def test_without_a_coordinator_miners_train_on_and_their_work_is_merged_later():
    def check(world):
        assert [sealer(world, number) for number in (1, 2, 3, 4)] == ["v0", None, None, "v0"]
        assert world.report(2) is None
        assert miners_statuses(world, 4) == {"SUCCESS"}
        assert world.verdicts(4)["m0"].tokens >= 3 * world.verdicts(1)["m0"].tokens

    run_with([Fault("kill", name, 2, "manifests", 80) for name in ("v0", "v1")], 4, check)


def test_a_partition_heals_without_a_fork():
    def check(world):
        invariants.check_recovery(world, 3)
        assert {world.by_address[key].name for key in world.seal(1).members} == {"m0"}

    run_with([Fault("partition", "v0", 1, "manifests", 50, others=("m0",))], 3, check)


def test_a_lone_coordinators_state_reaches_the_miners_that_slept_through_its_seal():
    async def story(world):
        for miner in world.miners:
            world.when(world.validators[0], 1, "close", miner.freeze)
        world.start_all()
        await world.finish_round(1)
        for miner in world.miners:
            miner.thaw()
        await world.finish_round(3)
        assert sealer(world, 1) == "v0"
        invariants.check_safety(world)
        invariants.check_recovery(world, 3)

    simulate(story, validators=1, miners=2)


def test_a_state_that_nobody_holds_is_not_anchored_while_another_could_go_on():
    async def story(world):
        for node in (*world.miners, world.validators[1]):
            world.when(world.validators[0], 1, "close", node.freeze)
        world.start_all()
        await world.finish_round(1)
        assert world.signed["v0", 1]
        assert invariants.chain_head(world).round == 0

    simulate(story, miners=2)


@pytest.mark.parametrize("count", [1, 3])
def test_a_round_that_harms_the_model_is_undone_and_not_sealed(count, monkeypatch):
    """A reducer's lie passes the public bound where a run trusts its members' steps."""
    monkeypatch.setattr(SumChecker, "caught", lambda *_: None)  # as if no sample drew it

    async def story(world):
        world.start_all()
        await world.reach(world.run.boundary(1) - 5)
        world.miners[0].kill()
        await world.finish_round(1)
        assert ("v0", 1) not in world.signed
        # A later slot may seal what has been merged since the undoing.
        assert invariants.chain_head(world).round == (count > 1)
        await world.finish_round(2)
        assert {world.statuses(2)[node.name] for node in world.miners[1:]} == {"SUCCESS"}
        weights = world.validators[0].peer.state.weights(world.seal(2))
        assert weights.abs().max() < 1.5
        invariants.check_safety(world)

    spec = {
        "incentives": {"audits": 0, "check_rows": 8},
        "inner": SPEC["inner"] | {"learning_rate": 0.02},
    }
    options = {"validators": count, "coordinators": count, "step_blocks": 10}
    simulate(story, miners=3, reducers={0: "long-sum"}, spec=spec, **options)


def test_a_coordinator_that_wakes_at_a_boundary_builds_on_the_true_head():
    async def story(world):
        sleeper = world.nodes["v0"]

        def fall_asleep():
            chain = sleeper.peer.clients.chain
            read = chain.commitments

            async def slowly(*asked):
                await asyncio.sleep(2)
                return await read(*asked)

            chain.commitments = slowly
            sleeper.freeze()

        world.when(sleeper, 1, "wait", fall_asleep)
        world.start_all()
        await world.reach(world.run.boundary(3) + 1)
        sleeper.thaw()
        await world.finish_round(3)
        assert [sealer(world, number) for number in (1, 2, 3)] == ["v0", "v1", "v0"]
        assert world.seal(3).previous.round == 2

    simulate(story, miners=2)


def test_an_offer_that_comes_after_the_anchor_hangs_no_validator():
    async def story(world):
        first, second = world.validators
        world.when(first, 1, "merge", lambda: world.cut.update([frozenset(("v0", "v1"))]))
        world.when(first, 1, "anchoring", lambda: first.faults.update(["chain down"]))
        world.start_all()
        await world.reach(world.run.boundary(1))
        await second.peer.view.settle(world.run.round(1))
        second.process.transport._latency = lambda callee: 4
        world.cut.clear()
        await world.reach(world.block + 3)
        first.faults.clear()
        del second.process.transport._latency
        await world.finish_round(2)
        assert miners_statuses(world, 2, second) == {"SUCCESS"}

    simulate(story)


def test_a_slow_evaluation_costs_the_loss_figure_and_not_the_next_round(monkeypatch):
    async def slowly(*arguments):
        await asyncio.sleep(3600)

    monkeypatch.setattr(ModelWorker, "evaluate", slowly)

    def check(world):
        assert [sealer(world, 1), sealer(world, 2)] == ["v0", "v0"]
        assert world.report(1).held_out is None

    # A lone coordinator would finish measuring, since no round can close without it.
    run_with([], 2, check, spec={"publish": {"eval_pages": 1}})
