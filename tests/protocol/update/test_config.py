import math

import pytest

from protocol.update.config import UpdateConfig
from protocol.update.layout import Layout
from protocol.update.rule import UpdateRule, WeightedPayload
from tests.protocol.update.rules import NO_CAPS, noise


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("codec", "zip"),
        ("bits", 3),
        ("k", 0),
        ("k", 4096),
        ("result_bits", 32),
        ("feedback_decay", 1.1),
        ("outer_rate", 0),
        ("outer_rate", math.nan),
        ("outer_momentum", 1),
        ("parts", 1025),
        ("mean", "median"),
        ("unsent", "dropped"),
        ("result_norm", math.nan),
    ],
)
def test_a_bad_setting_is_named_with_its_cure(name, value):
    with pytest.raises(ValueError, match=f"^{name} is .*; use "):
        UpdateConfig(**{name: value})


@pytest.mark.parametrize(("codec", "slack"), [("dense", 1), ("sparse", 1.1)])
def test_the_size_arithmetic_matches_real_bytes(codec, slack):
    config = UpdateConfig(codec, parts=3)
    rule = UpdateRule(config, Layout({"w": (200_000,)}, 3))
    payloads = results = pieces = 0
    for index in range(3):
        values = noise(rule.layout.length(index))
        payload = rule.encode(index, values)
        payloads += len(payload)
        results += len(rule.reduce(index, [WeightedPayload(payload, 1, 1)], NO_CAPS))
        pieces += len(rule.first_piece(index, values))
    assert payloads <= config.contribution_bytes(200_000) <= payloads * slack
    assert results <= config.result_bytes(200_000, members=1) <= results * slack
    assert pieces == config.state_bytes(200_000)
