import math
import random

import pytest
import torch

from node.devnet.misbehaving.cheats import encode
from protocol.base.schema import as_reason
from protocol.training.config import InnerConfig
from protocol.training.model.causal_lm import unflatten
from protocol.update.rule import WeightedPayload
from tests.validator.miniature import TINY, Bench, Worker
from tests.validator.records import audit, key, merged, played
from validator.history import History
from validator.history.standing import grade_audits
from validator.measuring.inputs import Claim
from validator.screening.screener import Screener

SPARSE = {"codec": "sparse", "outer_rate": 1, "outer_momentum": 0}
EXACT = {"bits": 16, "result_bits": 16}


@pytest.fixture
def bench():
    """One round into a run, and with no forward passes: the updates here are made up."""
    bench = Bench(check_rows=0)
    bench.last = alike(bench, 6)
    bench.seal(bench.screen(bench.last))
    return bench


def alike(bench, count, cosine=0.15):
    common = bench.noise()
    return [cosine**0.5 * common + (1 - cosine) ** 0.5 * bench.noise() for _ in range(count)]


def refused(screening):
    assert all(reason == as_reason(reason) for reason in screening.rejections.values())
    return [uid for uid in range(16) if key(uid) in screening.rejections]


def test_the_reduced_parts_are_those_of_the_accepted_alone(bench):
    updates = [*alike(bench, 3), torch.full_like(bench.weights, math.nan)]
    screening = bench.screen(updates, steps=[10, 20, 5, 10])
    assert [member.hotkey for member in screening.accepted] == [key(0), key(1), key(2)]
    assert "non-finite" in screening.rejections[key(3)]
    for index, part in enumerate(screening.reduced):
        shares = [
            WeightedPayload(encode(bench.rule, update)[index], member.weight, member.clip)
            for update, member in zip(updates, screening.accepted, strict=False)
        ]
        assert part == bench.rule.reduce(index, shares, screening.caps)


def test_a_flaw_in_the_last_part_is_found(bench):
    updates = alike(bench, 2)
    *first, last = encode(bench.rule, updates[1])
    assert refused(bench.screen([updates[0], [*first, last[:-1]]])) == [1]


@pytest.mark.parametrize("count", [0, 2])
def test_with_nothing_usable_nobody_is_accepted(bench, count):
    screening = bench.screen([torch.zeros_like(bench.weights)] * count)
    assert (screening.accepted, refused(screening)) == ((), list(range(count)))


def test_no_claim_or_norm_buys_much_more_than_the_median(bench):
    updates = alike(bench, 5)
    member = bench.screen([50 * updates[0], *updates[1:]], [10**9, 10, 10, 10, 10]).accepted[0]
    assert (member.weight, 50 * member.clip) == pytest.approx((1.5, 1.5), rel=0.05)


@pytest.mark.parametrize("update", [EXACT, SPARSE], ids=["dense", "sparse"])
def test_a_spike_moves_its_coordinate_no_further_than_others_move_theirs(update):
    bench = Bench(update=update, check_rows=0)
    updates, spike = alike(bench, 4), torch.zeros_like(bench.weights)
    spike[7] = updates[0].norm() / 3
    screening = bench.screen([*updates, spike])
    assert len(screening.accepted) == 5
    moved = bench.rule.decode_result(0, screening.reduced[0])[7]
    assert moved < 2 * torch.stack(updates).abs().max() < spike[7] / 2


def test_a_norm_far_from_the_claim_is_refused(bench):
    first, second, *rest = alike(bench, 6)
    updates = [100 * first, 0.1 * second, *rest]
    assert refused(bench.screen(updates)) == [0, 1]
    assert refused(bench.screen(updates, skipped=1)) == [0]
    assert refused(bench.screen(updates, steps=[200, 1, 10, 10, 10, 10])) == []


def test_a_rescaled_and_noised_copy_of_an_earlier_round_is_refused(bench):
    bench.seal(bench.screen(alike(bench, 6)))
    screening = bench.screen([2 * bench.last[3] + bench.noise(), *alike(bench, 5)])
    assert refused(screening) == [0]
    assert f"{key(3)[:8]}'s contribution to round 1" in screening.rejections[key(0)]


def test_a_miner_may_resemble_its_last_contribution_but_not_replay_it(bench):
    again = bench.last[0]
    assert refused(bench.screen([again + 0.4 * bench.noise(), *alike(bench, 5)])) == []
    assert refused(bench.screen([2 * again + 0.05 * bench.noise(), *alike(bench, 5)])) == [0]


def test_a_third_of_the_miners_do_not_cover_for_each_other(bench):
    copies = [each + 0.3 * bench.noise() for each in bench.last[3:]]
    assert refused(bench.screen([*copies, *alike(bench, 6)])) == [0, 1, 2]


def test_twins_are_both_refused(bench):
    updates = alike(bench, 5)
    assert refused(bench.screen([*updates, updates[1] + 0.5 * bench.noise()])) == [1, 5]


def test_among_four_miners_a_close_pair_is_honest_and_a_copy_is_not(bench):
    pair, others = alike(bench, 2, cosine=0.96), alike(bench, 2)  # 0.89, once they are rounded
    assert refused(bench.screen([*pair, *others])) == []
    assert refused(bench.screen([pair[0], 2 * pair[0], *others], skipped=1)) == [
        0,
        1,
    ]


def test_an_echo_of_the_global_update_is_refused_even_after_a_restart(bench):
    bench.screener = Screener(*bench.parts)
    echo = 2 * torch.stack(bench.last).mean(0) + 0.2 * bench.noise()
    screening = bench.screen([echo, *alike(bench, 5)])
    assert refused(screening) == [0]
    assert "global update" in screening.rejections[key(0)]


def test_miners_that_are_all_alike_are_no_copiers(bench):
    assert refused(bench.screen(alike(bench, 6, cosine=0.95))) == []


def test_work_from_a_skipped_round_may_come_again(bench):
    updates = alike(bench, 4)
    bench.screen(updates)
    assert refused(bench.screen([updates[0], *alike(bench, 3)], skipped=1)) == []


def test_a_failed_audit_keeps_a_miner_out(bench):
    history = played([merged(0), merged(1)], [audit(1, passed=False)])
    assert refused(bench.screen(alike(bench, 3), history=history)) == [1]


def head_update(bench, harmless):
    """Adding one vector to every row of the head changes no prediction."""
    update = torch.zeros_like(bench.weights)
    head = unflatten(update, bench.shapes)["lm_head.weight"]
    values = 400 * bench.noise()[: head.numel()].view_as(head)
    head.copy_(values[0] if harmless else values)
    return update


def test_a_merge_that_harms_the_model_is_sealed_without_the_culprit():
    bench = Bench(update=EXACT)
    updates = [head_update(bench, harmless=uid != 2) for uid in range(4)]
    screening = bench.screen(updates, steps=[2] * 4)
    assert (refused(screening), len(screening.accepted)) == ([2], 3)
    assert "raises the loss" in screening.rejections[key(2)]
    assert screening.reduced == bench.screen([*updates[:2], updates[3]], steps=[2] * 3).reduced


def test_a_ruinous_merge_with_no_culprit_skips_the_round_and_blames_nobody():
    bench = Bench(update=EXACT)
    screening = bench.screen([head_update(bench, harmless=False) for _ in range(3)], [2] * 3)
    assert (screening.accepted, refused(screening)) == ((), [])


GPT2 = {"model_type": "gpt2", "vocab_size": 256, "n_embd": 16, "n_layer": 1, "n_head": 2}


@pytest.mark.parametrize(
    ("model", "optimizer", "update", "steps", "budget"),
    [
        (TINY, "muon", {}, [1, 2], {"audits": 1, "audit_rows": 2, "check_rows": 0}),
        (TINY, "muon", EXACT, [1, 2], {}),
        (TINY, "muon", SPARSE, [1, 8, 20], {}),
        (GPT2, "adamw", {}, [1, 8, 20], {}),
    ],
    ids=["least budget", "uncompressed", "sparse", "gpt2"],
)
def test_honest_miners_of_any_speed_are_never_blamed(model, optimizer, update, steps, budget):
    inner = InnerConfig(optimizer, batch_size=4, sequence_length=16)
    bench, history, dice = Bench(model, update, inner, **budget), History(), random.Random(0)
    workers = [Worker(bench, uid) for uid in range(4)]
    for round in range(1, 9):
        taken = [dice.choice(steps) for _ in range(dice.randint(1, 4))]
        updates = [worker.work(count) for worker, count in zip(workers, taken, strict=False)]
        screening = bench.screen(updates, taken, history)
        assert (len(screening.accepted), screening.rejections) == (len(taken), {})
        sent = [bench.contribution(uid, updates[uid], n) for uid, n in enumerate(taken)]
        measured = [
            bench.auditor.measure(round, bench.base, c, [Claim(round - 1, "hash", n)], "")
            for c, n in zip(sent, taken, strict=True)
        ]
        audits = grade_audits(history, measured, {c.hotkey: c.tokens for c in sent})
        assert all(each.passed for each in audits)
        history = history.after(round, [merged(u, c.tokens) for u, c in enumerate(sent)], audits)
        bench.seal(screening)


def test_among_miners_that_are_all_alike_only_a_near_copy_is_refused(bench):
    updates = alike(bench, 6, cosine=0.97)
    assert refused(bench.screen([*updates, updates[1] + 0.06 * bench.noise()])) == []
    assert refused(bench.screen([*updates, 2 * updates[1]])) == [1, 6]
