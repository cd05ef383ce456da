"""Inner steps on one device."""

import gc
import logging
import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from transformers import PretrainedConfig

from protocol.base.platform import gpu
from protocol.training import devices
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.data.batch import Batch, loss_share
from protocol.training.evaluator import Evaluator
from protocol.training.model.causal_lm import (
    blank_model,
    check_fits,
    model_size,
    parameters,
)
from protocol.training.model.network import Network, place_flat
from protocol.training.optimizers import InnerOptimizer, describe, is_lean
from protocol.training.steps import (
    STRETCH_VALUES,
    ReplayTrainer,
    StepStats,
    Tally,
    check_page,
    drop_gradients,
    give_up_bfloat16,
    in_other_precision,
    precisions_agree,
    sum_in_bfloat16,
    take_gradients,
)

log = logging.getLogger(__name__)


class Trainer(ReplayTrainer):
    """Its weights are zeros until `write_weights`.

    Given an evaluator to work `beside`, it takes no room for a model of its own.
    """

    def __init__(
        self,
        model_config: PretrainedConfig,
        inner: InnerConfig,
        local: LocalConfig,
        beside: Evaluator | None = None,
    ) -> None:
        check_fits(model_config, inner.sequence_length)
        self.device = devices.choose_device(local.device)
        model = beside.network.model if beside else blank_model(model_config)
        self._flat = beside.flat if beside else place_flat(model, self.device)
        self._parameters = parameters(model)
        lean = is_lean(inner, self.device)
        for parameter in self._parameters.values():
            parameter.requires_grad_()
            if lean:
                parameter.register_post_accumulate_grad_hook(sum_in_bfloat16)
        try:
            self.network = beside.network if beside else Network(model, compile=local.compile)
            self.network.train(inner.has_dropout)
            self.optimizer = InnerOptimizer(described := describe(model), inner, lean=lean)
        except torch.OutOfMemoryError as error:
            raise devices.out_of_memory(self.device) from error
        self.weights = {weight.name: weight.values for weight in described}
        """The live tensors, on the device."""
        self.least_rate_scale = min(weight.rate_scale for weight in described)
        self.network.checkpointing = local.activation_checkpointing
        fit = local.micro_batch or devices.guess_micro_batch(
            self.device,
            model_size(model),
            inner.sequence_length,
            local.activation_checkpointing,
            reserve=self._flat.nbytes // (2 if lean else 1),  # For the gradients.
        )
        self.micro_batch = min(fit, inner.batch_size)
        self._tally = Tally(self.device)
        self._must_try_bfloat16 = devices.has_bfloat16(self.device) or beside is not None

    def step(self, page: Tensor, rate_factor: float) -> None:
        check_page(page)
        self._choose_precision(page)
        while (loss := self._try_passes(page, page)) is None:
            self._back_off()
        gradients = take_gradients(self._parameters)
        norms = torch._foreach_norm([*gradients.values()], 2, torch.float32)
        norm = torch.linalg.vector_norm(torch.stack(norms))
        try:
            self.optimizer.step(gradients, norm, rate_factor)
        except torch.OutOfMemoryError as error:
            raise devices.out_of_memory(self.device) from error
        self._tally.add(page, loss, norm)

    def refresh_factors(self, rows: Tensor, fresh: bool = False) -> None:
        check_page(rows)
        self._choose_precision(rows)

        def gradients(row: Tensor) -> dict[str, Tensor]:
            while self._try_passes(row, rows) is None:
                self._back_off()
            return take_gradients(self._parameters)

        try:
            self.optimizer.refresh_factors(map(gradients, rows.split(1)), fresh)
        except torch.OutOfMemoryError as error:
            raise devices.out_of_memory(self.device) from error

    def other_precision(self) -> AbstractContextManager[None]:
        return in_other_precision(self.network, self.device)

    def saved_factors(self, most_bytes: int) -> list[Tensor] | None:
        state = self.optimizer.factor_state()
        fits = sum(each.nbytes for each in state) <= most_bytes
        return [each.to("cpu", copy=True) for each in state] if fits else None

    def load_factors(self, saved: list[Tensor] | None) -> None:
        if saved is None:
            self.optimizer.refresh_factors((), fresh=True)
        else:
            torch._foreach_copy_(self.optimizer.factor_state(), saved)

    def bears_bfloat16(self, rows: Tensor) -> bool:
        """Judged by the first row. True if there is no room to tell."""

        def gradients() -> dict[str, Tensor]:
            if self._try_passes(rows[:1], rows[:1]) is None:
                raise torch.OutOfMemoryError
            return take_gradients(self._parameters)

        try:
            return precisions_agree(self.network, self.device, gradients)
        except torch.OutOfMemoryError:
            drop_gradients(self._parameters)
            return True

    def take_stats(self) -> StepStats:
        return self._tally.take()

    def read_weights(self, out: Tensor, start: int = 0) -> None:
        out.copy_(self._stretch(start, out))

    def write_weights(self, flat: Tensor, start: int = 0) -> None:
        self._stretch(start, flat).copy_(flat)

    def add_to_weights(self, flat_delta: Tensor, start: int = 0) -> None:
        ours = self._stretch(start, flat_delta).split(STRETCH_VALUES)
        for piece, delta in zip(ours, flat_delta.split(STRETCH_VALUES), strict=True):
            piece.add_(delta.to(self.device))

    def reset_optimizer(self) -> None:
        for value in self.optimizer.state().values():
            value.zero_()

    def close(self) -> None:
        pass

    def _choose_precision(self, rows: Tensor) -> None:
        """Once, at the first real weights."""
        must_try, self._must_try_bfloat16 = self._must_try_bfloat16, False
        if must_try and not self.bears_bfloat16(rows):
            give_up_bfloat16(self.network)

    def _stretch(self, start: int, like: Tensor) -> Tensor:
        if like.ndim != 1 or not 0 <= start <= len(self._flat) - len(like):
            raise ValueError(f"{tuple(like.shape)} from {start} lie outside the flat weights")
        return self._flat[start : start + len(like)]

    def _try_passes(self, some: Tensor, page: Tensor) -> Tensor | None:
        """Accumulate some rows' share of the page's gradient and loss; none if memory ran out."""
        loss = torch.zeros((), device=self.device)
        try:
            for rows in some.tensor_split(math.ceil(len(some) / self.micro_batch)):
                share = self.network(Batch.of(rows, self.device)) * loss_share(rows, page)
                share.backward()
                loss += share.detach()
        except torch.OutOfMemoryError:
            # Only once we have left does the traceback let go of the failed pass's tensors.
            return None
        return loss

    def _back_off(self) -> None:
        drop_gradients(self._parameters)
        gc.collect()  # The error of a compiled pass is in a cycle, which holds its activations.
        gpu.empty_cache(self.device)
        if self.micro_batch > 1:
            self.micro_batch //= 2
            log.warning("out of memory: going on with a micro-batch of %d", self.micro_batch)
        elif not self.network.checkpointing:
            self.network.checkpointing = True
            log.warning("out of memory: going on with activation checkpointing")
        else:
            raise devices.out_of_memory(self.device)
