"""The demo's cheating peers, in the real loops. Whether cheating pays is the benchmark's matter."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from benchmarks.incentives import ONE_LAYER
from benchmarks.incentives_swarm import TOY
from node.devnet.misbehaving.cheating import Shirker, cheater_for
from node.devnet.misbehaving.cheats import CHEATS, Cheat
from node.miner.loop import Miner
from protocol.base.errors import OperatorError
from protocol.training.data.pages import PageStream
from protocol.training.trainer import Trainer
from tests.simulation.world import LOCAL, SPEC, SimTrainingThread, simulate
from validator.auditing import replay
from validator.auditing.replays import STRIKES
from validator.history.vesting import Vesting
from validator.sealing.harm import HarmCheck

CAUGHT = ("narrow", "ungated", "thinned", "poison", "inflated")
PAGES = {"batch_size": 4, "sequence_length": 32}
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


@pytest.mark.soak
def test_subtle_cheats_earn_nothing_unless_they_deliver_the_same_update(monkeypatch):
    async def story(world):
        nodes = await start_with(world, "coasting", "guessing", "drifter", "amnesiac", "eight-bit")
        await world.finish_round(4)
        return {e.name for e in (*nodes, world.miners[0]) if world.report(4).shares.get(e.uid)}

    monkeypatch.setattr(Vesting, "chance", lambda self, earned, stake: 0.999 if stake else 1)
    spec = {"model": TOY | ONE_LAYER, "inner": SPEC["inner"] | PAGES}
    paid = simulate(story, sample_tokens=256, validators=1, miners=1, step_blocks=3, spec=spec)
    assert paid - {"eight-bit"} == {"m0"}  # float8 lies about at the bar


def test_honest_miners_pass_among_a_majority_of_cheaters_and_are_paid_alike():
    audits, shares, _ = crowd()
    scores = [audit.score for audit in (*audits["m0"], *audits["m1"]) if not audit.lapsed]
    assert len(scores) >= 2 and min(scores) > 0.99
    assert shares["m0"] == pytest.approx(shares["m1"], rel=0.1) and shares["m0"]


def test_a_claim_of_more_steps_than_its_trace_holds_earns_nothing():
    _, shares, verdicts = crowd()
    assert verdicts[2]["unsent"].tokens == 2 * verdicts[2]["m0"].tokens
    assert "its trace ends before" in verdicts[2]["unsent"].reason and shares["unsent"] == 0


def test_a_round_with_no_trace_earns_nothing():
    verdict = crowd()[2][2]["deserter"]
    assert verdict.tokens and verdict.earned == 0 and "served no trace" in verdict.reason


def test_three_whole_rounds_with_no_trace_bar_the_miner(monkeypatch):
    async def story(world):
        (node,) = await start_with(world, "deserter")
        await world.finish_round(3)
        return audits_of(world, node, 3)

    monkeypatch.setitem(CHEATS, "deserter", replace(CHEATS["deserter"], period=1))
    audits = simulate(story, validators=1, miners=2, replays=False)
    assert [each.round for each in audits if "no valid trace" in each.reason] == [3]


def test_a_reducer_that_favours_itself_is_named_and_those_it_leaves_out_lose_nothing():
    async def story(world):
        await start_with(world, "favouring")
        await world.finish_round(2)
        return world.verdicts(1), world.verdicts(2)

    first, second = simulate(story, validators=1, miners=2, step_blocks=4, spec=MOSTLY_MLP)
    assert "left out most of the others" in second["favouring"].reason
    assert [second[name].reduced for name in ("favouring", "m0")] == [False, True]
    earned = first["m0"].earned + second["m0"].earned
    assert earned > 0.9 * (first["m0"].tokens + second["m0"].tokens)


def test_a_cheater_that_one_validator_has_caught_fails_with_the_other_too():
    async def story(world):
        (cheater,) = await start_with(world, "poison")
        await world.reach(world.run.boundary(1))
        auditor = world.validators[1].role.steps.auditor
        draw = auditor._draw
        auditor._draw = lambda n, key, *rest, **more: (
            key == cheater.address or draw(n, key, *rest, **more)
        )
        await world.finish_round(3)
        return [audits_of(world, cheater, 3, each) for each in world.validators]

    own, repeated = simulate(story, miners=1, step_blocks=8)
    failures = [[each.stretch for each in audits if not each.passed] for audits in (own, repeated)]
    assert len(failures[0]) == 1 and failures[0] == failures[1]


def test_those_who_poison_a_round_that_is_undone_are_found_and_the_run_goes_on(monkeypatch):
    async def rise(self, base, seal, entropy):
        return 1.0 if seal.round == 2 else 0.0

    async def story(world):
        (poisoner,) = await start_with(world, "flicker")  # honest in round 1
        await world.finish_round(4)
        assert world.seal(2) is None and world.seal(4).members == {world.miners[0].address}
        failed = [each.round for each in audits_of(world, poisoner, 4) if not each.passed]
        assert failed == [2]
        assert world.report(4).shares == {world.miners[0].uid: 1.0}
        assert world.verdicts(4)["m0"].earned

    monkeypatch.setattr(HarmCheck, "rise", rise)
    simulate(story, validators=1, miners=1, step_blocks=6)


def test_a_member_that_is_merged_and_never_shows_a_trace_loses_its_seat(monkeypatch):
    async def story(world):
        await start_with(world, "deserter")
        await world.finish_round(STRIKES + 2)
        return world.verdicts(STRIKES + 2)

    monkeypatch.setitem(CHEATS, "deserter", replace(CHEATS["deserter"], period=1))
    verdicts = simulate(story, validators=1, miners=1, step_blocks=8)
    assert (verdicts["deserter"].code, verdicts["m0"].code) == ("barred", "merged")


@pytest.mark.parametrize("fault", ["wrong", "no memory"])
def test_a_fault_of_the_validators_machine_fails_nobody(monkeypatch, fault):
    def step(self, page, rate_factor):
        if not any(self is node.role.steps.worker._trainer for node in validators):
            return true_step(self, page, rate_factor)
        if fault == "no memory":
            raise OperatorError("cuda:0 has too little memory")
        return true_step(self, page.flip(1), rate_factor)

    async def story(world):
        validators.extend(world.validators)
        world.start_all()
        await world.finish_round(2)
        validators.clear()
        # A replay that could not be made is tried a round later, and no report waits for that.
        await world.finish_round(5)
        audits = [audit for node in world.miners for audit in audits_of(world, node, 5)]
        assert world.report(1).shares == {} and all(audit.passed for audit in audits)
        accounts = world.report(5).accounts.values()
        assert [each.waiting for each in accounts] == [{}, {}], "once it is mended, all is paid"

    true_step, validators = Trainer.step, []
    monkeypatch.setattr(Trainer, "step", step)
    simulate(story, validators=1, miners=2, step_blocks=8)


def test_a_validator_with_no_share_of_the_compute_replays_only_newcomers():
    async def story(world):
        world.start_all()
        await world.finish_round(4)
        return [[audit.round for audit in audits_of(world, node, 4)] for node in world.miners]

    spec = {"incentives": SPEC["incentives"] | {"replay_share": 0.0}}
    assert simulate(story, validators=1, miners=3, step_blocks=8, spec=spec) == [[1]] * 3


def test_a_stake_is_held_while_its_replay_has_lapsed_and_a_later_fault_fails_nobody(monkeypatch):
    def step(self, page, rate_factor):
        is_faulty = any(self is node.role.steps.worker._trainer for node in faulty)
        return true_step(self, page.flip(1) if is_faulty else page, rate_factor)

    async def story(world):
        world.start_all()
        await world.finish_round(1)
        assert len(world.report(1).shares) == 2
        faulty.extend(world.validators)
        await world.finish_round(4)
        assert world.report(4).shares == {}
        faulty.clear()
        await world.finish_round(5)
        assert all(e.credit == 1 for node in world.miners for e in audits_of(world, node, 5))
        assert len(world.report(5).shares) == 2

    true_step, faulty = Trainer.step, []
    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(Vesting, "of", lambda spec: Vesting(16, 1))
    monkeypatch.setattr(Vesting, "chance", lambda self, earned, stake: 0.999 if stake else 1)
    monkeypatch.setattr(Vesting, "vouches", lambda self, stake, *_: bool(stake))
    simulate(story, validators=1, miners=2, step_blocks=16)


@pytest.mark.soak
def test_work_that_nobody_can_repeat_is_paid_in_full_unless_it_came_in_long_sends(monkeypatch):
    def erratic_step(self, page, rate_factor):
        true_step(self, page, rate_factor)
        self.add_to_weights(rate_factor * 1.5e-4 * torch.randn(len(self._flat), generator=dice))

    async def story(world):
        (late,) = await start_with(world, "late")
        await world.finish_round(2)
        found = (audits_of(world, node, 2) for node in (*world.miners, late))
        return [[each for each in audits if not each.lapsed] for audits in found]

    true_step, dice = Trainer.step, torch.Generator().manual_seed(0)
    monkeypatch.setattr(Trainer, "step", erratic_step)
    monkeypatch.setitem(CHEATS, "late", Cheat(sends_every=4))
    *usual, late = simulate(story, validators=1, miners=2, step_blocks=3, spec=MOSTLY_MLP)
    for audits in usual:
        assert audits and all(each.score < 0.99 and each.credit == 1 for each in audits)
    assert late and all(each.passed and each.credit < 1 for each in late)


def test_a_miner_whose_replays_disagree_is_paid_nothing_and_then_barred(monkeypatch):
    async def story(world):
        (cheater,) = await start_with(world, "noise")
        await world.finish_round(STRIKES)
        return audits_of(world, cheater, STRIKES), world.report(STRIKES).accounts[cheater.uid]

    monkeypatch.setattr(replay, "least_score", lambda *_: -1.0)
    audits, account = simulate(story, validators=1, miners=1, step_blocks=16)
    assert [(each.credit, each.lapsed) for each in audits if each.passed] == [(0, False)] * STRIKES
    assert account.barred and not (account.waiting or account.unvested or account.vested)


def test_what_was_merged_before_a_kill_is_paid_after_it():
    async def story(world):
        world.start_all()
        await world.reach(world.run.boundary(2) - 16)
        world.miners[0].kill()
        world.miners[0].start()
        await world.finish_round(2)
        assert all(each.outcome == "passed" for each in audits_of(world, world.miners[0], 2))
        return world.verdicts(2), world.run.spec.inner.page_tokens

    verdicts, page = simulate(story, validators=1, miners=2, step_blocks=4)
    assert verdicts["m1"].earned > 10 * page
    assert verdicts["m0"].earned >= verdicts["m1"].earned - 3 * page
