import math
from dataclasses import replace
from statistics import fmean, pstdev

import pytest
import torch

from node.devnet.misbehaving.cheats import decode
from protocol.training.config import InnerConfig
from protocol.update.rule import UpdateRule
from tests.validator.miniature import TINY, Bench, Worker
from tests.validator.records import audit, key, merged, played
from validator.auditing.mark_test import Auditor, fit_of
from validator.history import History
from validator.history.standing import grade_audits
from validator.measuring.inputs import Claim
from validator.measuring.row_losses import RowLosses

STEPS = 8


@pytest.fixture(scope="module")
def bench():
    """Past the first steps, in which all pages teach the same."""
    model = TINY | {"hidden_size": 64, "intermediate_size": 128}
    bench = Bench(model, inner=InnerConfig(batch_size=4, sequence_length=32))
    for _ in range(2):
        bench.seal(bench.screen([Worker(bench, 9).work(50)]))
    bench.sent = Worker(bench, 0).work(STEPS)
    bench.claims = [Claim(bench.base.round, "hash", STEPS)]
    return bench


def examine(bench, uid, update, claims=None, entropy="a"):
    others = [1, 2, 3]
    tokens = STEPS * bench.spec.inner.page_tokens
    history = played([merged(u, tokens) for u in others], [audit(u) for u in others])
    contribution = bench.contribution(uid, update, STEPS)
    claims = bench.claims if claims is None else claims
    measured = bench.auditor.measure(3, bench.base, contribution, claims, entropy)
    return grade_audits(history, [measured], {key(uid): tokens})[0]


def test_real_work_shows_on_its_own_pages_and_the_audit_repeats(bench):
    found = examine(bench, 0, bench.sent)
    assert found.passed
    assert found.fit > 4 * found.error
    assert found.extra_gain > 0
    assert found == examine(bench, 0, bench.sent) != examine(bench, 0, bench.sent, entropy="b")


def test_the_same_work_fails_under_another_hotkey_or_block(bench):
    stolen = examine(bench, 5, bench.sent)
    assert not stolen.passed
    assert "Train on every page" in stolen.reason
    assert not examine(bench, 0, bench.sent, [Claim(bench.base.round, "other", STEPS)]).passed


def test_all_claimed_blocks_are_sampled(bench):
    padded = [Claim(0, "none", 0), *bench.claims, Claim(7, "never read", 9 * STEPS)]
    whole = examine(bench, 0, bench.sent, padded[:2])
    assert examine(bench, 0, bench.sent, padded).fit < whole.fit / 2


def test_a_vast_claim_costs_no_more_rows(bench):
    assert examine(bench, 0, bench.sent, [Claim(1, "hash", 2**32 - 1)] * 64).rows == 32


def test_what_cannot_be_measured_fails_with_its_reason(bench):
    broken = examine(bench, 0, torch.full_like(bench.weights, math.inf))
    assert (broken.passed, "non-finite" in broken.reason) == (False, True)
    assert not examine(bench, 0, bench.sent, [Claim(1, "hash", 0)]).passed
    assert not examine(bench, 0, torch.zeros_like(bench.weights)).passed


def test_work_shows_from_fresh_weights_where_plain_gains_show_little():
    model = TINY | {"hidden_size": 64, "intermediate_size": 128}
    bench = Bench(model, inner=InnerConfig(batch_size=4, sequence_length=32))
    contribution = bench.contribution(0, Worker(bench, 0).work(STEPS), STEPS)
    found = bench.auditor.measure(1, bench.base, contribution, [Claim(0, "hash", STEPS)], "a")
    rows = [bench.corpus.page(key(uid), 0, "hash", n) for uid in (0, 1) for n in range(STEPS)]
    plain = RowLosses(bench.rule, bench.parts[2], bench.base, torch.cat(rows)).gains(contribution)
    assert found.fit > 3 * found.error > fit_of(plain, 4 * STEPS)[0]


def test_an_update_of_the_output_layer_alone_leaves_no_mark(bench):
    """It takes no backward pass, and so a third of the work."""
    update, head = decode(bench.rule, bench.sent), math.prod(bench.shapes["lm_head.weight"])
    assert next(iter(bench.shapes)) == "lm_head.weight"
    update[head:] = 0
    found = examine(bench, 0, update)
    assert found.extra_gain > 0
    assert (found.fit, found.passed) == (0, False)


def test_an_audit_leaves_the_evaluator_as_it_found_it(bench):
    examine(bench, 0, bench.sent, entropy="not seen yet")
    weights = list(bench.parts[2].network.parameters())
    assert not any(weight.requires_grad or weight.grad is not None for weight in weights)


def test_the_first_round_s_audits_are_held_against_each_other():
    measured = [
        audit(uid, 0.7 * bool(uid), expected=0).model_copy(update={"rows": 32}) for uid in range(4)
    ]
    idle, *busy = grade_audits(History(), measured, {key(uid): 1000 for uid in range(4)})
    assert not idle.passed
    assert all(each.passed and each.expected > 0.5 for each in busy)


def gains(seed, shared=0.0):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(64, 16, generator=generator)
    return (values + shared * torch.randn(64, 1, generator=generator)).double()


@pytest.mark.parametrize("shared", [0, 3], ids=["independent tokens", "whole rows alike"])
def test_the_stated_error_is_the_real_spread_of_a_fit_by_chance(shared):
    fits, errors = zip(*(fit_of(gains(seed, shared), 32) for seed in range(300)), strict=True)
    assert abs(fmean(fits)) < 0.03
    assert pstdev(fits) == pytest.approx(fmean(errors), rel=0.15)


@pytest.mark.parametrize("learned", [(slice(8), slice(16)), (slice(32), slice(4))])
def test_a_quarter_learned_by_heart_shows_as_a_quarter(learned):
    def fit(seed):
        values = gains(seed)
        values[learned] += 1e6
        return fit_of(values, 32)[0]

    assert fmean(map(fit, range(50))) == pytest.approx(0.25, abs=0.04)


def draws(members, audits, rounds):
    auditor, history = Bench(audits=audits).auditor, History()
    hotkeys = [key(uid) for uid in range(members)]
    for round in range(1, rounds + 1):
        drawn = auditor.draw(round, hotkeys, history, str(round))
        assert len(set(drawn)) == min(audits, members)
        uids = [hotkeys.index(hotkey) for hotkey in drawn]
        history = played([merged(u) for u in range(members)], map(audit, uids), start=history)
        yield uids


@pytest.mark.parametrize(("members", "audits"), [(3, 8), (5, 1), (20, 3), (64, 8)])
def test_the_draw_reaches_everyone_in_the_stated_time(members, audits):
    bound = math.ceil(2 * members / audits) + 1
    rounds = list(draws(members, audits, 3 * bound))
    for start in range(2 * bound):
        assert {uid for uids in rounds[start : start + bound] for uid in uids} == {*range(members)}


def test_nobody_is_safe_just_after_an_audit():
    rounds = list(draws(12, 4, 60))
    again = {uid for n in range(1, 60) for uid in rounds[n] if uid in rounds[n - 1]}
    assert len(again) >= 10


def test_a_fit_is_less_sure_where_unsent_progress_stays_in_the_weights():
    def error(unsent):
        bench = Bench(update={"codec": "sparse"})
        rule = UpdateRule(replace(bench.rule.config, unsent=unsent), bench.rule.layout)
        auditor = Auditor(bench.spec, rule, *bench.parts[2:])
        contribution = bench.contribution(0, bench.noise())
        return auditor.measure(1, bench.base, contribution, [Claim(0, "hash", 10)], "e").error

    assert error("weights") == pytest.approx(math.hypot(error("buffer"), 0.15))
