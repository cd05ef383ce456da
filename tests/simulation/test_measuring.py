"""Every round has its held-out loss, and a private run's last lines tell what came of it."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from node.app.outcome import Outcome, read_outcome
from node.host.pace import is_late
from tests.simulation.world import SPEC, simulate
from validator.measuring.worker import ModelWorker
from validator.sealing.harm import HarmCheck

MEASURED = {"publish": {"eval_pages": 1, "checkpoint_every": 1}}


def rounds_of(world):
    return sorted(each.message.round for each in world.seals.values())


def test_a_lone_coordinator_that_measures_for_longer_than_a_round_drops_no_loss(monkeypatch):
    async def story(world):
        async def slowly(worker, *arguments):
            await world.reach(world.block + SPEC["blocks_per_round"] + 5)
            return await evaluate(worker, *arguments)

        monkeypatch.setattr(ModelWorker, "evaluate", slowly)
        world.start_all()
        await world.finish_round(6)
        miner = world.miners[0].peer
        outcome = await read_outcome(miner, lambda: {miner.me: "ada", "nobody": "bob"})
        assert list(outcome.losses) == rounds_of(world) and outcome.sealed == 3
        tokens = sum(world.seal(each).roster[0].tokens for each in rounds_of(world)[1:])
        assert outcome.work == {"ada": tokens, "bob": 0}

    evaluate = ModelWorker.evaluate
    simulate(story, spec=MEASURED | {"rounds": 3}, validators=1, miners=1)


def test_a_host_would_hold_its_clock_only_for_a_harm_check_that_is_late(monkeypatch):
    async def story(world):
        (validator,), holds = world.validators, []

        async def rise(check, base, seal, entropy):
            end = world.run.round(seal.round).end - world.run.spec.deadlines.anchor
            holds.extend(is_late(validator.role, block) for block in (world.block, end - 2))
            return 0.0

        monkeypatch.setattr(HarmCheck, "rise", rise)
        world.start_all()
        await world.finish_round(1)
        assert holds == [False, True]
        assert not is_late(validator.role, world.run.round(1).end - 1)

    simulate(story, spec=MEASURED, validators=1, miners=1)


def test_a_round_that_a_crash_left_unreported_is_measured_after_the_restart():
    async def story(world):
        (validator,) = world.validators
        world.when(validator, 1, "judge", validator.kill)
        world.start_all()
        await world.finish_round(1)
        validator.start()
        await world.finish_round(2)
        assert world.report(1).held_out.loss > 0

    simulate(story, spec=MEASURED, validators=1, miners=1)


def test_where_validators_measure_nothing_a_round_has_the_median_that_members_report():
    async def story(world):
        world.start_all()
        await world.reach(world.run.boundary(1) - 10)
        for node, losses in zip(world.miners, [(9, 5, -2), (7, 3), (8, 100)], strict=True):
            for loss in losses:
                node.role.contributor.inner_loop.note_held_out(loss)
        await world.finish_round(3)
        assert (world.report(1).held_out.loss, world.report(2).held_out) == (3, None)
        assert (await read_outcome(world.miners[0].peer, dict)).losses == {0: 8, 1: 3}

    simulate(story, spec={"rounds": 2}, validators=1, miners=3)


def test_a_loss_that_is_reported_only_at_the_start_is_no_sign_of_learning_nothing():
    async def story(world):
        world.start_all()
        await world.reach(world.run.boundary(1) - 10)
        world.miners[0].role.contributor.inner_loop.note_held_out(1.5)
        await world.finish_round(2)
        outcome = await read_outcome(world.miners[0].peer, dict)
        assert (outcome.losses, outcome.failure) == ({0: 1.5}, None)

    simulate(story, spec={"rounds": 1}, validators=1, miners=1)


LEARNT = Outcome({0: 4.2, 1: 2.0, 6: 1.5}, {"bob": 100, "ada": 300}, "tokens", 5, 1)


def test_the_last_lines_give_the_losses_the_shares_and_the_command():
    assert LEARNT.failure is None
    assert LEARNT.lines(Path("/my home")) == [
        "5 round(s) sealed, 1 skipped; held-out loss 4.200 at the start, 1.500 after round 6",
        "ada: 75.0% of the work, 300 tokens",
        "bob: 25.0% of the work, 100 tokens",
        "to fetch the model: node download --out model --home '/my home'",
    ]


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        ({"losses": {0: 4.2, 6: 4.199}}, "learnt nothing: .* too low"),
        ({"losses": {0: 4.2, 1: 2.0, 6: 5.0}}, "from 4.200 to 5.000. .* too high"),
        ({"losses": {0: -1.0, 6: -1.0}}, "learnt nothing"),
        ({"skipped": 6}, "most rounds were skipped: 6 of 11"),
    ],
)
def test_a_run_that_learnt_nothing_or_skipped_most_rounds_has_failed(change, failure):
    assert re.search(failure, replace(LEARNT, **change).failure)
    assert replace(LEARNT, losses={}).failure is None
