"""Inner steps on one device."""

import logging
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import PretrainedConfig

from protocol.training import devices, receipts
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.data.batch import Batch, loss_share
from protocol.training.model.causal_lm import (
    blank_model,
    check_fits,
    check_flat,
    model_size,
    parameters,
)
from protocol.training.model.network import Network, place_flat
from protocol.training.optimizers import InnerOptimizer, describe
from protocol.training.step_receipts import StepSketcher
from protocol.training.steps import (
    InnerTrainer,
    StepStats,
    Tally,
    check_optimizer_state,
    check_page,
    take_gradients,
)

log = logging.getLogger(__name__)

_UPLOAD_VALUES = 2**24
"""A delta goes to the device in pieces of this size, so that it needs no room there."""


class Trainer(InnerTrainer):
    """Its weights are zeros until `write_weights`."""

    def __init__(
        self, model_config: PretrainedConfig, inner: InnerConfig, local: LocalConfig
    ) -> None:
        check_fits(model_config, inner.sequence_length)
        self.device = devices.choose_device(local.device)
        model = blank_model(model_config)
        self._flat = place_flat(model, self.device)
        self._parameters = parameters(model)
        try:
            self.network = Network(model, compile=local.compile).train(inner.has_dropout)
            self.optimizer = InnerOptimizer(described := describe(model), inner)
        except torch.OutOfMemoryError as error:
            raise devices.out_of_memory(self.device) from error
        self.weights = {weight.name: weight.values for weight in described}
        """The live tensors, on the device."""
        self.network.checkpointing = local.activation_checkpointing
        fit = local.micro_batch or devices.guess_micro_batch(
            self.device,
            model_size(model),
            inner.sequence_length,
            local.activation_checkpointing,
            reserve=self._flat.nbytes,  # For the gradients.
        )
        self.micro_batch = min(fit, inner.batch_size)
        self.sketcher = StepSketcher(self.network, self.device)
        self._tally = Tally(self.device)
        self._copier = ThreadPoolExecutor(1, "weights")
        self._snapshot: Future[None] | None = None

    def step(self, page: Tensor, rate_factor: float, salt: str | None = None) -> Tensor | None:
        check_page(page)
        with receipts.sketching(self.network.model, salt) as sketches:
            while (loss := self._try_passes(page, page)) is None:
                self._back_off()
                sketches.clear()
        gradients = take_gradients(self._parameters)
        made = receipts.pack(torch.cat(sketches), self.sketcher.sketch(gradients)) if salt else None
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm([*gradients.values()])))
        self._await_snapshot()
        try:
            self.optimizer.step(gradients, norm, rate_factor)
        except torch.OutOfMemoryError as error:
            raise devices.out_of_memory(self.device) from error
        self._tally.add(page, loss, norm)
        return made

    def refresh_factors(self, rows: Tensor) -> None:
        check_page(rows)

        def gradients(row: Tensor) -> dict[str, Tensor]:
            while self._try_passes(row, rows) is None:
                self._back_off()
            return take_gradients(self._parameters)

        try:
            self.optimizer.refresh_factors(map(gradients, rows.split(1)))
        except torch.OutOfMemoryError as error:
            raise devices.out_of_memory(self.device) from error

    def take_stats(self) -> StepStats:
        return self._tally.take()

    def read_weights(self, out: Tensor) -> None:
        check_flat(out, len(self._flat))
        out.copy_(self._flat)

    def snapshot_weights(self, out: Tensor) -> Callable[[], None]:
        """The next step's passes only read the weights, so the copy runs beside them."""
        check_flat(out, len(self._flat))
        stream = None
        if self.device.type == "cuda":
            stream = torch.cuda.Stream(self.device)
            stream.wait_stream(torch.cuda.current_stream(self.device))
        self._await_snapshot()
        self._snapshot = self._copier.submit(self._copy, out, stream)
        return self._snapshot.result

    def write_weights(self, flat: Tensor) -> None:
        check_flat(flat, len(self._flat))
        self._await_snapshot()
        self._flat.copy_(flat)

    def add_to_weights(self, flat_delta: Tensor) -> None:
        check_flat(flat_delta, len(self._flat))
        self._await_snapshot()
        for start in range(0, len(flat_delta), _UPLOAD_VALUES):
            piece = slice(start, start + _UPLOAD_VALUES)
            self._flat[piece].add_(flat_delta[piece].to(self.device))

    def optimizer_state(self, spare: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        live = self.optimizer.state()
        if spare:
            return {key: spare[key].copy_(value) for key, value in live.items()}
        return {key: value.to("cpu", copy=True) for key, value in live.items()}

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        live = self.optimizer.state()
        check_optimizer_state(state, {key: tuple(value.shape) for key, value in live.items()})
        for key, value in live.items():
            value.copy_(state[key])

    def reset_optimizer(self) -> None:
        for value in self.optimizer.state().values():
            value.zero_()

    def close(self) -> None:
        self._copier.shutdown()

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
        self.network.zero_grad()
        torch.cuda.empty_cache()
        if self.micro_batch > 1:
            self.micro_batch //= 2
            log.warning("out of memory: going on with a micro-batch of %d", self.micro_batch)
        elif not self.network.checkpointing:
            self.network.checkpointing = True
            log.warning("out of memory: going on with activation checkpointing")
        else:
            raise devices.out_of_memory(self.device)

    def _copy(self, out: Tensor, stream: torch.cuda.Stream | None) -> None:
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            out.copy_(self._flat)

    def _await_snapshot(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            snapshot.result()
