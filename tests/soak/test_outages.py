"""The Hub and the chain fail under real nodes, and come back."""

import math

import pytest

from tests.rig.checks import conclude
from tests.rig.faults import play
from tests.rig.runs import Plan
from tests.rig.swarm import Swarm

pytestmark = pytest.mark.soak

PLAN = Plan(block_seconds=0.17, blocks_per_round=34)
HANG_ROUNDS = math.ceil(12 / (PLAN.block_seconds * PLAN.blocks_per_round))
"""Longer than a devnet's clients wait for an answer."""


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("swarm"), PLAN) as swarm:
        swarm.start_devnet()
        swarm.start(swarm.add("first", "validator"), *map(swarm.add, "ab"))
        assert play(swarm).all_succeeded
        yield swarm


def complaints(node):
    return node.log.count("could not ")


@pytest.mark.parametrize("fault", [403, 412, 429, 500, 503, "hang", "stale"])
def test_rounds_go_on_without_the_hub_which_is_mended_later(swarm, fault):
    outside, validator = swarm.outside, swarm["first"]
    swarm.wait(lambda: outside.index().judged == outside.head.round, "the Hub to be up to date")
    first, before = swarm.next_round().number, complaints(validator)
    last = first + (HANG_ROUNDS if fault == "hang" else 1) - 1

    swarm.tell_devnet(hub=fault)
    swarm.wait(lambda: outside.head.round >= last, f"round {last}'s anchor")
    swarm.wait(lambda: complaints(validator) > before, "a line in the log")
    assert outside.index().round < first
    swarm.tell_devnet()

    assert conclude(swarm, swarm.run.round(last)).all_succeeded
    swarm.wait(lambda: outside.index().judged >= last, "the Hub to be mended")
    assert all(outside.report(number, swarm.run.repo) for number in range(first, last + 1))


@pytest.mark.parametrize("fault", ["error", "throttle", "hang", "stale"])
def test_miners_train_on_without_the_chain_and_nobody_is_blamed(swarm, fault):
    """It fails as the manifests close, and returns well before a boundary."""
    round, miner = swarm.next_round(), swarm["a"]
    before, length = complaints(miner), HANG_ROUNDS if fault == "hang" else 1
    back = swarm.run.round(round.number + length).close + 2

    swarm.reach(round.close)
    swarm.tell_devnet(chain=fault)
    for node in swarm.nodes.values():
        node.disturb(round.close)
    swarm.reach(back)
    swarm.tell_devnet()
    swarm.wait(
        lambda: all(node.status()["block"] >= back for node in swarm.nodes.values()), "the clocks"
    )
    after = play(swarm)

    assert after.all_succeeded
    assert fault == "stale" or complaints(miner) > before
    for number in range(round.number, after.round.number):
        if report := swarm.outside.report(number, swarm["first"].repo):
            assert set(report.scores.values()) <= {"SUCCESS", "NON_PARTICIPATING"}, report.verdicts
    later = (seal.message for number, seal in swarm.seals.items() if number > round.number)
    tokens = sum(
        each.tokens for seal in later for each in seal.roster if each.hotkey == miner.hotkey
    )
    possible = (back - round.close) * PLAN.block_seconds / PLAN.step_seconds
    assert tokens / swarm.run.spec.inner.page_tokens > possible / 3
