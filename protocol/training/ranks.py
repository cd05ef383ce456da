"""One process's share of a model that FSDP2 shards by rows over several devices.

Every rank must make the same calls in the same order. Flat weights go in and come out on rank 0
alone. The other ranks pass none, and keep nothing of the model's size on the host.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import PretrainedConfig

from protocol.base.errors import OperatorError
from protocol.training import devices
from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.data.batch import Batch, loss_share, trained_tokens
from protocol.training.evaluator import MEASURES
from protocol.training.memory import largest_micro_batch, unsharded_bytes
from protocol.training.model.causal_lm import blank_model, model_size, parameters
from protocol.training.model.network import Network
from protocol.training.model.partial_files import read_base
from protocol.training.optimizers import InnerOptimizer, describe, is_lean
from protocol.training.sharding import Sharding
from protocol.training.steps import (
    STRETCH_VALUES,
    Tally,
    give_up_bfloat16,
    in_other_precision,
    overlaps,
    precisions_agree,
    take_gradients,
)

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
"""Long enough for one rank to compile while another waits."""


class Rank:
    def __init__(
        self,
        model_config: PretrainedConfig,
        inner: InnerConfig,
        local: LocalConfig,
        device: torch.device,
        *,
        replays: bool = False,
    ) -> None:
        """One that `replays` can also take its passes in the other precision."""
        self._device = device
        self._index, self._count = distributed.get_rank(), distributed.get_world_size()
        backend = distributed.get_default_backend_for_device(device)
        self._group = distributed.new_group(backend=backend, timeout=_COLLECTIVE_TIMEOUT)
        self.network = Network(blank_model(model_config), compile=local.compile)
        self.network.train(inner.has_dropout)
        self.network.checkpointing = local.activation_checkpointing
        # Gathering in bfloat16 halves the traffic, but allows no pass in float32. The families from
        # before bfloat16, which it may spoil, are known by their LayerNorm.
        is_old = any(isinstance(each, nn.LayerNorm) for each in self.network.modules())
        self._gathers_float32 = replays or is_old
        self._must_try_bfloat16 = self._gathers_float32 and devices.has_bfloat16(device)
        self._shard()
        for parameter, whole in read_base(model_config, self.network.model):
            rows = _local(parameter)
            rows.copy_(whole[self._index * self._rows_each(len(whole)) :][: len(rows)])
        self._parameters = parameters(self.network.model)
        described = describe(self.network.model, _local)
        sharding, lean = RowSharding(self._group), is_lean(inner, device)
        self.optimizer = InnerOptimizer(described, inner, sharding, lean=lean)
        self._micro_batch, self._reduces_once = self._plan_passes(inner, local)
        self.tally = Tally(device)
        self._weights = {weight.name: weight.values.zero_() for weight in described}
        self.least_rate_scale = min(weight.rate_scale for weight in described)
        self._shapes = {weight.name: weight.shape for weight in described}

    def step(self, page: Tensor, rate_factor: float) -> None:
        try:
            self._choose_precision(page)
            loss, gradients = self._passes(page, page)
            squares = torch.stack(torch._foreach_norm([*gradients.values()])).square().sum()
            sums = torch.stack([loss, squares])
            distributed.all_reduce(sums, group=self._group)
            loss, norm = sums[0], sums[1].sqrt()
            self.optimizer.step(gradients, norm, rate_factor)
        except torch.OutOfMemoryError as error:
            # The other ranks are inside a collective by now, so there is no starting the step over.
            raise OperatorError(
                f"{self._device} ran out of memory with a micro-batch of {self._micro_batch}; "
                "choose a smaller one, or turn on activation checkpointing"
            ) from error
        self.tally.add(page, loss, norm)

    def refresh_factors(self, rows: Tensor, fresh: bool) -> None:
        """One rank takes each row's pass while the others idle, so factors are one device's."""
        self._choose_precision(rows)
        self.optimizer.refresh_factors((self._passes(e, rows)[1] for e in rows.split(1)), fresh)

    def other_precision(self) -> AbstractContextManager[None]:
        return in_other_precision(self.network, self._device)

    @torch.no_grad()
    def measure(self, rows: Tensor, measure: str) -> Tensor:
        """As `Scorer._measure`, in one pass of each rank. All get the result."""
        (span,), was_training = self._own_rows(len(rows)), self.network.training
        given = Batch.of(rows[span] if span.stop else rows[:1], self._device)
        ours = self.network.eval().measured(given, measure)  # type: ignore[operator]
        # With no backward pass, FSDP2 would keep its gathered embeddings, which then go stale.
        self.network.train(was_training).reshard()  # type: ignore[operator]
        found: Tensor = ours.new_zeros(trained_tokens(rows), *ours.shape[1:])
        if span.stop:
            found[trained_tokens(rows[: span.start]) :][: len(ours)] = ours
        distributed.all_reduce(found, group=self._group)
        return found.cpu()

    @property
    def rows_a_pass(self) -> int:
        return self._micro_batch * self._count

    def read(self, start: int, length: int, out: Tensor | None) -> None:
        """Each value is one rank's, and the others add a zero to it."""
        for at, stretch, owned in self._stretches(start, length):
            for own, inside in owned:
                stretch[inside] = own
            distributed.reduce(stretch, 0, group=self._group)
            if out is not None:
                out[at] = stretch

    def write(self, start: int, length: int, given: Tensor | None, *, add: bool) -> None:
        for at, stretch, owned in self._stretches(start, length):
            if given is not None:
                stretch.copy_(given[at])
            distributed.broadcast(stretch, 0, group=self._group)
            for own, inside in owned:
                (own.add_ if add else own.copy_)(stretch[inside])

    def _stretches(
        self, start: int, length: int
    ) -> Iterator[tuple[slice, Tensor, Iterator[tuple[Tensor, slice]]]]:
        """Each stretch of those flat weights, zeros for it on the device, and our values in it."""
        for done in range(0, length, STRETCH_VALUES):
            zeros = torch.zeros(min(STRETCH_VALUES, length - done), device=self._device)
            yield slice(done, done + len(zeros)), zeros, self._owned(start + done, len(zeros))

    def _owned(self, start: int, length: int) -> Iterator[tuple[Tensor, slice]]:
        for name, inside, part in overlaps(self._shapes, start, length):
            (rows, *row), own = self._shapes[name], self._weights[name].view(-1)
            first = self._index * self._rows_each(rows) * math.prod(row)
            low, high = max(part.start, first), min(part.stop, first + len(own))
            if low < high:
                offset = inside.start - part.start
                yield own[low - first : high - first], slice(low + offset, high + offset)

    def _choose_precision(self, rows: Tensor) -> None:
        """Once, at the first real weights, as `Trainer` does."""
        must_try, self._must_try_bfloat16 = self._must_try_bfloat16, False
        row, network = rows[:1], self.network
        if must_try and not precisions_agree(
            network, self._device, lambda: self._passes(row, row)[1], distributed.all_reduce
        ):
            give_up_bfloat16(network)

    def _shard(self) -> None:
        mesh = DeviceMesh.from_group(self._group, self._device.type)
        policy = MixedPrecisionPolicy()
        if devices.has_bfloat16(self._device) and not self._gathers_float32:
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        for block in self.network.blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(self.network, mesh=mesh)
        vars(self.network)["measured"] = self._measured
        register_fsdp_forward_method(self.network, "measured")

    def _measured(self, batch: Batch, measure: str) -> Tensor:
        return torch.cat([MEASURES[measure](*chunk) for chunk in self.network.logits(batch)])

    def _plan_passes(self, inner: InnerConfig, local: LocalConfig) -> tuple[int, bool]:
        """The micro-batch, and whether to sum a step's passes before the ranks' gradients are
        reduced. That takes the whole gradient on each card, so it must leave half of the room.
        Ranks cannot start a step over, so checkpointing starts here if one row would not fit."""
        size, device, network = model_size(self.network.model), self._device, self.network
        whole, is_cpu = 4 * size.parameters, device.type == "cpu"
        room = devices.room_for_passes(device, whole // self._count + unsharded_bytes(size))
        least = torch.tensor(room)
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        room, precisions = (
            int(least),
            {devices.has_bfloat16(device), *[False] * self._gathers_float32},
        )

        def fit(room: int) -> int:
            most = partial(largest_micro_batch, size, inner.sequence_length, room)
            checkpointing, casts = network.checkpointing, self._gathers_float32
            return min(most(checkpointing=checkpointing, half=e, casts=casts) for e in precisions)

        if not is_cpu and not network.checkpointing and fit(room) < (local.micro_batch or 1):
            network.checkpointing = True
        most, beside_whole = fit(room), fit(room if is_cpu else room - whole)
        has_room = is_cpu or (2 * whole < room and beside_whole >= (local.micro_batch or 1))
        reduces_once = has_room and (local.micro_batch or most) * self._count < inner.batch_size
        return local.micro_batch or max(beside_whole if reduces_once else most, 1), reduces_once

    def _passes(self, some: Tensor, page: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """This rank's share of the loss and of the gradient that some of the page's rows give."""
        loss = torch.zeros((), device=self._device)
        spans = self._own_rows(len(some))
        assert isinstance(self.network, FSDPModule)
        for count, span in enumerate(spans, 1):
            self.network.set_requires_gradient_sync(count == len(spans) or not self._reduces_once)
            rows = some[span]
            # A rank with no rows still has to take part in the pass, with a weight of nothing.
            given = Batch.of(rows if len(rows) else some[:1], self._device)
            share = self.network(given) * loss_share(rows, page)
            (share * self._count).backward()  # FSDP averages over the ranks; we want the sum.
            loss += share.detach()
        return loss, {k: _local(v) for k, v in take_gradients(self._parameters).items()}

    def _own_rows(self, count: int) -> list[slice]:
        """For each pass over a page of so many rows, those that this rank takes."""
        batches = torch.arange(count).tensor_split(math.ceil(count / self.rows_a_pass))
        shares = (batch.tensor_split(self._count)[self._index].tolist() for batch in batches)
        return [slice(rows[0], rows[-1] + 1) if rows else slice(0, 0) for rows in shares]

    def _rows_each(self, whole_rows: int) -> int:
        return math.ceil(whole_rows / self._count)


class RowSharding(Sharding):
    """Ranks trade their rows of all tensors for some whole tensors, so each is worked on once."""

    def __init__(self, group: distributed.ProcessGroup) -> None:
        self._group, self.count = group, distributed.get_world_size()

    def gather(self, stack: Tensor, shape: tuple[int, ...]) -> Tensor:
        each = self.share(len(stack))
        padded = _padded(stack, each * self.count, self.share(shape[0]))
        theirs = torch.unflatten(self._trade(padded), 0, (self.count, each))
        return theirs.transpose(0, 1).flatten(1, 2)[:, : shape[0]].contiguous()

    def scatter(self, whole: Tensor, like: Tensor) -> Tensor:
        padded = _padded(whole, len(whole), self.share(whole.shape[1]) * self.count)
        done = padded.unflatten(1, (self.count, -1)).transpose(0, 1).flatten(0, 1)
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
