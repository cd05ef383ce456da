"""The 256 UIDs of a real subnet's checkpoint, where 57 of the 58 that joined failed."""

import json
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import pytest

from node.devnet.misbehaving.miners import Idle
from protocol.messages import records
from protocol.swarm.fetching import Fetcher
from tests.simulation import invariants
from tests.simulation.chaos import Fault, Storm
from tests.simulation.world import SCREENED, build_miner, simulate

SAMPLE = Path(__file__).parents[1] / "samples" / "llama-1b.config.json"
FAILURES = [
    ("kill", "seal"),
    ("kill", "sending"),
    ("freeze", "contribute"),
    ("freeze", "sending"),
    ("serves wrong bytes", "sending"),
    ("truncates", "sending"),
]


async def populate(world):
    """The validator takes the place of one idle UID, since the sample does not say which it was."""
    counts = Counter(json.loads(SAMPLE.read_text())["all_reduce_scores"].values())
    idle = partial(build_miner, contributor=Idle)
    joiners = [world.add(f"j{n}") for n in range(counts["SUCCESS"] + counts["FAIL"])]
    idlers = [world.add(f"i{n}", idle) for n in range(counts["NON_PARTICIPATING"] - 1)]
    for number in range(counts["NOT_ALIVE"]):
        world.add(f"d{number}")
    await world.reach(world.ledger.head)
    for node in (*world.validators, *joiners, *idlers):
        node.start()
    return joiners


@pytest.mark.soak
def test_all_58_succeed_and_then_a_failing_third_costs_only_itself():
    async def story(world):
        joiners = await populate(world)
        failing, storm = joiners[::3], Storm(world)
        for place, node in enumerate(failing):
            kind, step = FAILURES[place % len(FAILURES)]
            storm.schedule(Fault(kind, node.name, 2, step, blocks=60))
        await world.finish_round(2)

        first, second = world.statuses(1), world.statuses(2)
        assert len(first) == 256
        assert Counter(first.values()) == {"SUCCESS": 59, "NON_PARTICIPATING": 122, "NOT_ALIVE": 75}
        assert [first[node.name] for node in joiners] == ["SUCCESS"] * 58
        assert len(storm.spells) == len(failing) == 20
        assert [second[node.name] for node in joiners if node not in failing] == ["SUCCESS"] * 38
        # What a member had merged before it failed still counts.
        assert {second[node.name] for node in failing} >= {"FAIL", "NOT_ALIVE"}
        invariants.check_safety(world)
        invariants.check_rates(world)
        invariants.check_nobody_honest_is_caught(world)
        assert len(world.report(1).audits) == 8

    model = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "model_type": "llama"}
    model |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16}
    spec = {
        "model": model,
        "update": {"fragments": 2},
        "incentives": SCREENED["incentives"] | {"audits": 8},
    }
    simulate(story, validators=1, miners=0, spec=spec, step_blocks=12)


@pytest.mark.parametrize("is_relay_lying", [False, True])
def test_a_seal_spreads_down_a_tree_and_a_false_relay_costs_nobody_else(
    monkeypatch, is_relay_lying
):
    monkeypatch.setattr(records, "FAN_OUT", 2)
    download, sources = Fetcher.download, defaultdict(list)

    async def noted(self, holder, request, limit):
        blob = await download(self, holder, request, limit)
        sources[request.digest].append(holder)
        return blob

    async def story(world):
        world.start_all()
        await world.reach(world.run.boundary(1))
        relay = world.validators[0].peer.log.entries[-1].roster.seats[0].hotkey
        world.by_address[relay].faults["serves wrong bytes"] = int(is_relay_lying)
        await world.finish_round(1)
        holders = sources[world.validators[0].peer.state.seal_of(1).ref.digest]
        assert len(holders) == 6
        assert holders.count(world.validators[0].address) == (4 if is_relay_lying else 2)
        others = [node for node in world.miners if node.address != relay]
        assert [world.statuses(1)[node.name] for node in others] == ["SUCCESS"] * 5

    monkeypatch.setattr(Fetcher, "download", noted)
    simulate(story, validators=1, miners=6, replays=False)
