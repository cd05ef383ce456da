"""Rules and values for the tests of this package."""

import hashlib

import numpy as np
import torch
from hypothesis import strategies as st

from protocol.update.config import UpdateConfig
from protocol.update.layout import Layout
from protocol.update.rule import Sent, UpdateRule

ODD = [(), (0,), (4, 0), (1,), (7,), (300,), (5, 96), (3, 576), (70, 8), (2, 257), (2, 3, 33)]
MODELS = st.dictionaries(st.text("abc", min_size=1, max_size=3), st.sampled_from(ODD)).map(
    lambda shapes: shapes | {"b.bias": (3,)}
)


def rule_of(shapes, fragments=1, **settings):
    layout = Layout(shapes, 1, fragments, has_statistics="~statistics" in shapes)
    return UpdateRule(UpdateConfig(**settings), layout)


def merged(rule, members, steps=None, **limits):
    """The decoded result of one sync of the whole model."""
    span, steps = rule.layout.whole, steps or [1] * len(members)
    sent = [Sent(rule.encode(span, each), n) for each, n in zip(members, steps, strict=True)]
    return rule.decode_result(span, rule.reduce(span, sent, **limits))


def noise(size, seed=0):
    """Bell-shaped with unit variance, and the same under any version of any library."""
    raw = hashlib.shake_128(str(seed).encode()).digest(8 * size)
    sums = np.frombuffer(raw, "<i2").reshape(size, 4).sum(axis=1, dtype=np.int32)
    return torch.from_numpy(sums.astype(np.float32) / np.float32(37837))


def error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())
