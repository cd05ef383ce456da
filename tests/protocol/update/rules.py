"""Rules and values for the tests of this package."""

import hashlib
import math

import numpy as np
import torch

from protocol.update.config import UpdateConfig
from protocol.update.layout import Layout
from protocol.update.rule import UpdateRule

NO_CAPS = [math.inf]


def one_part(size, **settings):
    return UpdateRule(UpdateConfig(**settings), Layout({"w": (size,)}, 1))


def noise(size, seed=0):
    """Bell-shaped with unit variance, and the same under any version of any library."""
    raw = hashlib.shake_128(str(seed).encode()).digest(8 * size)
    sums = np.frombuffer(raw, "<i2").reshape(size, 4).sum(axis=1, dtype=np.int32)
    return torch.from_numpy(sums.astype(np.float32) / np.float32(37837))


def error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())
