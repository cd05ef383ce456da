"""The owner changes a run from a future round, and ends it."""

import json
from collections import defaultdict
from pathlib import Path

import pytest
from transformers import TrainerState

from node.miner.inner_loop import InnerLoop
from node.owner.data.prepare import prepare
from node.owner.launching.amend import amend, rollback_to, take_over
from node.owner.launching.new_data import upload_new_data
from protocol.base.errors import OperatorError
from protocol.commitments.owner import ownership_problem
from protocol.messages import Amendment
from protocol.training.config import RateSchedule
from tests.protocol.runs import key
from tests.simulation import invariants
from tests.simulation.services import SimChain, SimHub
from tests.simulation.world import simulate

SAMPLES = Path(__file__).parents[1] / "samples"


async def amend_as_owner(world, **changes):
    owner = world.nodes.get("owner") or world.add("owner")
    chain = SimChain(world, owner)
    await amend(world.run, Amendment(**changes), world.owner, SimHub(world, None), chain)


async def roll_back(world, number):
    return await rollback_to(world.run, number, SimHub(world, None))


def test_new_coordinators_and_a_new_schedule_hold_from_their_round():
    async def story(world):
        world.start_all()
        successor = world.validators[2]
        schedule = RateSchedule(decay="linear", decay_rounds=1, final_share=0.25)
        await amend_as_owner(
            world, from_round=2, coordinators=(successor.address,), schedule=schedule
        )
        await world.finish_round(2)
        assert world.seal(1).hotkey == world.validators[0].address
        assert world.seal(2).hotkey == successor.address
        assert world.miners[0].role.contributor.inner_loop._rate_factor == 0.25
        invariants.check_safety(world)

    simulate(story, validators=3, miners=2)


def test_a_peer_that_cannot_read_an_amendment_waits_rather_than_guess():
    async def story(world):
        blind = world.miners[0]
        world.start_all()
        await world.reach(world.run.start_block + 5)
        blind.faults.update(["hub down"])
        await amend_as_owner(world, from_round=2, coordinators=(world.validators[1].address,))
        await world.finish_round(2)
        assert blind.peer.state.applied.round < 2
        blind.faults.clear()
        await world.finish_round(4)
        assert world.statuses(4)[blind.name] == "SUCCESS"
        invariants.check_safety(world)

    simulate(story, miners=2)


def test_an_older_node_stops_and_says_why():
    async def story(world):
        world.start_all()
        await amend_as_owner(world, from_round=2, min_version="99.0.0")
        await world.finish_round(1)
        assert world.statuses(1)["m0"] == "SUCCESS"
        await world.finish_round(2)
        assert "round 2 of this run needs swarm-node 99.0.0" in str(world.miners[0].error)

    simulate(story, miners=1, validators=1)


def test_an_amendment_needs_notice_and_the_owners_hotkey():
    async def story(world):
        with pytest.raises(OperatorError, match="from round 2 on"):
            await amend_as_owner(world, from_round=1, rounds=5)
        with pytest.raises(OperatorError, match="only the run's owner"):
            miner = world.miners[0]
            await amend(
                world.run, Amendment(from_round=9), miner.hotkey, None, SimChain(world, miner)
            )

    simulate(story, miners=1, validators=1)


def test_a_finished_run_is_tagged_final_and_nodes_idle_until_a_successor_is_named(tmp_path):
    async def story(world):
        miner = world.miners[0]
        world.start_all()
        await world.finish_round(3)
        steps = miner.steps
        await world.finish_round(4)
        repo = world.repos[world.run.repo]
        assert repo.tags["final"] == repo.tags["sim.3.0"]
        assert invariants.chain_head(world).round == 3
        assert (miner.steps, miner.peer.journal.phase) == (steps, "finished")
        await amend_as_owner(world, from_round=6, successor="owner/next")
        await world.reach(world.block + 15)
        assert miner.successor == world.validators[0].successor == "owner/next"
        return repo.commits[repo.tags["final"]], world.run.boundary(3)

    spec = {"rounds": 3, "publish": {"checkpoint_every": 2, "eval_pages": 2}}
    files, boundary = simulate(story, miners=1, validators=1, spec=spec)
    assert json.loads(files["config.json"])["last_allreduce_block"] == boundary

    (tmp_path / "state.json").write_bytes(files["trainer_state.json"])
    state = TrainerState.load_from_json(tmp_path / "state.json")
    sample = json.loads((SAMPLES / "trainer_state.json").read_text())
    assert state.global_step == state.max_steps == 3
    assert json.loads(files["trainer_state.json"]).keys() == sample.keys()
    kinds = {frozenset(entry) for entry in state.log_history}
    assert kinds == {frozenset(entry) for entry in sample["log_history"]}


def test_an_amendment_straight_after_another_keeps_both():
    async def story(world):
        world.start_all()
        await amend_as_owner(world, from_round=3, min_version="0.0.1")
        world.run.amendments = ()
        await amend_as_owner(world, from_round=3, rounds=9)
        await world.reach(world.block + 12)
        assert len(world.miners[0].peer.run.amendments) == 2

    simulate(story, miners=1, validators=1)


def test_a_run_goes_on_from_the_round_that_it_is_rolled_back_to(caplog):
    async def story(world):
        asleep, late = world.miners[1], world.add("late")
        await world.reach(world.ledger.head)
        world.start_all()
        late.kill()
        await world.finish_round(4)
        with pytest.raises(OperatorError, match=r"no checkpoint of round 3.*as round 4 was"):
            await roll_back(world, 3)
        asleep.kill()
        target = await roll_back(world, 2)
        await amend_as_owner(world, from_round=7, rollback=target)
        await world.finish_round(5)
        asleep.start()
        late.start()
        await world.finish_round(7)
        assert world.seal(7).previous == target and world.seal(6) is None
        assert len(world.seal(7).roster) == 3
        for member in world.seal(7).roster:  # none claims work that was done on the void rounds
            claim = json.loads(world.blobs[member.manifest.digest])["message"]
            assert min(claim["block_list"]) >= world.run.boundary(5)
        assert world.seal(7).turn == 3
        invariants.one_state_after_each_record(world)
        invariants.miners_differ_by_their_unmerged_work(world)
        repo = world.repos[world.run.repo]
        assert json.loads(repo.commits[repo.head]["swarm.json"])["checkpoint"] == 7

    simulate(story, miners=2)
    assert "rolled the run back to round 2; it goes on with round 7" in caplog.text


@pytest.mark.parametrize("change", ["swap", "takeover"])
def test_a_new_owner_takes_the_run_over_with_its_amendments_and_the_old_has_no_say(change):
    async def story(world):
        run, hub, old = world.run, SimHub(world, None), world.owner.ss58_address
        world.start_all()
        await amend_as_owner(world, from_round=3, coordinators=(world.validators[1].address,))
        if change == "swap":
            world.swap_hotkey(heir := world.nodes["owner"], "heir")
        else:
            world.ledger.set_owner((heir := world.add("heir")).address)
        await world.finish_round(2)
        chain, run.amendments = SimChain(world, heir), ()

        def problem():
            return ownership_problem(run, heir.address, world.ledger.commitments(world.block))

        assert "--take-over-from" in problem()
        with pytest.raises(OperatorError, match="first take it over"):
            await amend(run, Amendment(from_round=9), heir.hotkey, hub, chain)
        with pytest.raises(OperatorError, match="only the run's owner"):
            await amend(run, Amendment(from_round=9), key("owner"), hub, chain)
        assert (await take_over(run, old, heir.address, hub, chain)).count == 1
        assert problem() is None
        await amend(run, Amendment(from_round=5, rounds=5), heir.hotkey, hub, chain)
        fresh = world.miners[0]
        fresh.kill()
        fresh.wipe()
        fresh.start()
        await world.finish_round(6)
        last = world.seals[invariants.chain_head(world).digest].message
        assert (last.turn, last.hotkey) == (5, world.validators[1].address)
        assert fresh.address in last.members and fresh.peer.journal.phase == "finished"

    simulate(story, miners=1)


def test_more_seats_hold_from_their_round_and_nodes_log_the_change(caplog):
    caplog.set_level("INFO")

    async def story(world):
        world.start_all()
        await amend_as_owner(world, from_round=2, seats=3)
        await world.finish_round(2)
        invariants.check_safety(world)
        return [len(world.seal(number).roster) for number in (1, 2)]

    assert simulate(story, validators=1, miners=3, spec={"roster": {"seats": 2}}) == [2, 3]
    assert caplog.messages.count("the owner has amended the run from round 2: seats 3") == 4


def test_seats_that_would_break_the_hubs_budget_are_refused():
    async def story(world):
        with pytest.raises(OperatorError, match="with 1024 seats the Hub would get"):
            await amend_as_owner(world, from_round=2, seats=1024)
        assert not world.run.amendments

    spec = {"roster": {"seats": 2}, "publish": {"gb_per_day": 0.65}}
    simulate(story, validators=1, miners=0, spec=spec)


def test_new_data_is_trained_on_tried_and_audited_from_its_round(tmp_path, monkeypatch):
    (tmp_path / "new.txt").write_text("".join(f"WORD {n:X} OF NEW TEXT\n" for n in range(1500)))
    prepare([str(tmp_path / "new.txt")], tmp_path / "new", shard_tokens=2000)
    texts, step = defaultdict(bytes), InnerLoop._train

    async def story(world):
        def noting(loop, page, *rest):
            texts[world.run.round_at(world.block) + 1] += bytes(page.flatten().tolist())
            return step(loop, page, *rest)

        monkeypatch.setattr(InnerLoop, "_train", noting)
        world.start_all()
        data = await upload_new_data(world.run, tmp_path / "new", SimHub(world, None), tmp_path)
        with pytest.raises(OperatorError, match="amend from round 3 on"):
            await amend_as_owner(world, from_round=2, data=data)
        await amend_as_owner(world, from_round=3, data=data)
        await world.finish_round(2)
        world.miners[0].kill()
        world.miners[0].wipe()
        world.miners[0].start()
        await world.finish_round(4)
        invariants.check_safety(world)
        corpus = world.validators[0].role.steps.worker._corpus
        tried = [corpus.fresh_page("trial", n * 46, "", 0).flatten().tolist() for n in (2, 3)]
        return world.statuses(4), [world.report(n).audits for n in (2, 3, 4)], tried

    everybody = {"incentives": {"audits": 8, "check_rows": 0}}
    statuses, audits, tried = simulate(story, validators=1, miners=2, step_blocks=9, spec=everybody)
    assert [b"times" in texts[number] for number in (1, 2, 4)] == [True, True, False]
    assert [b"TEXT" in texts[number] for number in (1, 2, 3)] == [False, False, True]
    assert [bytes(each).isupper() for each in tried] == [False, True]
    assert (statuses["m0"], statuses["m1"]) == ("SUCCESS", "SUCCESS")
    audits = [audit for each in audits for audit in each]
    assert all(audit.passed for audit in audits)
    assert any(audit.round >= 3 and audit.outcome == "passed" for audit in audits), audits


def test_new_data_of_another_tokenizer_is_refused_before_it_is_uploaded(tmp_path):
    (tmp_path / "new.txt").write_text("some text\n" * 500)
    tokenizer = str(SAMPLES.parent / "cases" / "tokenizer")
    prepare([str(tmp_path / "new.txt")], tmp_path / "new", tokenizer=tokenizer)

    async def story(world):
        with pytest.raises(OperatorError, match="another tokenizer"):
            await upload_new_data(world.run, tmp_path / "new", SimHub(world, None), tmp_path)
        assert list(world.repos) == [world.run.repo]

    simulate(story, validators=1, miners=0)
