"""One miner's crash, stall or lie costs that miner alone."""

from functools import partial

import pytest

from node.devnet.misbehaving.miners import KINDS
from tests.simulation import invariants
from tests.simulation.chaos import Fault, Storm
from tests.simulation.world import build_miner, simulate


def play_one_round(*faults, prepare=lambda world: None, borderline=()):
    async def story(world):
        prepare(world)
        storm = Storm(world)
        for fault in faults:
            storm.schedule(fault)
        world.start_all()
        await world.reach(world.run.boundary(1) - 5)
        world.step_blocks = 1  # so that the closing outer step has work, and short graces
        await world.reach(world.run.boundary(1) + 6)
        world.step_blocks = 20
        await world.finish_round(1)
        invariants.check_safety(world)
        assert len(storm.spells) == len(faults)
        assert world.seal(1).hotkey == world.validators[0].address, "the first slot was not enough"
        first, second = world.statuses(1), world.statuses(1, world.validators[1])
        assert {name for name in first if first[name] != second[name]} <= set(borderline)
        return world.verdicts(1)

    return simulate(story, miners=3)


@pytest.mark.parametrize("kind", ["kill", "freeze", "serves wrong bytes", "truncates"])
@pytest.mark.parametrize(
    ("round", "step", "delay", "status"),
    [(0, "sending", 0, "NOT_ALIVE"), (0, "reducing", 0, "NOT_ALIVE"), (1, "seal", 2, "FAIL")],
)
def test_a_miner_that_fails_as_member_or_reducer_is_the_only_one_blamed(
    kind, round, step, delay, status
):
    verdicts = play_one_round(Fault(kind, "m0", round, step, 100, delay))
    is_heard = kind in ("serves wrong bytes", "truncates")  # its manifest is in the DHT
    assert verdicts.pop("m0").status == ("FAIL" if is_heard else status)
    assert {verdict.status for verdict in verdicts.values()} == {"SUCCESS"}


def test_a_slow_miner_delays_nobody_beyond_the_deadlines():
    verdicts = play_one_round(Fault("slow", "m0", 0, "sending", blocks=90), borderline=["m0"])
    assert {verdict.status for name, verdict in verdicts.items() if name != "m0"} == {"SUCCESS"}


@pytest.mark.parametrize("kind", ["withholds", "cut"])
def test_a_reducer_that_cannot_get_one_members_part_still_succeeds(kind):
    verdicts = play_one_round(Fault(kind, "m0", 0, "sending", blocks=90, others=("m1",)))
    assert {verdict.status for verdict in verdicts.values()} == {"SUCCESS"}
    assert verdicts["m1"].reduced and verdicts["m0"].tokens == verdicts["m2"].tokens


def test_miners_with_no_inbound_port_earn_but_reduce_nothing():
    def close_ports(world):
        world.nodes["m0"].inbound = world.nodes["m1"].inbound = False

    verdicts = play_one_round(prepare=close_ports)
    assert {verdict.status for verdict in verdicts.values()} == {"SUCCESS"}
    assert [verdicts[name].reduced for name in ("m0", "m1", "m2")] == [False, False, True]


def test_a_swarm_with_no_inbound_port_at_all_still_seals():
    def close_ports(world):
        for node in world.miners:
            node.inbound = False

    assert {each.status for each in play_one_round(prepare=close_ports).values()} == {"SUCCESS"}


def test_non_finite_values_are_never_merged():
    def spoil(world):
        world.nodes["m0"].build = partial(build_miner, contributor=KINDS["nan"][1])

    verdict = play_one_round(prepare=spoil)["m0"]
    assert (verdict.status, verdict.merged, verdict.rejected) == ("FAIL", False, True)
    assert "non-finite" in verdict.reason


def test_a_manifest_that_only_the_dht_carried_counts():
    async def story(world):
        async def silent(validator, request):
            pass

        world.start_all()
        await world.reach(world.run.boundary(1) - 2)
        world.nodes["m0"].role._tell = silent
        await world.finish_round(1)
        assert world.statuses(1)["m0"] == "SUCCESS"

    simulate(story, miners=2)


def test_more_miners_than_seats_leaves_nobody_blamed():
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        statuses = sorted(world.statuses(1)[node.name] for node in world.miners)
        assert statuses == ["NON_PARTICIPATING"] * 2 + ["SUCCESS"] * 2

    simulate(story, spec={"roster": {"seats": 2, "newcomer_seats": 1}})


def test_a_miner_that_missed_a_round_claims_no_stale_pages_in_the_next():
    async def story(world):
        miner = world.miners[0]
        world.when(miner, 1, "seal", lambda: miner.faults.update(["chain down"]))
        world.start_all()
        await world.reach(world.run.boundary(2) + 12)
        miner.faults.clear()
        await world.finish_round(3)
        assert world.statuses(3)["m0"] == "SUCCESS"

    simulate(story, miners=2)
