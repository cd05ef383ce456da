import math

import pytest

from protocol.update.config import UpdateConfig
from protocol.update.layout import Layout
from protocol.update.rule import UpdateRule
from tests.protocol.update.rules import noise


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bits", 3),
        ("result_bits", 32),
        ("fragments", 0),
        ("fragments", 65),
        ("steps_per_sync", 0),
        ("outer_rate", 0),
        ("outer_rate", math.nan),
        ("outer_momentum", 1),
        ("lookahead", -1),
        ("parts", 1025),
        ("result_norm", math.nan),
    ],
)
def test_a_bad_setting_is_named_with_its_cure(name, value):
    with pytest.raises(ValueError, match=f"^{name} is .*; use "):
        UpdateConfig(**{name: value})


def test_the_size_arithmetic_matches_real_bytes():
    config, layout = UpdateConfig(1, 4, parts=3), Layout({"w": (400, 512)}, 3)
    rule, size = UpdateRule(config, layout), layout.size
    assert len(rule.encode(layout.whole, noise(size))) == config.contribution_bytes(size) + 8
    assert rule.result_length(layout.whole) == config.result_bytes(size) + 8
    pieces = [rule.piece(noise(span.size)) for span in layout.pieces]
    assert sum(map(len, pieces)) == config.state_bytes(size)
