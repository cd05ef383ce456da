"""One process's share of a model that FSDP2 shards by rows over several devices.

Every rank must make the same calls in the same order. Whole tensors go in and come out on rank 0
alone; the other ranks pass none.
"""

import math
from collections.abc import Mapping
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import PretrainedConfig

from protocol.base.errors import OperatorError
from protocol.training import devices, receipts
from protocol.training.config import RECEIPT_BITS, RECEIPT_QUARTERS, InnerConfig, LocalConfig
from protocol.training.data.batch import Batch, loss_share
from protocol.training.memory import unsharded_bytes
from protocol.training.model.causal_lm import Shapes, blank_model, model_size, parameters
from protocol.training.model.network import Network
from protocol.training.model.partial_files import read_base
from protocol.training.optimizers import InnerOptimizer, describe, orthogonalise
from protocol.training.step_receipts import StepSketcher
from protocol.training.steps import Tally, take_gradients

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
"""Long enough for one rank to compile while another waits."""


class Rank:
    def __init__(
        self,
        model_config: PretrainedConfig,
        inner: InnerConfig,
        local: LocalConfig,
        device: torch.device,
    ) -> None:
        self._device = device
        self._index, self._count = distributed.get_rank(), distributed.get_world_size()
        backend = "nccl" if device.type == "cuda" else "gloo"
        self._group = distributed.new_group(backend=backend, timeout=_COLLECTIVE_TIMEOUT)
        self._network = Network(blank_model(model_config), compile=local.compile).train()
        self._network.checkpointing = local.activation_checkpointing
        self._sketcher = StepSketcher(self._network, device)
        self._shard()
        for parameter, whole in read_base(model_config, self._network.model):
            rows = _local(parameter)
            rows.copy_(whole[self._index * self._rows_each(len(whole)) :][: len(rows)])
        self._parameters = parameters(self._network.model)
        described = describe(self._network.model, _local)
        self._optimizer = InnerOptimizer(described, inner, self._orthogonalise)
        self._micro_batch = local.micro_batch or self._guess_fit(inner)
        self.tally = Tally(device)
        self.weights = {weight.name: weight.values for weight in described}
        self.weight_shapes = {weight.name: weight.shape for weight in described}
        self.state = self._optimizer.state()
        self.state_shapes = {
            key: self.weight_shapes[key.rpartition("/")[0]] if value.ndim else ()
            for key, value in self.state.items()
        }
        for values in self.weights.values():
            values.zero_()

    def step(self, page: Tensor, rate_factor: float, salt: str | None) -> Tensor | None:
        try:
            with receipts.sketching(self._network.model, salt) as sketches:
                loss = self._passes(page.pin_memory() if self._device.type == "cuda" else page)
            gradients = {k: _local(v) for k, v in take_gradients(self._parameters).items()}
            made = self._gather_receipts(len(page), sketches, gradients) if salt else None
            squares = torch.stack(torch._foreach_norm([*gradients.values()])).square().sum()
            sums = torch.stack([loss, squares])
            distributed.all_reduce(sums, group=self._group)
            loss, norm = sums[0], sums[1].sqrt()
            self._optimizer.step(gradients, norm, rate_factor)
        except torch.OutOfMemoryError as error:
            # The other ranks are inside a collective by now, so there is no starting the step over.
            raise OperatorError(
                f"{self._device} ran out of memory with a micro-batch of {self._micro_batch}; "
                "choose a smaller one, or turn on activation checkpointing"
            ) from error
        self.tally.add(page, loss, norm)
        return made

    def gather(self, live: Mapping[str, Tensor], shapes: Shapes, out: Mapping[str, Tensor]) -> None:
        for key, rows in live.items():
            if rows.ndim:
                padded = self._padded(rows[None], shapes[key][0], length=1)[0]
                whole = padded.new_empty(self._count, *padded.shape)
                distributed.all_gather(list(whole), padded, group=self._group)
                rows = whole.flatten(0, 1)[: shapes[key][0]]
            if out:
                out[key].copy_(rows)

    def scatter(
        self, live: Mapping[str, Tensor], shapes: Shapes, given: Mapping[str, Tensor], *, add: bool
    ) -> None:
        for key, rows in live.items():
            whole = rows.new_empty(shapes[key])
            if given:
                whole.copy_(given[key])
            distributed.broadcast(whole, src=0, group=self._group)
            if rows.ndim:
                whole = whole[self._index * self._rows_each(len(whole)) :][: len(rows)]
            (rows.add_ if add else rows.copy_)(whole)

    def _shard(self) -> None:
        mesh = DeviceMesh.from_group(self._group, self._device.type)
        policy = MixedPrecisionPolicy()
        if devices.has_bfloat16(self._device):
            # Autocast would round these weights anyway; rounding first halves what is gathered.
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        for block in self._network.blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(self._network, mesh=mesh)

    def _guess_fit(self, inner: InnerConfig) -> int:
        size = model_size(self._network.model)
        gradients = sum(_local(value).nbytes for value in self._parameters.values())
        fit = devices.guess_micro_batch(
            self._device,
            size,
            inner.sequence_length,
            self._network.checkpointing,
            reserve=gradients + unsharded_bytes(size),
        )
        least = torch.tensor(fit)
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return int(least)

    def _passes(self, page: Tensor) -> Tensor:
        """Accumulate the page's gradient, and return this rank's share of its loss."""
        loss = torch.zeros((), device=self._device)
        for span in self._own_rows(len(page)):
            rows = page[span]
            # A rank with no rows still has to take part in the pass, with a weight of nothing.
            given = Batch.of(rows if len(rows) else page[:1], self._device)
            share = self._network(given) * loss_share(rows, page)
            (share * self._count).backward()  # FSDP averages over the ranks; we want the sum.
            loss += share.detach()
        return loss

    def _own_rows(self, count: int) -> list[slice]:
        """For each pass over a page of so many rows, those that this rank takes."""
        batches = torch.arange(count).tensor_split(
            math.ceil(count / (self._micro_batch * self._count))
        )
        shares = (batch.tensor_split(self._count)[self._index].tolist() for batch in batches)
        return [slice(rows[0], rows[-1] + 1) if rows else slice(0, 0) for rows in shares]

    def _gather_receipts(
        self, count: int, sketches: list[Tensor], gradients: Mapping[str, Tensor]
    ) -> Tensor:
        rows = torch.zeros(count, RECEIPT_QUARTERS, RECEIPT_BITS, device=self._device)
        for span, sketch in zip(self._own_rows(count), sketches, strict=True):
            rows[span] = sketch[: span.stop - span.start]
        counts = self._sketcher.zeros()
        for name in self._sketcher.starts:
            height, *others = self.weight_shapes[name]
            first = min(self._index * self._rows_each(height), height) * math.prod(others)
            self._sketcher.add(counts, name, gradients[name], first)
        for shares in (rows, counts):
            distributed.all_reduce(shares, group=self._group)
        return receipts.pack(rows, self._sketcher.finish(counts))

    def _orthogonalise(self, stack: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Trade rows for whole matrices, so that each is orthogonalised once, and trade back."""
        each = math.ceil(len(stack) / self._count)
        padded = self._padded(stack, shape[0], each * self._count)
        theirs = self._trade(padded).unflatten(0, (self._count, each))
        whole = theirs.transpose(0, 1).flatten(1, 2)
        whole[:, : shape[0]] = orthogonalise(whole[:, : shape[0]], shape)
        done = whole.unflatten(1, (self._count, -1)).transpose(0, 1).flatten(0, 1)
        return self._trade(done)[: len(stack), : stack.shape[1]]

    def _trade(self, sent: Tensor) -> Tensor:
        received = sent.new_empty(sent.shape)
        distributed.all_to_all_single(received, sent.contiguous(), group=self._group)
        return received

    def _padded(self, stack: Tensor, whole_rows: int, length: int) -> Tensor:
        """The last ranks hold fewer rows than the first, but collectives need equal sizes."""
        rows = self._rows_each(whole_rows) - stack.shape[1]
        return functional.pad(stack, (*(0, 0) * (stack.ndim - 2), 0, rows, 0, length - len(stack)))

    def _rows_each(self, whole_rows: int) -> int:
        return math.ceil(whole_rows / self._count)


def _local(tensor: Tensor) -> Tensor:
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached
