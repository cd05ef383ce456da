"""A round is sealed once everybody who is expected has announced, and that blames nobody."""

from functools import partial

from node.devnet.misbehaving.miners import Idle
from tests.simulation import invariants
from tests.simulation.world import SPEC, build_miner, simulate
from validator.admission.attendance import PATIENCE_ROUNDS

LONG_WAIT = {"deadlines": SPEC["deadlines"] | {"announce": 12}, "blocks_per_round": 54}


def was_early(world, number):
    return phase_block(world.validators[0], number, "merge") < world.run.round(number).close


def phase_block(node, number, name):
    (entry,) = (each for each in node.peer.journal.entries if each.round == number)
    return next(phase.block for phase in entry.phases if phase.name == name)


def dawdle(node, blocks):
    announce = node.role.announce

    async def later(round, manifest):
        await node.peer.clock.reach(round.boundary + blocks)
        await announce(round, manifest)

    node.role.announce = later


def test_everybody_applies_before_the_close_even_with_a_validator_down():
    async def story(world):
        world.start_all()
        await world.reach(world.run.boundary(1) - 2)
        world.validators[2].kill()
        await world.finish_round(1)
        invariants.check_safety(world)
        for node in world.miners:
            assert phase_block(node, 1, "train") < world.run.round(1).close
        for validator in world.validators[:2]:
            statuses = world.statuses(1, validator)
            assert statuses.pop("v2") == "NOT_ALIVE"
            assert set(statuses.values()) == {"SUCCESS"}

    simulate(story, validators=3, miners=2, spec=LONG_WAIT)


def test_a_slow_newcomer_is_waited_for_and_a_dead_member_only_once():
    async def story(world):
        slow = world.miners[0]
        world.start_all()
        await world.reach(world.run.boundary(1) - 2)
        dawdle(slow, 8)
        await world.finish_round(1)
        assert slow.address in world.seal(1).members
        slow.kill()
        await world.finish_round(3)
        assert [was_early(world, number) for number in (1, 2, 3)] == [True, False, True]

    simulate(story, validators=1, miners=2, spec=LONG_WAIT)


def test_an_idle_peer_holds_up_few_rounds_and_gets_in_once_it_works():
    async def story(world):
        idler = world.miners[0]
        idler.build = partial(build_miner, contributor=Idle)
        world.start_all()
        last = PATIENCE_ROUNDS + 1
        await world.reach(world.run.boundary(last) - 30)
        idler.kill()
        idler.build = build_miner
        idler.start()
        await world.reach(world.run.boundary(last) - 2)
        dawdle(idler, 4)
        await world.finish_round(last + 1)
        invariants.check_safety(world)
        early = [was_early(world, number) for number in range(1, last + 1)]
        assert early == [False] * PATIENCE_ROUNDS + [True]
        for validator in world.validators:
            assert world.statuses(last, validator)["m0"] == "SUCCESS"  # merged, so waited for
            assert world.statuses(last + 1, validator)["m0"] == "SUCCESS"

    simulate(story, miners=2, spec=LONG_WAIT)


def test_a_coordinator_that_has_just_started_waits_for_those_it_has_not_met():
    async def story(world):
        coordinator, slow = world.validators[0], world.miners[0]
        world.start_all()
        await world.reach(world.run.boundary(1) - 1)
        coordinator.kill()
        coordinator.start()
        dawdle(slow, 6)
        await world.finish_round(1)
        assert not was_early(world, 1)
        assert slow.address in world.seal(1).members

    simulate(story, validators=1, miners=2, spec=LONG_WAIT)
