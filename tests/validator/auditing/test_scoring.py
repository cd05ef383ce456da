import math

import pytest
import torch

from protocol.training.linear_step import MOMENTUM, MOMENTUM_SHARE
from protocol.update.rounding import rounded
from validator.auditing.scoring import (
    BAR,
    Finding,
    Replayed,
    added_up,
    fair_bar,
    least_score,
    pooled,
    score,
)

SHAPE = (256, 256)
TRUE, OTHER = torch.randn(2, math.prod(SHAPE), generator=torch.Generator().manual_seed(0))


def scored(sent, true=TRUE, bits=2, usual=0.0):
    return score(rounded(sent, SHAPE, bits), Replayed(true, rounded(true, SHAPE, bits), usual))


@pytest.mark.parametrize("bits", [1, 2, 4, 16])
@pytest.mark.parametrize("error", [0, 0.05, 0.2, 0.5])
def test_the_score_is_that_of_the_unrounded_values_under_any_codec(bits, error):
    wanted = 2 / (2 + error**2)
    assert scored(TRUE + error * OTHER, bits=bits) == pytest.approx(wanted, abs=0.001 + error / 100)


@pytest.mark.parametrize(("factor", "wanted"), [(1, 1), (0, 0), (-1, -1), (0.5, 0.8), (2, 0.8)])
def test_a_wrong_length_lowers_the_score(factor, wanted):
    assert scored(factor * TRUE) == pytest.approx(wanted, abs=0.001)


def test_an_error_in_a_part_that_moved_little_is_held_against_a_usual_length():
    faint, usual = TRUE / 20, float(len(TRUE))
    assert Replayed(faint, faint, usual).is_faint and not Replayed(TRUE, TRUE, usual).is_faint
    assert scored(faint + OTHER / 20, faint, usual=usual) > BAR
    assert scored(faint + OTHER / 5, faint, usual=usual) < BAR


@pytest.mark.parametrize("skipped", [0.03, 0.1, 0.5, 0.9, 1.0])
def test_work_that_is_hard_to_repeat_is_not_blamed_and_earns_less_than_it_cost(skipped):
    sent = (1 - skipped) * TRUE + math.sqrt(skipped * (1 - skipped)) * OTHER
    found = Finding(scored(sent), BAR, least_score(0.0, None), None)
    assert not found.fails and found.credit <= max(1 - 1.2 * skipped, 0.0)
    assert found._replace(least=least_score(0.999, None)).fails
    assert not found._replace(least=least_score(1.0, 0)).fails


@pytest.mark.parametrize("shared", [0, 1, 10])
@pytest.mark.parametrize("steps", [4, 16, 90])
def test_a_shortcut_scores_no_better_in_a_long_send_than_in_a_short_one(steps, shared):
    """Gradients are noise and what they all share, and the shortcut loses a fifth of the noise."""
    dice = torch.Generator().manual_seed(0)
    common, *noises = torch.randn(1 + 60 + steps, 2, 4096, generator=dice)
    momentum, taken = torch.zeros(2, 4096), []
    for kept, lost in noises:
        cheap = shared * 0.2 * common[0] + math.sqrt(0.8) * kept
        gradients = torch.stack([cheap + math.sqrt(0.2) * lost, cheap])
        taken.append(gradients.lerp(momentum.lerp_(gradients, 1 - MOMENTUM), MOMENTUM_SHARE))

    def error(count):
        true, sent = sum(taken[-count:])
        most = added_up([float(each[0].square().sum()) for each in taken[-count:]])
        return 1 - score(sent, Replayed(true, true, most=most))

    assert error(steps) == pytest.approx(error(1), rel=0.15)


@pytest.mark.parametrize("agreement", [0.995, 0.95, 0.8])
def test_a_miner_as_far_from_our_replays_as_they_are_from_each_other_is_paid_in_full(agreement):
    found = Finding(agreement, fair_bar(agreement), least_score(agreement, None), None)
    assert found.credit == 1


def test_noise_is_never_paid_however_our_replays_disagree():
    assert Finding(scored(OTHER), fair_bar(-1.0), least_score(-1.0, None), None).credit == 0


@pytest.mark.parametrize(
    ("scores", "steps", "faint", "passes"),
    [
        ([0.9992, 0.9977, 0.9841, 0.9918], [4] * 4, [], True),  # honest, of SmolLM2 in bfloat16
        ([0.9841], [4], [], False),
        ([0.999, 0.999, 0.999, 0.95], [4] * 4, [], False),
        ([0.999, 0.999, 0.999, 0.98], [1, 1, 1, 40], [], False),
        ([0.999, 0.999, 0.999, 0.5], [99, 99, 99, 1], [], False),
        ([0.999, 0.999, 0.999, 0.98], [4] * 4, [0, 1, 2], False),
        ([0.999, 0.999], [4] * 2, [0, 1], True),
    ],
)
def test_a_replays_other_parts_make_up_for_one_slight_miss(scores, steps, faint, passes):
    replayed = [Replayed(TRUE, TRUE, usual=1e9 * (n in faint)) for n in range(len(scores))]
    findings = [Finding(each, BAR, -1.0, ours) for each, ours in zip(scores, replayed, strict=True)]
    assert all(each.passes for each in pooled(findings, steps)) == passes
