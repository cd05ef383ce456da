"""Validators keep to the chain's rules for weights, whatever the rounds do."""

import pytest

from tests.simulation.world import simulate


@pytest.mark.parametrize(
    ("miners", "least", "weights"), [(0, 1, {0: 1.0}), (1, 2, {0: 1.0}), (1, 1, {1: 1.0})]
)
def test_a_validator_stays_active_with_nobody_to_pay_or_no_round_sealed(miners, least, weights):
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        for node in world.miners:
            node.kill()
        while world.block < 260:
            await world.reach(world.block + 10)
            assert world.ledger.head - world.ledger.weights_set_at(0) < 120
        assert world.ledger.weights() == {0: weights}
        assert not world.refused

    rules = {"activity_cutoff": 120, "min_allowed_weights": least}
    simulate(story, miners=miners, validators=1, rules=rules)


def test_a_restart_does_not_run_into_the_rate_limit():
    async def story(world):
        validator = world.validators[0]
        world.start_all()
        await world.finish_round(2)
        first = world.ledger.weights_set_at(0)
        validator.kill()
        validator.start()
        await world.finish_round(4)
        assert 0 < first < world.ledger.weights_set_at(0)
        assert not world.refused

    simulate(story, miners=1, validators=1, rules={"weights_rate_limit": 100})
