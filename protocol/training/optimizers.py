"""AdamW and Muon, in steps that clip, skip a non-finite gradient, and never wait for the device."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from protocol.training.config import InnerConfig
from protocol.training.devices import has_bfloat16
from protocol.training.memory import STACK_VALUES
from protocol.training.model.causal_lm import hidden_matrices, parameters

FUSED_DEVICES = ("cpu", "cuda")
"""Where the fused AdamW is known to clip and skip. Elsewhere a step waits for its norm."""
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_RMS = 0.2

Orthogonalise = Callable[[Tensor, tuple[int, ...]], Tensor]
"""Takes this process's rows of a stack of matrices, and one whole matrix's shape."""


@dataclass(frozen=True)
class Weight:
    """A parameter, and the rows of it that this process updates: all, unless it is sharded."""

    name: str
    shape: tuple[int, ...]
    values: Tensor
    rate_scale: float
    hidden_matrix: bool


def describe(model: nn.Module, local: Callable[[Tensor], Tensor] = Tensor.detach) -> list[Weight]:
    """The model's parameters in flat order, with its `learning_rate_scales()` if it has them."""
    scales: Mapping[str, float] = getattr(model, "learning_rate_scales", dict)()
    matrices = hidden_matrices(model)
    return [
        Weight(name, tuple(value.shape), local(value), scales.get(name, 1.0), name in matrices)
        for name, value in parameters(model).items()
    ]


def orthogonalise(stack: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Bring every matrix's singular values near 1, by a quintic Newton-Schulz iteration."""
    tall = shape[0] > shape[1]
    x = stack / torch.linalg.matrix_norm(stack, keepdim=True).clamp_min(1e-12)
    x = x.mT if tall else x
    if has_bfloat16(x.device):
        x = _iterate(x.bfloat16())
    else:
        x = _iterate_on_gram(x) if max(shape) >= 2 * min(shape) else _iterate(x)
    return x.mT if tall else x


def _iterate(x: Tensor) -> Tensor:
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """The same iteration, touching the long side only twice. bfloat16 is too coarse for it."""
    a, b, c = _NEWTON_SCHULZ
    gram, factors = torch.bmm(x, x.mT), list[Tensor]()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        if factors:
            gram = torch.bmm(torch.bmm(factors[-1], gram), factors[-1])
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return torch.bmm(reduce(torch.bmm, reversed(factors)), x)


class _AdamW:
    """Parameters that share a rate and a decay, under torch's fused kernel."""

    def __init__(self, weights: Sequence[Weight], config: InnerConfig) -> None:
        self.weights = weights
        self._config = config
        self._values = [weight.values for weight in weights]
        self.state = {
            "mean": [torch.zeros_like(values) for values in self._values],
            "square": [torch.zeros_like(values) for values in self._values],
            "steps": [values.new_zeros(()) for values in self._values],
        }

    def step(self, gradients: list[Tensor], rate: float, divisor: Tensor, skip: Tensor) -> None:
        is_fused = divisor.device.type in FUSED_DEVICES
        if not is_fused:
            if skip:
                return
            torch._foreach_div_(gradients, divisor)
        adamw(
            self._values,
            gradients,
            self.state["mean"],
            self.state["square"],
            [],
            self.state["steps"],
            fused=is_fused,
            grad_scale=divisor if is_fused else None,
            found_inf=skip if is_fused else None,
            amsgrad=False,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            lr=rate,
            weight_decay=self._config.weight_decay if len(self.weights[0].shape) > 1 else 0.0,
            eps=self._config.epsilon,
            maximize=False,
        )


class _Muon:
    """Matrices that share a shape and a rate, orthogonalised as one stack."""

    def __init__(
        self, weights: Sequence[Weight], config: InnerConfig, orthogonalise: Orthogonalise
    ) -> None:
        self.weights = weights
        self._config = config
        self._orthogonalise = orthogonalise
        self._values = [weight.values for weight in weights]
        self._momentum = self._values[0].new_zeros(len(weights), *self._values[0].shape)
        self.state = {"momentum": list(self._momentum)}

    def step(self, gradients: list[Tensor], rate: float, divisor: Tensor, skip: Tensor) -> None:
        shape, beta, taken = self.weights[0].shape, self._config.muon_momentum, 1 - skip
        stack = torch.stack(gradients).div_(divisor).nan_to_num_(0, 0, 0).mul_(taken)
        self._momentum.lerp_(stack, taken * (1 - beta))
        nesterov = stack.lerp_(self._momentum, beta)
        # An orthogonal matrix has an RMS of 1 / sqrt(its longer side).
        length = taken * (rate * _ADAMW_RMS * math.sqrt(max(shape)))
        update = stack.copy_(self._orthogonalise(nesterov, shape)).mul_(length)
        if self._config.weight_decay:
            torch._foreach_mul_(self._values, 1 - taken * (rate * self._config.weight_decay))
        torch._foreach_sub_(self._values, update.unbind())


class InnerOptimizer:
    """AdamW throughout; or Muon on hidden matrices, and AdamW on all else."""

    def __init__(
        self,
        weights: Sequence[Weight],
        config: InnerConfig,
        orthogonalise: Orthogonalise = orthogonalise,
    ) -> None:
        self._config = config
        plain: dict[object, list[Weight]] = defaultdict(list)
        matrices: dict[object, list[Weight]] = defaultdict(list)
        for weight in weights:
            if config.optimizer == "muon" and weight.hidden_matrix:
                matrices[weight.rate_scale, weight.shape].append(weight)
            else:
                plain[weight.rate_scale, len(weight.shape) > 1].append(weight)
        self._groups: list[_AdamW | _Muon] = [_AdamW(group, config) for group in plain.values()]
        for group in matrices.values():
            count = max(STACK_VALUES // math.prod(group[0].shape), 1)
            self._groups += [
                _Muon(group[start : start + count], config, orthogonalise)
                for start in range(0, len(group), count)
            ]

    def step(self, gradients: Mapping[str, Tensor], norm: Tensor, rate_factor: float) -> None:
        """Clip by the gradients' joint norm, and step. If it is not finite, nothing changes."""
        skip = norm.isfinite().logical_not().float()
        divisor = (norm / (self._config.clip_norm or math.inf)).clamp_min(1)
        for group in self._groups:
            rate = self._config.learning_rate * rate_factor * group.weights[0].rate_scale
            group.step([gradients[weight.name] for weight in group.weights], rate, divisor, skip)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, as `<parameter>/<kind>`. All zeros is a fresh optimizer."""
        return {
            f"{weight.name}/{kind}": tensor
            for group in self._groups
            for kind, tensors in group.state.items()
            for weight, tensor in zip(group.weights, tensors, strict=True)
        }
