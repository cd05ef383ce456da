"""Every signal, at every phase, for miners and for the coordinator. One swarm lives through all.

Whoever is struck in one round must be SUCCESS in the next, which `play` checks of bystanders.
"""

from signal import SIGKILL, SIGSTOP

import pytest

from tests.rig.faults import AFTER_THE_ANCHOR, BEFORE_THE_ANCHOR, MINER_PHASES, Fault, play
from tests.rig.runs import Plan
from tests.rig.swarm import Swarm

pytestmark = pytest.mark.soak

MINERS = ("a", "b", "c", "d")
STATUS_AFTER = {
    "contribute": {"NOT_ALIVE"},
    "seal": {"NOT_ALIVE"},
    "reducing": {"NOT_ALIVE", "FAIL", "SUCCESS"},
    "announced": {"FAIL", "SUCCESS"},
    "apply": {"SUCCESS"},
    "train": {"SUCCESS"},
}
"""One that has announced fails only if the round's last outer step is without it. A reducer's turn
may come before it has announced, or after."""
each_signal = pytest.mark.parametrize("what", [SIGKILL, SIGSTOP], ids=lambda what: what.name)


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("swarm"), Plan()) as swarm:
        swarm.start_devnet()
        swarm.start(swarm.add("first", "validator"), swarm.add("second", "validator"))
        swarm.start(*map(swarm.add, MINERS))
        yield swarm


@pytest.mark.parametrize("phase", MINER_PHASES)
def test_one_miner_is_killed_and_another_frozen(swarm, phase):
    place = MINER_PHASES.index(phase)
    killed, frozen = MINERS[2:] if place % 2 else MINERS[:2]

    outcome = play(swarm, Fault(killed, phase, SIGKILL), Fault(frozen, phase, SIGSTOP))

    assert outcome.sealer == "first"
    for victim in (killed, frozen):
        assert outcome.statuses[victim] in STATUS_AFTER[phase]
        assert outcome.verdicts[victim].merged == (outcome.statuses[victim] != "NOT_ALIVE")


@each_signal
@pytest.mark.parametrize("phase", BEFORE_THE_ANCHOR)
def test_the_second_coordinator_seals_when_the_first_fails(swarm, phase, what):
    outcome = play(swarm, Fault("first", phase, what))

    assert outcome.sealer == "second"
    assert len(outcome.seal.roster) == len(MINERS)


@each_signal
@pytest.mark.parametrize("phase", AFTER_THE_ANCHOR)
def test_an_anchored_round_outlives_its_coordinator(swarm, phase, what):
    outcome = play(swarm, Fault("first", phase, what))

    assert outcome.sealer == "first"
    assert len(outcome.seal.roster) == len(MINERS)


def test_a_coordinator_that_is_frozen_past_a_deadline_gives_the_miners_their_time(swarm):
    within_its_slot = swarm.plan.announce + swarm.plan.collect + 1

    outcome = play(swarm, Fault("first", "merge", SIGSTOP, within_its_slot))

    assert outcome.sealer == "first"
    assert len(outcome.seal.roster) == len(MINERS)


def test_with_no_coordinator_a_round_is_skipped_and_its_work_goes_into_the_next(swarm):
    faults = Fault("first", "merge", SIGKILL), Fault("second", "manifests", SIGSTOP)

    skipped = play(swarm, *faults)
    after = play(swarm)

    assert skipped.seal is None
    assert after.all_succeeded
    assert all("was skipped; our work goes into the next" in swarm[name].log for name in MINERS)


def test_in_the_end_the_hub_has_every_seal(swarm):
    outcome = play(swarm)

    assert outcome.all_succeeded
    swarm.wait(lambda: swarm.outside.index().judged >= outcome.round.number, "the Hub")
    assert all(swarm.outside.seal(number) == seal for number, seal in swarm.seals.items())
