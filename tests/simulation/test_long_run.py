"""Two hundred rounds of five minutes on a full subnet, at the real chain's and Hub's limits."""

import random

import pytest

from node.owner.launching.amend import take_over
from protocol.spec import fit_deadlines
from tests.simulation import invariants
from tests.simulation.services import SimChain, SimHub
from tests.simulation.short_rounds import on_a_budget
from tests.simulation.test_amendments import amend_as_owner
from tests.simulation.test_short_rounds import BLOCKS, FINNEY
from tests.simulation.world import simulate

ROUNDS, UIDS, MINERS = 200, 256, 6
HUB_OUTAGE, CHAIN_OUTAGE, EVICTION, NEW_OWNER = range(30, 42), range(60, 62), 90, 140
QUOTA_BYTES = 12 * 10**6


@pytest.mark.soak
def test_no_round_is_lost_that_a_live_coordinator_could_seal_and_no_honest_miner_fails():
    async def story(world):
        draw, (first, second, third) = random.Random(0), world.validators
        running, away, failed = [*world.validators, *world.miners], {}, []
        await amend_as_owner(world, from_round=3, min_version="0.0.1")
        absent = [world.add(f"absent-{n}") for n in range(UIDS - len(world.nodes))]
        repo = world.repos[world.run.repo]
        repo.quota = QUOTA_BYTES
        await world.reach(world.ledger.head)
        for node in running:
            node.hub_bytes_a_second = 300  # a checkpoint takes most of a round
            node.start()
        for number in range(1, ROUNDS + 1):
            for node in running:
                node.faults["hub down"] = number + 1 in HUB_OUTAGE
            second.faults["chain down"] = number in CHAIN_OUTAGE
            if number % 5 == 0:  # somebody takes the UID of one that never ran
                gone = absent.pop(draw.randrange(len(absent)))
                absent.append(world.add(f"newcomer-{number}", replace=gone.uid))
            if number == EVICTION:  # while its commitment holds the head
                evicted = world.by_address[world.seal(number - 1).hotkey]
                absent.append(world.add("evictor", replace=evicted.uid))
                away[evicted] = range(number, number + 4)
            if number == EVICTION + 2:
                evicted.wipe()
                evicted.error, place = None, absent.pop(0).uid
                world.ledger.register(evicted.address, stake=1e4, permit=True, replace=place)
                await world.reach(world.ledger.head)
                evicted.start()
            if number == NEW_OWNER:
                old = world.owner.ss58_address
                world.swap_hotkey(heir := world.nodes["owner"], "heir")
            if number == NEW_OWNER + 2:
                hub, chain = SimHub(world, None), SimChain(world, heir)
                await take_over(world.run, old, heir.address, hub, chain)
                world.miners[0].kill()
                world.miners[0].wipe()
                world.miners[0].start()
            await world.finish_round(number)

            coordinator = world.by_address[world.run.round(number).slots[0].hotkey]
            is_cut_off = coordinator is second and {number, number - 1} & set(CHAIN_OUTAGE)
            is_live = number not in away.get(coordinator, ()) and not is_cut_off
            assert world.seal(number) or not is_live, f"round {number} was lost"
            for judge in (first, second, third):
                reports = judge.role.records.reports[-1:] if judge.process and judge.role else ()
                verdicts = (each for report in reports for each in report.message.verdicts)
                failed += [(number, each) for each in verdicts if each.status == "FAIL"]
        assert not failed
        assert len(world.report(ROUNDS - 10).verdicts) == UIDS
        assert len(world.seal(ROUNDS).roster) == MINERS
        assert not [each for each in world.refused if "quota" in each[1]]
        invariants.one_seal_a_round(world)
        invariants.one_chain_of_seals(world)
        invariants.states_are_the_sealed_ones(world)
        invariants.check_rates(world)
        print(f"{len(world.seals) - 1} rounds were sealed; the Hub held {repo.most_stored:,} bytes")

    spec = on_a_budget(3 * 10**6, eval_pages=1) | {
        "deadlines": fit_deadlines(BLOCKS, 3).model_dump(),
        "roster": {"seats": 8},
        "incentives": {"audits": 1, "check_rows": 8},
    }
    sizes = {"shard_tokens": 400, "cache_bytes": 10_000, "miners": MINERS, "step_blocks": 3}
    simulate(story, spec=spec, rules=FINNEY, validators=3, coordinators=3, **sizes)
