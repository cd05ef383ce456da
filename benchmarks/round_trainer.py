"""A trainer that stands in for a GPU, so that five nodes fit on two cores."""

import random
import time

import torch
from torch import Tensor
from transformers import PretrainedConfig

from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.trainer import Trainer

STEP_SECONDS = 0.1
SLICES = 16
"""A step moves one slice of the weights, which takes about a millisecond."""
STEP_SIZE = 4e-4
SHARED = 0.5
"""Gives two miners' updates a cosine near 0.2, as real training does."""
_OFFSETS = 2**20


class SleepingTrainer(Trainer):
    """Sleeps in place of its passes. Its weights, optimizer state and their copies are real."""

    def __init__(self, config: PretrainedConfig, inner: InnerConfig, miner: int) -> None:
        super().__init__(config, inner, LocalConfig(device="cpu"))
        self._slices = self._flat.chunk(SLICES)
        seeded = torch.Generator().manual_seed(0)
        self._noise = torch.randn(len(self._slices[0]) + _OFFSETS, generator=seeded)
        self._own = random.Random(miner)
        self._size = STEP_SIZE * (1 + miner / 10)
        self._steps = 0

    def step(self, page: Tensor, rate_factor: float) -> None:
        time.sleep(STEP_SECONDS)
        weights, shared = self._slices[self._steps % SLICES], random.Random(self._steps)
        for source, size in ((self._own, self._size), (shared, SHARED * self._size)):
            weights.add_(self._noise[source.randrange(_OFFSETS) :][: len(weights)], alpha=size)
        self._tally.add(page, torch.ones(()), torch.ones(()))
        self._steps += 1
