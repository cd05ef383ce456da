import pytest
import torch

from protocol.update.mean import LEAD, usual_steps
from tests.protocol.update.rules import error, merged, noise, rule_of

SIZE = 4096
PLAIN = rule_of({"w": (SIZE,)}, bits=16, result_bits=16, result_norm=0)


def test_members_that_are_alike_give_their_plain_mean():
    members = [noise(SIZE, seed) for seed in range(5)]
    assert error(merged(PLAIN, members), sum(members) / 5) < 1e-3


@pytest.mark.parametrize(
    ("seeds", "share"), [(range(1), 1), (range(8), 0.6), (range(64), 0.6), ([0] * 64, 1)]
)
def test_each_tensors_result_keeps_its_length_on_any_roster_unless_members_agree(seeds, share):
    rule = rule_of({"a": (32, 64), "b": (2048,)}, bits=16, result_bits=16, result_norm=0.6)
    members = torch.stack([noise(SIZE, seed) for seed in seeds])
    members[:, 2048:] *= 100
    for result, sent in zip(merged(rule, members).chunk(2), members.chunk(2, 1), strict=True):
        wanted = sent.mean(0) / sent.mean(0).norm() * share * sent.norm(dim=1).mean()
        assert error(result, wanted) < 0.01


@pytest.mark.parametrize("liars", [1, 3])
@pytest.mark.parametrize("claim", [1, 8, 10**9])
def test_a_minority_moves_the_mean_by_a_bounded_share_whatever_it_sends_or_claims(liars, claim):
    honest, lie = [noise(SIZE, seed) for seed in range(5)], noise(SIZE, "lie")
    result = merged(PLAIN, [*honest, *[lie * 1e4] * liars], [8] * 5 + [claim] * liars)
    assert result @ lie / lie.square().sum() < 2 * LEAD * liars / (5 / 4 + liars)


def test_a_tensor_that_most_left_alone_is_merged_but_bounded():
    rule = rule_of({"a": (SIZE,), "b": (64,)}, bits=16, result_bits=16, result_norm=0)
    members = [torch.cat([noise(SIZE, seed), torch.zeros(64)]) for seed in range(3)]
    members[0][SIZE:] = noise(64)
    assert error(merged(rule, members)[SIZE:], noise(64) / 3) < 1e-3
    members[0][SIZE:] *= 1e4
    assert merged(rule, members)[SIZE:].norm() < 1.05 * LEAD * SIZE**0.5 / 3


def test_each_step_counts_alike_whoever_took_it():
    step = noise(SIZE)
    assert error(merged(PLAIN, [step * 4, step * 4, step], [4, 4, 1]), step * 4) < 1e-3


@pytest.mark.parametrize(
    ("steps", "usual"), [([3], 3), ([4, 1], 4), ([4, 1, 1, 1], 4), ([2, 2, 2, 2, 2, 10**9], 2)]
)
def test_the_usual_member_holds_the_middle_one_of_all_steps(steps, usual):
    assert usual_steps(steps) == usual


def test_a_result_is_shortened_to_its_limit():
    assert error(merged(PLAIN, [noise(SIZE)], max_rms=0.1), noise(SIZE) / 10) < 0.02


@pytest.mark.parametrize("bits", [1, 2, 16])
@pytest.mark.parametrize("limit", [0, 1e-30, 0.1])
def test_the_limit_holds_for_the_rounded_result_even_of_spikes(bits, limit):
    rule = rule_of({"w": (SIZE,)}, bits=16, result_bits=bits)
    assert merged(rule, [noise(SIZE) ** 9], max_rms=limit).double().square().mean() <= limit**2


def test_members_that_cancel_give_zeros():
    assert not merged(rule_of({"w": (SIZE,)}), [noise(SIZE), -noise(SIZE)]).any()
