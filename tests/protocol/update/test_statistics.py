import pytest
import torch

from protocol.base.errors import InvalidError
from tests.protocol.update.rules import merged, noise, rule_of

SHAPES = {"weight": (10, 100), "~statistics": (4,)}


@pytest.mark.parametrize("bits", [1, 16])
def test_statistics_become_the_weighted_mean_under_any_codec_and_outer_step(bits):
    rule = rule_of(SHAPES, bits=bits, result_bits=bits, outer_rate=0.7)
    sent = torch.tensor([[1e12, 1e-9, -4, 0.1], [5e12, 5e-9, 4, 0.1]])
    members = [torch.cat([noise(1000, seed), each]) for seed, each in enumerate(sent)]
    result = merged(rule, members, [3, 1], max_rms=0.01)
    weights, momentum = torch.ones(1004), torch.zeros(1004)

    for _ in range(2):
        rule.step(rule.layout.whole, weights, momentum, result)
        public = rule.public(weights, momentum)[1000:]
        assert public.tolist() == pytest.approx([2e12, 2e-9, -2, 0.1], rel=1e-6, abs=0)
    assert public[3] == sent[0, 3]
    assert result[:1000].norm() / 1004**0.5 <= 0.01


def test_a_part_may_hold_nothing_but_statistics():
    rule = rule_of({"~statistics": (4,), "weight": (1,)})
    span = rule.layout.pieces[-1]
    rule.check(span, payload := rule.encode(span, noise(4)))
    assert rule.decode(span, payload).equal(noise(4))


def test_a_statistic_that_is_not_finite_is_refused():
    rule = rule_of(SHAPES)
    payload = rule.encode(rule.layout.whole, torch.ones(1004))
    with pytest.raises(InvalidError, match="non-finite"):
        rule.check(rule.layout.whole, payload[:-4] + b"\xff" * 4)
