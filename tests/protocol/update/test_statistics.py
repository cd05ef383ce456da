import pytest
import torch

from protocol.base.errors import InvalidError
from protocol.update.config import PRESETS, TUNED
from protocol.update.rule import WeightedPayload
from protocol.update.statistics import RuleWithStatistics

SHAPES = {"weight": (100, 100), "~statistics": (4,)}


@pytest.mark.parametrize("config", [*PRESETS.values(), *TUNED.values()])
def test_statistics_become_the_weighted_mean_under_any_codec_and_outer_step(config):
    rule = RuleWithStatistics(config, SHAPES)
    last = rule.layout.parts - 1
    sent = torch.tensor([[1e12, 1e-9, -4, 0.1], [5e12, 5e-9, 4, 0.1]])
    shares = [
        WeightedPayload(rule.encode(last, values), weight, clip=0.5)
        for values, weight in zip(sent, (0.9, 0.3), strict=True)
    ]
    result, piece = rule.reduce(last, shares, [0, 0]), rule.first_piece(last, torch.ones(4))

    for _ in range(2):
        piece = rule.step(last, piece, result)
        merged = rule.open_piece(last, piece)[0]
        assert merged.tolist() == pytest.approx([2e12, 2e-9, -2, 0.1], rel=1e-6, abs=0)
    assert merged[3] == sent[0, 3]
    assert rule.layout.span(last) == slice(10_000, 10_004)
    assert len(result) == rule.max_result(last) == rule.max_payload(last)
    assert not rule.decode(last, shares[0].payload).any(), "the screening would measure them"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda payload: payload[:-1], "wrong length"),
        (lambda payload: payload[:3], "wrong length"),
        (lambda payload: payload[:-4] + b"\xff" * 4, "non-finite"),
    ],
)
def test_bad_statistics_are_invalid(spoil, cause):
    rule = RuleWithStatistics(PRESETS["dense"], SHAPES)
    last = rule.layout.parts - 1
    with pytest.raises(InvalidError, match=cause):
        rule.stretches(last, spoil(rule.encode(last, torch.ones(4))))
