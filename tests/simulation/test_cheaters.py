"""The demo's cheating peers, in the real loops. Whether cheating pays is the benchmark's matter."""

from functools import cache, partial

import pytest

from node.devnet.misbehaving.cheating import Shirker, cheater_for
from node.miner.loop import Miner
from protocol.training.data.pages import PageStream
from protocol.training.trainer import Trainer
from tests.simulation.world import LOCAL, SPEC, SimTrainingThread, simulate

CAUGHT = ("narrow", "ungated", "thinned", "poison", "inflated")
MOSTLY_MLP = {"model": SPEC["model"] | {"intermediate_size": 256, "initializer_range": 0.1}}
"""So that a shortcut in the MLP shows in every part, from the first step."""


def build_cheater(process, shards, kind):
    peer, name = process.peer, process.node.name
    trainer = Trainer(peer.config, peer.run.spec.inner, LOCAL)
    inner_loop = Shirker(trainer, PageStream(shards.corpus, peer.me, ahead=0))
    thread = SimTrainingThread(process)
    return Miner(
        peer, cheater_for(kind, name, process.world.folder, peer, inner_loop, thread), shards
    )


async def start_with(world, *kinds):
    nodes = [world.add(kind, partial(build_cheater, kind=kind)) for kind in kinds]
    await world.reach(world.ledger.head)  # until their registrations are final
    world.start_all()
    return nodes


def audits_of(world, node, last, validator=None):
    reports = filter(None, (world.report(number, validator) for number in range(1, last + 1)))
    return [each for report in reports for each in report.audits if each.hotkey == node.address]


@cache
def crowd():
    async def story(world):
        await start_with(world, *CAUGHT, "unsent", "deserter")
        await world.finish_round(4)
        audits = {name: audits_of(world, node, 4) for name, node in world.nodes.items()}
        shares = {name: world.report(4).shares.get(e.uid, 0) for name, e in world.nodes.items()}
        return audits, shares, {number: world.verdicts(number) for number in (1, 2, 4)}

    return simulate(story, validators=1, miners=2, step_blocks=12, spec=MOSTLY_MLP)


@pytest.mark.parametrize("kind", CAUGHT)
def test_a_cheater_fails_its_replay_and_is_neither_paid_nor_merged_again(kind):
    audits, shares, verdicts = crowd()
    assert [audit.outcome for audit in audits[kind] if not audit.lapsed] == ["failed"]
    assert shares[kind] == 0
    assert verdicts[4][kind].code == "barred"


def test_honest_miners_pass_among_a_majority_of_cheaters_and_are_paid_alike():
    audits, shares, _ = crowd()
    scores = [audit.score for audit in (*audits["m0"], *audits["m1"]) if not audit.lapsed]
    assert len(scores) >= 2 and min(scores) > 0.99
    assert shares["m0"] == pytest.approx(shares["m1"], rel=0.1) and shares["m0"]


def test_steps_that_are_claimed_and_never_sent_earn_nothing():
    _, shares, verdicts = crowd()
    assert verdicts[2]["unsent"].tokens == 2 * verdicts[2]["m0"].tokens
    assert shares["unsent"] == pytest.approx(shares["m0"], rel=0.1)


def test_a_round_with_no_trace_earns_nothing():
    verdict = crowd()[2][2]["deserter"]
    assert verdict.tokens and verdict.earned == 0 and "served no trace" in verdict.reason
