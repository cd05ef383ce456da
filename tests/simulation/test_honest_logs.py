"""A node says what is so: in its log, its readiness and its verdicts."""

import asyncio
import json
import logging
import re

import pytest
import torch

from node.monitor.advice import advice_for
from node.monitor.status import NodeStatus
from node.monitor.vitals import Vitals
from node.stores.ledger import Ledger
from protocol.base.errors import UnavailableError
from tests.simulation.virtual import PROCESS
from tests.simulation.world import BLOCK_SECONDS, Node, build_miner, simulate

SMALL = {"validators": 1, "miners": 2}


@pytest.fixture
def logs(caplog):
    """Gives a node's log, by its name."""
    lines = []

    def note(record):
        process = PROCESS.get(None)
        lines.append((process and process.node.name, record.getMessage()))

    caplog.set_level(logging.INFO)
    caplog.handler.addFilter(note)
    yield lambda name: "\n".join(text for who, text in lines if who == name)
    caplog.handler.removeFilter(note)


def status_of(node):
    status = NodeStatus(name=node.name, role="", url="")
    Vitals(node.peer, node.role).fill(status)
    return status


def test_a_miner_tells_its_progress_and_a_validator_the_loss_of_round_0(logs):
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        repo = world.repos[world.run.repo]
        entries = json.loads(repo.commits[repo.head]["trainer_state.json"])["log_history"]
        return {each["step"]: each["eval_loss"] for each in entries if "eval_loss" in each}

    losses = simulate(story, **SMALL, step_blocks=5, spec={"publish": {"eval_pages": 1}})
    assert losses[0] == pytest.approx(5.545, abs=0.05)  # of 256 bytes, all equally likely
    assert losses[1] < losses[0]
    assert f"round 0: held-out loss {losses[0]:.3f}" in logs("v0")
    line = r"step 3: loss 5\.\d+, \d+ tokens/s; round 1's boundary is in (\d+) blocks \((\d+) min\)"
    blocks, minutes = map(int, re.search(line, logs("m0")).groups())
    assert minutes == pytest.approx(blocks * BLOCK_SECONDS / 60, abs=0.6)


def test_a_miner_tells_no_progress_beyond_the_last_round(logs):
    async def story(world):
        world.start_all()
        await world.finish_round(1)

    simulate(story, **SMALL, step_blocks=1, spec={"rounds": 1})
    told = [line for line in logs("m0").splitlines() if "tokens/s" in line]
    assert told and all("round 1's boundary" in line for line in told)


def test_a_miner_whose_gradients_are_not_finite_is_told_and_is_not_ready(logs):
    def build(process, shards):
        miner = build_miner(process, shards)
        network = miner.contributor.inner_loop.trainer.network
        next(network.parameters()).register_hook(lambda gradient: gradient * torch.nan)
        return miner

    async def story(world):
        broken = world.add("broken", build)
        await world.reach(world.ledger.head)
        world.start_all()
        await world.reach(world.run.boundary(1) - 1)
        return status_of(broken).trouble, status_of(world.miners[0]).trouble

    trouble, none = simulate(story, **SMALL)
    assert "not finite" in trouble
    assert trouble in logs("broken")
    assert none is None


def test_a_validator_is_not_ready_while_it_drops_out_of_rounds():
    async def story(world):
        (validator,) = world.validators
        world.start_all()
        await world.reach(world.run.start_block + 5)

        async def fail(*_):
            raise UnavailableError("no shard can be read")

        validator.role.steps.builder.build = fail
        await world.finish_round(2)
        failing = status_of(validator)
        del validator.role.steps.builder.build
        await world.finish_round(3)
        return failing, status_of(validator)

    failing, mended = simulate(story, **SMALL)
    assert failing.trouble == "it had to drop out of round 2: no shard can be read"
    assert (failing.run_state.name, failing.swarm_tokens_per_second) == ("stalled", None)
    assert (mended.trouble, mended.run_state.name) == (None, "live")


@pytest.mark.parametrize("phase", ["merge", "close"])
def test_a_validator_that_wakes_from_a_freeze_blames_itself(logs, phase):
    async def story(world):
        (validator,), loop = world.validators, asyncio.get_running_loop()
        world.when(validator, 1, phase, validator.freeze)
        world.when(validator, 1, phase, lambda: loop.call_later(30 * BLOCK_SECONDS, validator.thaw))
        world.start_all()
        await world.finish_round(1)
        assert world.seal(1) is None

    simulate(story, **SMALL)
    assert "(6 min): this machine was frozen" in logs("v0")
    assert not re.search("too few|nobody who announced", logs("v0"))


@pytest.mark.parametrize("away", [0, 8, 40])
def test_a_round_that_was_cut_while_anchoring_is_judged_and_paid(away):
    async def story(world):
        (validator,), loop = world.validators, asyncio.get_running_loop()

        def cut():
            validator.kill()
            loop.call_later(away * BLOCK_SECONDS, validator.start)

        world.when(validator, 1, "anchoring", cut)
        world.start_all()
        await world.finish_round(2)
        return world.statuses(1), world.report(1).shares

    statuses, shares = simulate(story, **SMALL, spec={"incentives": {"audits": 0, "check_rows": 0}})
    assert statuses == dict.fromkeys(["v0", "m0", "m1"], "SUCCESS")
    assert shares[1] == shares[2] == 0.5


def test_earnings_that_a_restart_kept_from_their_replay_wait_for_a_later_one():
    """That needs a burn-in of steps which the validator has followed."""

    async def story(world):
        (validator,) = world.validators
        world.when(validator, 1, "anchoring", lambda: (validator.kill(), validator.start()))
        world.start_all()
        await world.reach(world.run.boundary(1))
        world.step_blocks = 1
        await world.finish_round(3)
        assert world.report(1).accounts[1].waiting
        account = world.report(3).accounts[1]
        assert not account.waiting and account.unvested

    simulate(story, validators=1, miners=1)


def test_the_owners_uid_is_no_dead_miner():
    async def story(world):
        world.start_all()
        world.add("owner")
        await world.finish_round(1)
        return world.verdicts(1)["owner"]

    verdict = simulate(story, **SMALL)
    assert (verdict.status, verdict.code) == ("NON_PARTICIPATING", "owner")
    assert advice_for(verdict).startswith("Nothing")


def test_two_homes_with_one_hotkey_are_told_of_each_other_and_a_restart_is_no_twin(logs):
    async def story(world):
        first, moved = world.miners
        world.start_all()
        await world.reach(world.run.start_block + 20)
        twin = Node(world, "twin", build_miner, inbound=True)
        twin.hotkey, twin.address = first.hotkey, first.address
        world.nodes["twin"] = world.by_peer_id[twin.peer_id] = twin
        twin.start()
        moved.kill()
        moved.port += 100
        moved.start()
        await world.reach(world.block + 60)
        troubles = [status_of(node).trouble for node in (first, twin, moved)]
        twin.kill()
        await world.finish_round(6)
        return troubles, status_of(first).trouble

    troubles, later = simulate(story, **SMALL)
    assert ["another node runs with hotkey" in (each or "") for each in troubles] == [1, 1, 0]
    assert later is None
    assert "It announces /ip4/127.0.0.1/tcp/1003" in logs("m0")
    assert "It announces /ip4/127.0.0.1/tcp/1001" in logs("twin")


def test_nodes_whose_chain_lost_two_rounds_say_so_wait_and_go_on(logs):
    async def story(world):
        world.start_all()
        await world.finish_round(1)
        old = world.ledger.dump()
        await world.finish_round(3)
        for node in world.nodes.values():
            node.kill()
        world.ledger = Ledger.load(old)
        world.start_all()
        await world.reach(world.block + 5)
        trouble = status_of(world.miners[0]).trouble
        await world.finish_round(4)
        return trouble, world.statuses(4)

    trouble, statuses = simulate(story, validators=1, miners=1)
    assert "its chain is behind it" in trouble
    assert "the chain is behind us" in logs("v0")
    assert statuses == {"v0": "SUCCESS", "m0": "SUCCESS"}
