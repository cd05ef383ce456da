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
from protocol.training import devices
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.data.batch import Batch, loss_share
from protocol.training.memory import unsharded_bytes
from protocol.training.model.causal_lm import Shapes, blank_model, model_size, parameters
from protocol.training.model.network import Network
from protocol.training.model.partial_files import read_base
from protocol.training.optimizers import InnerOptimizer, describe
from protocol.training.sharding import Sharding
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
        backend = distributed.get_default_backend_for_device(device)
        self._group = distributed.new_group(backend=backend, timeout=_COLLECTIVE_TIMEOUT)
        self._network = Network(blank_model(model_config), compile=local.compile)
        self._network.train(inner.has_dropout)
        self._network.checkpointing = local.activation_checkpointing
        self._shard()
        for parameter, whole in read_base(model_config, self._network.model):
            rows = _local(parameter)
            rows.copy_(whole[self._index * self._rows_each(len(whole)) :][: len(rows)])
        self._parameters = parameters(self._network.model)
        described = describe(self._network.model, _local)
        self._optimizer = InnerOptimizer(described, inner, RowSharding(self._group))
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

    def step(self, page: Tensor, rate_factor: float) -> None:
        try:
            loss, gradients = self._passes(page, page)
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

    def refresh_factors(self, rows: Tensor, fresh: bool) -> None:
        """One rank takes each row's pass while the others idle, so factors are one device's."""
        self._optimizer.refresh_factors((self._passes(e, rows)[1] for e in rows.split(1)), fresh)

    def gather(self, live: Mapping[str, Tensor], shapes: Shapes, out: Mapping[str, Tensor]) -> None:
        for key, rows in live.items():
            if rows.ndim:
                padded = _padded(rows[None], 1, self._rows_each(shapes[key][0]))[0]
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

    def _passes(self, some: Tensor, page: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """This rank's share of the loss and of the gradient that some of the page's rows give."""
        loss = torch.zeros((), device=self._device)
        for span in self._own_rows(len(some)):
            rows = some[span]
            # A rank with no rows still has to take part in the pass, with a weight of nothing.
            given = Batch.of(rows if len(rows) else some[:1], self._device)
            share = self._network(given) * loss_share(rows, page)
            (share * self._count).backward()  # FSDP averages over the ranks; we want the sum.
            loss += share.detach()
        return loss, {k: _local(v) for k, v in take_gradients(self._parameters).items()}

    def _own_rows(self, count: int) -> list[slice]:
        """For each pass over a page of so many rows, those that this rank takes."""
        batches = torch.arange(count).tensor_split(
            math.ceil(count / (self._micro_batch * self._count))
        )
        shares = (batch.tensor_split(self._count)[self._index].tolist() for batch in batches)
        return [slice(rows[0], rows[-1] + 1) if rows else slice(0, 0) for rows in shares]

    def _rows_each(self, whole_rows: int) -> int:
        return math.ceil(whole_rows / self._count)


class RowSharding(Sharding):
    """Ranks trade their rows of all tensors for some whole tensors, so each is worked on once."""

    def __init__(self, group: distributed.ProcessGroup) -> None:
        self._group, self._count = group, distributed.get_world_size()

    def share(self, count: int) -> int:
        return math.ceil(count / self._count)

    def gather(self, stack: Tensor, shape: tuple[int, ...]) -> Tensor:
        each = self.share(len(stack))
        padded = _padded(stack, each * self._count, self.share(shape[0]))
        theirs = torch.unflatten(self._trade(padded), 0, (self._count, each))
        return theirs.transpose(0, 1).flatten(1, 2)[:, : shape[0]].contiguous()

    def scatter(self, whole: Tensor, like: Tensor) -> Tensor:
        padded = _padded(whole, len(whole), self.share(whole.shape[1]) * self._count)
        done = padded.unflatten(1, (self._count, -1)).transpose(0, 1).flatten(0, 1)
        return self._trade(done)[: len(like), : like.shape[1]]

    def _trade(self, sent: Tensor) -> Tensor:
        received = sent.new_empty(sent.shape)
        distributed.all_to_all_single(received, sent.contiguous(), group=self._group)
        return received


def _padded(stack: Tensor, length: int, rows: int) -> Tensor:
    """The last ranks hold fewer rows than the first, but collectives need equal sizes."""
    spare = (0, rows - stack.shape[1], 0, length - len(stack))
    return functional.pad(stack, (*(0, 0) * (stack.ndim - 2), *spare))


def _local(tensor: Tensor) -> Tensor:
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached
