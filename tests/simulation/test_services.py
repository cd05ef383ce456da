"""The chain and the Hub fail, and registrations change."""

import json

import pytest

from tests.simulation import invariants
from tests.simulation.chaos import HUB_FAULTS
from tests.simulation.world import simulate


@pytest.mark.parametrize("trouble", HUB_FAULTS)
def test_rounds_go_on_through_hub_trouble_and_are_published_after_it(trouble):
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        for node in world.nodes.values():
            node.faults.update([trouble])
        await world.finish_round(3)
        assert invariants.chain_head(world).round == 3
        for node in world.nodes.values():
            node.faults.clear()
        await world.finish_round(4)
        assert all(set(world.statuses(number).values()) == {"SUCCESS"} for number in (2, 3))
        invariants.check_recovery(world, 4)
        invariants.check_rates(world)

    simulate(story, miners=2, validators=1)


@pytest.mark.parametrize("trouble", ["chain down", "chain hangs"])
def test_training_goes_on_while_the_chain_is_away_and_nobody_is_blamed(trouble):
    async def story(world):
        miner = world.miners[0]
        world.start_all()
        await world.finish_round(1)
        steps, shares = miner.steps, world.report(1).shares
        for node in world.nodes.values():
            node.faults.update([trouble])
        await world.reach(world.block + 80)
        assert miner.steps - steps == 4
        for node in world.nodes.values():
            node.faults.clear()
        await world.finish_round(4)
        assert world.report(2) is world.report(3) is None
        assert world.report(4).shares.keys() == shares.keys()
        invariants.check_recovery(world, 4)

    simulate(story, miners=2, validators=1)


def test_a_429_is_not_asked_again_before_its_wait():
    async def story(world):
        validator = world.validators[0]
        world.start_all()
        await world.finish_round(1)
        validator.faults.update(["hub throttles"])
        before = validator.hub_requests
        await world.reach(world.block + 30)
        # Two jobs, each waiting 90 s between its tries. One begins with a commit, of four calls.
        assert 2 <= validator.hub_requests - before <= 5 * (1 + 30 * 12 // 90)

    simulate(story, miners=1, validators=1)


def test_every_commit_describes_the_weights_beside_it():
    async def story(world):
        world.start_all()
        await world.finish_round(5)
        repo, weights_of = world.repos[world.run.repo], {}
        assert list(repo.tags) == [f"sim.{number}.0" for number in range(6)]
        for number, commit in enumerate(repo.tags.values()):
            files = repo.commits[commit]
            config = json.loads(files["config.json"])
            assert config["last_allreduce_block"] == world.run.boundary(number - number % 2)
            assert len(config["all_reduce_scores"]) == (3 if number else 0)
            weights = weights_of.setdefault(number - number % 2, files["model.safetensors"])
            assert files["model.safetensors"] == weights
        assert len(set(weights_of.values())) == 3

    simulate(story, miners=2, validators=1)


def test_a_deregistered_miner_stops_and_its_uids_new_owner_inherits_nothing():
    async def story(world):
        old = world.miners[0]
        world.start_all()
        await world.finish_round(1)
        assert world.report(1).shares[old.uid] > 0
        new = world.add("heir", replace=old.uid)
        await world.finish_round(3)
        assert "has been deregistered" in str(old.error)
        assert new.uid == old.uid
        assert world.statuses(3)["heir"] == "NOT_ALIVE"
        assert new.uid not in world.report(3).shares
        assert new.uid not in world.ledger.weights()[0]

    simulate(story, miners=2, validators=1)


def test_weights_follow_the_chains_rate_limit_and_need_a_permit(caplog):
    async def story(world):
        world.start_all()
        await world.finish_round(3)
        assert world.ledger.weights()[0] == pytest.approx(world.report(3).shares, abs=1e-4)
        assert "could not set weights" not in caplog.text
        assert list(world.ledger.weights()) == [0]
        assert "no validator permit" in caplog.text

    simulate(story, miners=2, permits=1)
