"""A validator whose own machine fails it must not blame the peers that it could not call."""

import pytest

from tests.simulation.world import simulate


def play(victim, round, phase, *, absent=False):
    async def story(world):
        validator = world.validators[victim]

        def strike():
            validator.faults["has no socket for m0"] = 1

        world.when(validator, round, phase, strike)
        if absent:
            world.when(world.miners[0], 1, "contribute", world.miners[0].kill)
        world.start_all()
        await world.finish_round(1)
        sealer = world.by_address[world.seal(1).hotkey].name
        return sealer, world.verdicts(1, validator)["m0"]

    return simulate(story, miners=3)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(("round", "phase"), [(0, "opened"), (1, "manifests")])
def test_a_member_and_reducer_that_could_not_be_asked_is_not_failed(victim, round, phase):
    sealer, verdict = play(victim, round, phase)
    assert (sealer, verdict.status) == ("v0", "SUCCESS")


def test_a_probe_that_could_not_be_sent_says_nothing_of_the_miner():
    _, verdict = play(1, 1, "manifests", absent=True)
    assert (verdict.status, verdict.code) == ("NON_PARTICIPATING", "not_checked")
