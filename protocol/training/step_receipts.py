"""A step's receipt: a few bits that it takes the gradients of all of the layers' weights to know.

Rows' receipts prove the passes through the activations, which are two thirds of a step. The rest is
one matrix product for each weight. A count sketch with a sign for every entry cannot be had from
less, and each row of the page leaves a trace in it.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from protocol.training.config import STEP_RECEIPT_BITS
from protocol.training.model.causal_lm import parameters
from protocol.training.model.network import Network
from protocol.training.receipts import random_bits

_SEED = "swarm-node/step-receipts/1"
"""The same for every step, so that any row's sketch can serve as a control for any receipt."""


class StepSketcher:
    """The matrices that train lie end to end, layer by layer, and each bit stands for an equal run
    of them. So a receipt holds in proportion to the work, and each half speaks for its own layers.
    """

    def __init__(self, network: Network, device: torch.device) -> None:
        layers = {id(v): n for n, block in enumerate(network.blocks) for v in block.parameters()}
        matrices = sorted(
            (layers[id(value)], name, value.numel())
            for name, value in parameters(network.model).items()
            if id(value) in layers and value.ndim > 1
        )
        sizes = [size for *_, size in matrices]
        *starts, total = accumulate(sizes, initial=0)
        self.starts = {name: start for (_, name, _), start in zip(matrices, starts, strict=True)}
        self._run = max(math.ceil(total / STEP_RECEIPT_BITS), 1)
        self._length = total // self._run
        self._largest = max(sizes, default=0)
        self._device = device

    def zeros(self) -> Tensor:
        return torch.zeros(STEP_RECEIPT_BITS, dtype=torch.int32, device=self._device)

    def add(self, counts: Tensor, name: str, gradient: Tensor, first: int = 0) -> None:
        """Of a sharded matrix, each rank gives its rows, and the index of their first value."""
        flips = (gradient > 0).flatten() ^ self._mask[first : first + gradient.numel()]
        bucket, lead = divmod(self.starts[name] + first, self._run)
        runs = functional.pad(flips, (lead, -(lead + len(flips)) % self._run)).view(-1, self._run)
        counts[bucket : bucket + len(runs)] += runs.sum(1, dtype=torch.int32)

    def finish(self, counts: Tensor) -> Tensor:
        """Without the last buckets, which a small model leaves empty."""
        return (2 * counts[: self._length] - self._run).float()

    def sketch(self, gradients: Mapping[str, Tensor]) -> Tensor:
        counts = self.zeros()
        for name in self.starts:
            self.add(counts, name, gradients[name])
        return self.finish(counts)

    @cached_property
    def _mask(self) -> Tensor:
        return random_bits(_SEED, self._largest).to(self._device)
