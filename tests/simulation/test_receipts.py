"""Receipts in the real loops: made, kept, served, checked, paid by and explained."""

import logging

from node.miner import receipt_book
from node.tools.explain.explanation import explain_from
from node.tools.explain.wording import sections
from protocol.training.config import InnerConfig
from tests.simulation.test_cheaters import add, start
from tests.simulation.world import SPEC, simulate
from validator.auditing import round_audit

OPTIONS = {
    "validators": 1,
    "miners": 2,
    "step_blocks": 10,
    "spec": {
        "model": SPEC["model"] | {"max_position_embeddings": 64, "num_hidden_layers": 2},
        "inner": {"batch_size": 8, "sequence_length": 32, "learning_rate": 0.001},
    },
}


def checks(world, round):
    return {world.by_address[each.hotkey].name: each for each in world.report(round).receipts}


def assert_true(check):
    assert (check.false, check.paid) == (0, 1) and check.rows >= 16, check
    assert check.cosine > 0.7


def test_false_receipts_earn_nothing_bar_their_miner_and_are_explained():
    async def story(world):
        cheaters = [add(world, kind) for kind in ("boast", "braggart")]
        await start(world)
        await world.finish_round(3)
        assert_true(checks(world, 3)["m0"])
        assert world.verdicts(3)["boast"].code == "barred"
        assert not {node.uid for node in cheaters} & world.report(3).shares.keys()
        reports = [world.report(n) for n in (1, 2, 3)]
        said = sections(explain_from(world.run.spec, reports, cheaters[0].address))
        row = checks(world, 1)["boast"].false_rows[0]
        assert f"block {row.block} page {row.page} row {row.row}" in said["Receipts"][-1][1]
        share = " ".join(text for _, text in said["Share"])
        assert "receipts cost it pay in 1 of those 1" in share and "is paid there" not in share

    simulate(story, **OPTIONS)


def test_receipts_outlast_a_restart_and_a_skipped_round():
    async def story(world):
        miner, validator = world.miners[0], world.validators[0]
        world.start_all()
        await world.finish_round(1)
        validator.kill()
        await world.reach(world.run.round(2).end + 4)
        validator.start()
        await world.reach(world.run.boundary(3) - 2)
        await miner.role.contributor.save()
        miner.kill()
        miner.start()
        await world.finish_round(3)
        verdicts = world.verdicts(3)
        assert verdicts["m0"].tokens >= verdicts["m1"].tokens > 6 * world.run.spec.inner.page_tokens
        for check in checks(world, 3).values():
            assert_true(check)

    simulate(story, **OPTIONS)


def test_a_claim_stops_at_its_limit_and_stays_true(monkeypatch, caplog):
    monkeypatch.setattr(
        receipt_book, "MAX_RECEIPTS_BYTES", 2 * InnerConfig(batch_size=8).receipts_bytes
    )

    async def story(world):
        world.start_all()
        await world.finish_round(2)
        assert world.verdicts(2)["m0"].tokens == 2 * world.run.spec.inner.page_tokens
        assert_true(checks(world, 2)["m0"])

    simulate(story, **OPTIONS)
    assert "a claim holds 2 steps at most" in caplog.text


def test_a_validator_with_no_time_says_so_and_shows_the_work_as_unproven(monkeypatch, caplog):
    monkeypatch.setattr(round_audit.RoundAudit, "_deadline", lambda self: 0)

    async def story(world):
        world.start_all()
        await world.finish_round(1)
        report = world.report(1)
        assert (report.checks.missed_audits, report.checks.missed) == (1, 3)
        said = sections(explain_from(world.run.spec, [report], world.miners[0].address))
        assert said["Receipts"] == [
            ("round 1", "unproven: it was not checked: we had no time left")
        ]
        assert any("unproven in 1 of" in text for _, text in said["Share"])

    with caplog.at_level(logging.WARNING):
        simulate(story, **OPTIONS)
    assert "left undone: 1 mark test(s), and the receipts of 2 member(s)" in caplog.text


def test_steps_that_are_thrown_away_with_diverged_weights_are_not_claimed():
    async def story(world):
        miner = world.miners[0]
        world.start_all()
        await world.reach(world.run.boundary(2) - 2)
        contributor = miner.role.contributor
        contributor.inner_loop.trainer.write_weights(contributor.feedback.ref * float("nan"))
        await world.finish_round(3)
        assert world.verdicts(2)["m0"].rejected
        assert_true(checks(world, 3)["m0"])

    simulate(story, **OPTIONS | {"step_blocks": 2})
