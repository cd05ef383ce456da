"""The linear inner step: momentum, under a Kronecker preconditioner that all miners share.

For each tensor W with gradient g, and the factors L and R of `factors`:

    m = 0.95·m + 0.05·g
    d = 0.85·m + 0.15·g
    u = L^(-1/2) · d · R^(-1/2)
    W = W - rate · (0.2 · u / rms(u) + weight_decay · W)

Apart from one length for each tensor, the step is linear in the miner's gradients, and all else in
it is public. Three things follow.

- The mean of the miners' steps is the step of their mean gradient, so their noise cancels. Under
  Muon or Adam each miner first amplifies its own noise.
- Steps are white, so they round to two bits with no error buffer.
- A small difference stays small, and momentum forgets it. A validator who starts some steps early
  converges on the miner's path: see `validator.auditing.replay`.

The fixed length keeps the step stable when the factors are stale, and gives `rate` the meaning that
it has under AdamW. `d` holds three times as much of the newest gradient as Nesterov's method would.
That damps the oscillation which momentum and a sync's delay cause together.

Along the vocabulary, and for vectors, the factor is diagonal. Dropout is off, since its masks
cannot be repeated on another kind of device.

A `lean` step takes gradients in bfloat16, as a GPU's passes make them, and stores its momentum in
float16 with a scale. It computes in float32. bfloat16 is too coarse for the momentum: its errors
add up over the steps, and the roots amplify them, early in a run to a tenth of a step.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from protocol.training import factors
from protocol.training.config import InnerConfig
from protocol.training.factors import Factor
from protocol.training.sharding import Sharding, Weight

MOMENTUM = 0.95
MOMENTUM_SHARE = 0.85
STEP_RMS = 0.2
BURN_IN = math.ceil(math.log(0.01) / math.log(MOMENTUM))
"""Steps after which a hundredth of the momentum that a replay lacked is left."""
_TRAVEL = 4.0


def peak_rate(steps: int, width: int) -> float:
    """For a model trained from scratch, with no warm-up and a linear decay to zero.

    Independent steps add up to `rate · √steps`, and a weight's natural size is `1 / √width`. The
    rate keeps the two in proportion. `steps` is the budget over all miners' joint batch, so the
    rate grows as the root of that batch.
    """
    return _TRAVEL / math.sqrt(steps * width)


class LinearStep:
    """Tensors that share a shape and a rate, stepped as one stack.

    A weight's values may have a first dimension more, for several miners that share the factors.
    """

    def __init__(
        self, weights: Sequence[Weight], config: InnerConfig, sharding: Sharding, lean: bool
    ) -> None:
        self.weights = weights
        self._config = config
        self._sharding = sharding
        self._values = [weight.values for weight in weights]
        first, dtype = self._values[0], torch.float16 if lean else None
        self._momentum = first.new_zeros(len(weights), *first.shape, dtype=dtype)
        self._unit = first.new_ones(()) if lean else None
        self.state = {"momentum": list(self._momentum)}
        shape, device = weights[0].shape, self._momentum.device
        *experts, rows, columns = shape if len(shape) > 1 else (math.prod(shape), 1)
        self._shape = (sharding.share(len(weights)), math.prod(experts), rows, columns)
        is_table = len(shape) == 2 and not weights[0].hidden_matrix
        left = factors.DAMPING if columns == 1 else factors.VOCABULARY_DAMPING if is_table else None
        self.factors = [Factor("left", self._shape, device, left, lean=lean)]
        if columns > 1:
            self.factors.append(Factor("right", self._shape, device, lean=lean))

    def step(
        self, gradients: list[Tensor], rate: float | Tensor, divisor: Tensor, skip: Tensor
    ) -> None:
        taken = 1 - skip
        stack = torch.stack(gradients).float().div_(divisor).nan_to_num_(0, 0, 0).mul_(taken)
        whole = self._sharding.gather(self._direction(stack, taken), self._each)
        update = self._as_matrices(whole)
        for factor in self.factors:
            update = factor.apply(update)
        norm = torch.linalg.vector_norm(update, dim=(2, 3, 4), keepdim=True)
        rms = norm / math.sqrt(math.prod(self._each))
        length = taken * (rate * STEP_RMS) / (rms + self._config.epsilon)
        torch.mul(update, length, out=self._as_matrices(whole))
        if self._config.weight_decay and len(self._each) > 1:
            torch._foreach_mul_(self._values, 1 - taken * (rate * self._config.weight_decay))
        torch._foreach_sub_(self._values, self._sharding.scatter(whole, stack).unbind())

    def measure(self, gradients: list[Tensor]) -> None:
        """Add one public row's gradients, or a stack of several rows', to the factors' sample."""
        stack = torch.stack(gradients).float().nan_to_num_(0, 0, 0)
        whole = self._as_matrices(self._sharding.gather(stack, self._each))
        for factor in self.factors:
            factor.add(whole)

    def _direction(self, gradients: Tensor, taken: Tensor) -> Tensor:
        """In the gradients' place."""
        unit = self._unit
        momentum = self._momentum if unit is None else self._momentum.float().mul_(unit)
        momentum.lerp_(gradients, taken * (1 - MOMENTUM))
        if unit is not None:  # A power of two, with which all values fit in float16.
            unit.copy_(momentum.norm().clamp_min(2**-60).log2().ceil().sub(15).exp2())
            torch.div(momentum, unit, out=self._momentum)
        return gradients.lerp_(momentum, MOMENTUM_SHARE)

    @property
    def _each(self) -> tuple[int, ...]:
        return self.weights[0].shape

    def _as_matrices(self, stack: Tensor) -> Tensor:
        return stack.view(self._shape[0], -1, *self._shape[1:])
