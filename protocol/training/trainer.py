"""Inner steps on one device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import PretrainedConfig

from protocol.errors import InvalidError
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.devices import autocast, choose_device, place_flat
from protocol.training.model import blank_model, parameters
from protocol.training.optimizers import InnerOptimizer, describe


@dataclass(frozen=True)
class StepStats:
    steps: int
    tokens: int
    loss: float
    """The mean over the steps that were not skipped, like `grad_norm`; 0 if there were none."""
    grad_norm: float
    skipped: int = 0
    """Steps that changed nothing, because their gradient was not finite."""


class InnerTrainer(Protocol):
    """Call it from one thread at a time. Weights go in and out as flat weights."""

    def step(self, page: Tensor, rate_share: float) -> None: ...

    def take_stats(self) -> StepStats: ...

    def read_weights(self, out: Tensor) -> None: ...

    def write_weights(self, flat: Tensor) -> None: ...

    def add_to_weights(self, flat_delta: Tensor) -> None: ...

    def optimizer_state(self) -> dict[str, Tensor]: ...

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None: ...

    def reset_optimizer(self) -> None: ...

    def close(self) -> None: ...


class Trainer:
    def __init__(
        self, model_config: PretrainedConfig, inner: InnerConfig, local: LocalConfig
    ) -> None:
        self.device = choose_device(local.device)
        self.micro_batch = local.micro_batch or inner.batch_size
        self._model = blank_model(model_config).train()
        self._flat = place_flat(self._model, self.device)
        self._parameters = parameters(self._model)
        self._optimizer = InnerOptimizer(describe(self._model), inner)
        self._sums = torch.zeros(3, device=self.device)
        self._steps = self._tokens = 0

    def step(self, page: Tensor, rate_share: float) -> None:
        loss = torch.zeros((), device=self.device)
        for rows in page.to(self.device, non_blocking=True).split(self.micro_batch):
            with autocast(self.device):
                logits = self._model(input_ids=rows[:, :-1], use_cache=False).logits
                part = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), rows[:, 1:].flatten()
                ) * (len(rows) / len(page))
            part.backward()
            loss += part.detach()
        gradients = {}
        for name, value in self._parameters.items():
            gradients[name] = torch.zeros_like(value) if value.grad is None else value.grad
            value.grad = None
        norm = torch.nn.utils.get_total_norm(gradients.values(), foreach=True)
        self._optimizer.step(gradients, norm, rate_share)
        self._sums += torch.stack([loss, norm, torch.ones_like(norm)]).where(norm.isfinite(), 0)
        self._steps += 1
        self._tokens += page[:, 1:].numel()

    def take_stats(self) -> StepStats:
        loss, norm, taken = self._sums.tolist()
        count = max(taken, 1)
        stats = StepStats(
            self._steps, self._tokens, loss / count, norm / count, self._steps - int(taken)
        )
        self._sums.zero_()
        self._steps = self._tokens = 0
        return stats

    def read_weights(self, out: Tensor) -> None:
        out.copy_(self._flat)

    def write_weights(self, flat: Tensor) -> None:
        self._flat.copy_(flat)

    def add_to_weights(self, flat_delta: Tensor) -> None:
        self._flat.add_(flat_delta.to(self.device))

    def optimizer_state(self) -> dict[str, Tensor]:
        return {key: value.to("cpu", copy=True) for key, value in self._optimizer.state().items()}

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        live = self._optimizer.state()
        if {k: v.shape for k, v in live.items()} != {k: v.shape for k, v in state.items()}:
            raise InvalidError("the optimizer state is of another model or optimizer")
        for key, value in live.items():
            value.copy_(state[key])

    def reset_optimizer(self) -> None:
        for value in self._optimizer.state().values():
            value.zero_()

    def close(self) -> None:
        self._model.zero_grad()
