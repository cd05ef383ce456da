"""Whatever happens to a coordinator, a round has at most one seal, and costs no miner anything."""

import asyncio

import pytest

from tests.simulation import invariants
from tests.simulation.chaos import Fault, Storm
from tests.simulation.world import simulate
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
@pytest.mark.parametrize("step", ["manifests", "collect", "screen", "offering"])
def test_the_next_validator_takes_over(kind, step):
    def check(world):
        assert sealer(world, 1) == "v1"
        assert miners_statuses(world, 1) == {"SUCCESS"}

    run_with([Fault(kind, "v0", 1, step, blocks=25)], 1, check)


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

    faults = [Fault("chain congested", "v0", 2, "collect", 20)]
    run_with(faults, 2, check, validators=1)


def test_an_anchor_whose_receipt_is_lost_counts():
    def check(world):
        assert sealer(world, 1) == "v0"
        assert miners_statuses(world, 1) == {"SUCCESS"}

    run_with([Fault("chain loses replies", "v0", 1, "collect", 20)], 1, check)


def test_an_anchor_that_the_pool_turns_away_is_sent_again_in_its_slot():
    async def story(world):
        first = world.validators[0]
        world.when(first, 1, "collect", lambda: first.faults.update({"nonce taken": 2}))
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


def test_a_result_that_too_few_peers_hold_goes_to_the_hub_before_it_is_anchored():
    faults = [Fault("freeze", f"m{n}", 1, "all-reduce", 14) for n in range(3)]
    faults.append(Fault("kill", "v0", 1, "anchoring", 200))

    def check(world):
        assert sealer(world, 1) == "v0"
        assert {node.peer.state.applied.round for node in world.miners} == {1}

    run_with(faults, 1, check, validators=1)


def test_a_result_that_nobody_holds_is_not_anchored():
    faults = [Fault("freeze", f"m{n}", 1, "all-reduce", 20) for n in range(3)]
    faults.append(Fault("hub down", "v0", 1, "collect", 30))

    def check(world):
        assert world.signed["v0", 1]
        assert invariants.chain_head(world).round == 0

    run_with(faults, 1, check, validators=1)


def test_wrong_arithmetic_is_disputed_with_evidence_and_blames_no_miner(caplog):
    async def story(world):
        world.start_all()
        await world.reach(world.run.boundary(1) - 2)
        screener = world.nodes["v0"].role.steps.screener
        honest = screener.screen

        def biased(*args):
            screening = honest(*args)
            accepted = tuple(each._replace(clip=each.clip / 3) for each in screening.accepted)
            return type(screening)(
                accepted, screening.rejections, screening.caps, screening.reduced
            )

        screener.screen = biased
        await world.finish_round(1)
        report, repo = world.report(1, world.nodes["v1"]), world.repos["sim/v1"]
        assert "reduces to" in report.disputes[0]
        evidence = [path for path in repo.commits[repo.head] if path.startswith("disputes/1/")]
        assert len(evidence) == 1 + 2 * len(world.miners)
        assert miners_statuses(world, 1, world.nodes["v1"]) == {"SUCCESS"}

    simulate(story, miners=3)
    assert "IS WRONG" in caplog.text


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

        world.when(sleeper, 1, "audit", fall_asleep)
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
        world.when(first, 1, "collect", lambda: world.cut.update([frozenset(("v0", "v1"))]))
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

    run_with([], 2, check, validators=1, spec={"publish": {"eval_pages": 1}})
