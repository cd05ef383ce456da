"""Who goes on a seal, and when there is none. The simulation's invariants check its state."""

from functools import partial

import pytest
import torch

from node.miner.contributor import Contributor
from protocol.base.reasons import Code
from tests.simulation.world import build_miner, simulate


def claiming(**changes):
    class Claimant(Contributor):
        def describe(self, *args):
            return super().describe(*args).model_copy(update=changes)

    return partial(build_miner, contributor=Claimant)


def sending(value):
    class Sender(Contributor):
        def __init__(self, *args):
            super().__init__(*args)
            honest = self.weights.progress

            async def progress(fragment):
                cut = await honest(fragment)
                return cut._replace(values=torch.full_like(cut.values, value)) if cut.steps else cut

            self.weights.progress = progress

    return partial(build_miner, contributor=Sender)


def first_seal(*builds):
    async def story(world):
        for node, build in zip(world.miners, builds, strict=True):
            node.build = build
        world.start_all()
        await world.finish_round(1)
        return world.seal(1), [node.address for node in world.miners]

    return simulate(story, validators=1, miners=len(builds), step_blocks=10)


def test_each_fault_costs_its_own_miner_and_gets_its_code():
    faults = claiming(base="0" * 64), claiming(tokens=10**6), sending(torch.nan)
    seal, (honest, stale, boastful, diverged) = first_seal(build_miner, *faults)
    assert seal.members == {honest}
    assert {each.hotkey: (each.code, each.screened_out) for each in seal.rejections} == {
        stale: (Code.STALE_BASE, False),
        boastful: (Code.MALFORMED, False),
        diverged: (Code.DIVERGED, True),
    }


def test_there_is_no_seal_when_nothing_is_fit_to_merge(caplog):
    seal, (_, stale) = first_seal(sending(0), claiming(base="0" * 64))
    assert seal is None
    assert f"{stale[:8]}: it trained from state 000000000000" in caplog.text


@pytest.mark.parametrize("miners", [1, 2])
def test_a_miner_that_has_lost_its_uid_since_it_announced_is_left_out(miners):
    async def story(world):
        (validator,), (gone, *others) = world.validators, world.miners
        world.start_all()
        await world.reach(world.run.start_block)
        builder, view = validator.role.steps.builder, validator.peer.view
        build = builder.build

        def without_it(round, announcements):
            assert gone.address in announcements
            view.neurons = {key: e for key, e in view.neurons.items() if key != gone.address}
            return build(round, announcements)

        builder.build = without_it
        await world.finish_round(1)
        seal = world.seal(1)
        assert (seal and (seal.members, seal.unseated)) == (
            ({others[0].address}, ()) if others else None
        )

    simulate(story, validators=1, miners=miners)
