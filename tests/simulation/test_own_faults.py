"""A validator whose own machine fails it must not blame the peers that it could not call."""

import pytest

from tests.simulation.world import simulate


def play(victim, phase, *, absent=False):
    async def story(world):
        validator = world.validators[victim]

        def strike():
            validator.faults["has no socket for m0"] = 1

        world.when(validator, 1, phase, strike)
        if absent:
            world.when(world.miners[0], 1, "contribute", world.miners[0].kill)
        world.start_all()
        await world.finish_round(1)
        sealer = world.by_address[world.seal(1).hotkey].name
        return sealer, world.verdicts(1, validator)["m0"]

    return simulate(story, miners=3, spec={"update": {"parts": 3}})


def test_a_coordinator_leaves_the_round_to_the_next_rather_than_reject_a_miner():
    sealer, verdict = play(0, "collect")
    assert (sealer, verdict.status) == ("v1", "SUCCESS")


@pytest.mark.parametrize(("victim", "phase"), [(0, "screen"), (1, "manifests")])
def test_a_reducer_that_could_not_be_asked_is_not_failed(victim, phase):
    _, verdict = play(victim, phase)
    assert (verdict.status, verdict.reduced) == ("SUCCESS", False)


def test_a_probe_that_could_not_be_sent_says_nothing_of_the_miner():
    _, verdict = play(1, "manifests", absent=True)
    assert (verdict.status, verdict.code) == ("NON_PARTICIPATING", "not_checked")
