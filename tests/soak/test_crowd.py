"""Thirty-two miners, each with a p2pd of its own, which all reduce parts."""

import pytest

from protocol.state.journal import read_journal
from tests.rig.faults import play
from tests.rig.runs import MODEL, Plan
from tests.rig.swarm import Swarm

pytestmark = pytest.mark.soak

MINERS, PROCESSES = 32, 2
PLAN = Plan(
    block_seconds=1.0,
    blocks_per_round=160,
    announce=12,
    collect=30,
    reduce=80,
    slot=130,
    step_seconds=3.0,
    changes={
        "model": MODEL | {"hidden_size": 96, "intermediate_size": 192},
        "update": {"fragments": 2},
    },
)


def test_thirty_two_miners_each_reduce_a_part_and_all_succeed(tmp_path):
    with Swarm(tmp_path, PLAN) as swarm:
        swarm.start_devnet()
        swarm.start(swarm.add("first", "validator"))
        miners = [swarm.add(f"m{number}") for number in range(MINERS)]
        for crowd in (miners[first::PROCESSES] for first in range(PROCESSES)):
            names = [miner.name for miner in crowd]
            crowd[0].process = swarm.fork(crowd[0], "tests.rig.crowd", [swarm.home, *names])

        outcome = play(swarm)

        daemons = [p for each in swarm.forks.started for p in each.family() if p.name() == "p2pd"]
        assert len(daemons) == MINERS + 1
        assert outcome.statuses == dict.fromkeys(swarm.nodes, "SUCCESS")
        assert [each.share for each in outcome.seal.roster] == [1] * MINERS
        assert all(outcome.verdicts[miner.name].reduced for miner in miners)
        for node in (swarm["first"], miners[0], miners[-1]):
            entry = read_journal(swarm.state_of(node) / "journal.json")[-1]
            phases = ", ".join(f"{each.name} at {each.seconds:.1f} s" for each in entry.phases)
            print(f"{node.name}: {phases}; {entry.bytes_sent:,} B out, {entry.bytes_received:,} in")
