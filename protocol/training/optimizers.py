"""The inner optimizers. A step clips, skips a non-finite gradient, and never waits for the device.

AdamW and Muon are here, and the linear step is in `linear_step`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from protocol.training.config import InnerConfig
from protocol.training.devices import has_bfloat16
from protocol.training.linear_step import LinearStep
from protocol.training.memory import STACK_VALUES
from protocol.training.model.causal_lm import hidden_matrices, parameters
from protocol.training.sharding import UNSHARDED, Sharding, Weight

FUSED_DEVICES = ("cpu", "cuda")
"""Where the fused AdamW is known to clip and skip. Elsewhere a step waits for its norm."""
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_RMS = 0.2


def describe(model: nn.Module, local: Callable[[Tensor], Tensor] = Tensor.detach) -> list[Weight]:
    """The model's parameters in flat order, with its `learning_rate_scales()` if it has them."""
    scales: Mapping[str, float] = getattr(model, "learning_rate_scales", dict)()
    matrices = hidden_matrices(model)
    return [
        Weight(name, tuple(value.shape), local(value), scales.get(name, 1.0), name in matrices)
        for name, value in parameters(model).items()
    ]


def is_lean(inner: InnerConfig, device: torch.device) -> bool:
    """Whether gradients and momentum are stored in 16 bits: under the linear step, on any GPU."""
    return inner.optimizer == "kron" and (device.type != "cpu" or has_bfloat16(device))


def orthogonalise(stack: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Bring every matrix's singular values near 1, by a quintic Newton-Schulz iteration."""
    tall = shape[0] > shape[1]
    x = stack / torch.linalg.matrix_norm(stack, keepdim=True).clamp_min(1e-12)
    x = (x.mT if tall else x).flatten(0, -3)
    if has_bfloat16(x.device):
        x = _iterate(x.bfloat16())
    else:
        x = _iterate_on_gram(x) if max(shape) >= 2 * min(shape) else _iterate(x)
    return torch.unflatten(x.mT if tall else x, 0, stack.shape[:-2])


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

    def step(
        self, gradients: list[Tensor], rate: float | Tensor, divisor: Tensor, skip: Tensor
    ) -> None:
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


class Muon:
    """Matrices that share a shape and a rate, orthogonalised as one stack."""

    def __init__(self, weights: Sequence[Weight], config: InnerConfig, sharding: Sharding) -> None:
        self.weights = weights
        self.momentum_share = config.muon_momentum
        """Of a step's direction; the rest is the newest gradient. This much is Nesterov's."""
        self._config = config
        self._sharding = sharding
        self._values = [weight.values for weight in weights]
        self._momentum = self._values[0].new_zeros(len(weights), *self._values[0].shape)
        self.state = {"momentum": list(self._momentum)}

    def step(
        self, gradients: list[Tensor], rate: float | Tensor, divisor: Tensor, skip: Tensor
    ) -> None:
        shape, beta, taken = self.weights[0].shape, self._config.muon_momentum, 1 - skip
        stack = torch.stack(gradients).div_(divisor).nan_to_num_(0, 0, 0).mul_(taken)
        self._momentum.lerp_(stack, taken * (1 - beta))
        whole = self._sharding.gather(stack.lerp_(self._momentum, self.momentum_share), shape)
        # An orthogonal matrix has an RMS of 1 / sqrt(its longer side).
        length = taken * (rate * _ADAMW_RMS * math.sqrt(max(shape)))
        update = stack.copy_(self._sharding.scatter(orthogonalise(whole, shape), stack)).mul_(
            length
        )
        if self._config.weight_decay:
            torch._foreach_mul_(self._values, 1 - taken * (rate * self._config.weight_decay))
        torch._foreach_sub_(self._values, update.unbind())


class InnerOptimizer:
    """AdamW or the linear step throughout; or Muon on hidden matrices, and AdamW on all else."""

    def __init__(
        self,
        weights: Sequence[Weight],
        config: InnerConfig,
        sharding: Sharding = UNSHARDED,
        *,
        lean: bool = False,
    ) -> None:
        self._config = config
        plain: dict[object, list[Weight]] = defaultdict(list)
        stacked: dict[object, list[Weight]] = defaultdict(list)
        is_linear = config.optimizer == "kron"
        for weight in weights:
            if is_linear or (config.optimizer == "muon" and weight.hidden_matrix):
                stacked[weight.rate_scale, weight.shape, weight.hidden_matrix].append(weight)
            else:
                plain[weight.rate_scale, len(weight.shape) > 1].append(weight)
        self.groups: list[_AdamW | Muon | LinearStep] = [
            _AdamW(group, config) for group in plain.values()
        ]
        kind = partial(LinearStep, lean=lean) if is_linear else Muon
        for group in stacked.values():
            # A whole tensor for each rank, or the others would hold factors of padding.
            count = max(STACK_VALUES // math.prod(group[0].shape), 1) * sharding.count
            self.groups += [
                kind(group[start : start + count], config, sharding)
                for start in range(0, len(group), count)
            ]
        self._linear = [group for group in self.groups if isinstance(group, LinearStep)]
        self._factors = [factor for group in self._linear for factor in group.factors]

    def step(
        self, gradients: Mapping[str, Tensor], norm: Tensor, rate_factor: float | Tensor
    ) -> None:
        """Clip by the gradients' joint norm, and step. If it is not finite, nothing changes."""
        skip = norm.isfinite().logical_not().float()
        divisor = (norm / (self._config.clip_norm or math.inf)).clamp_min(1)
        for group in self.groups:
            rate = self._config.learning_rate * rate_factor * group.weights[0].rate_scale
            group.step([gradients[weight.name] for weight in group.weights], rate, divisor, skip)

    def refresh_factors(self, samples: Iterable[Mapping[str, Tensor]], fresh: bool = False) -> None:
        """For the linear step, from the gradients of public rows at the public weights."""
        for factor in self._factors:
            factor.begin(fresh=fresh)
        for gradients in samples:
            for group in self._linear:
                group.measure([gradients[weight.name] for weight in group.weights])
            del gradients  # or the next row's would lie beside them
        for factor in self._factors:
            factor.finish()

    def roots(self) -> list[Tensor]:
        """The live roots of the linear step's factors."""
        return [factor.root for factor in self._factors]

    def factor_state(self) -> list[Tensor]:
        """The live tensors of the factors, with all that a refresh leans on."""
        return [tensor for factor in self._factors for tensor in factor.state]

    def state(self) -> dict[str, Tensor]:
        """The live tensors, as `<parameter>/<kind>`. All zeros is a fresh optimizer."""
        return {
            f"{weight.name}/{kind}": tensor
            for group in self.groups
            for kind, tensors in group.state.items()
            for weight, tensor in zip(group.weights, tensors, strict=True)
        }
