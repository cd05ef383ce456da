"""Somebody else's model under DDP or FSDP2, whose ranks are one member.

Rank 0 runs the node. All ranks make the same calls of the API, and during each the others do what
rank 0 tells them: give their shard of some tensor, or change their copy of it. Commands go over a
gloo group of our own, so they wait for no GPU. A GPU's values go over the program's own group.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from node.miner.own_access import Access
from node.miner.own_tensors import Inventory, unwrapped
from protocol.base.errors import OperatorError
from protocol.base.signing import digest_of
from protocol.training.parallel import PATIENCE, receive, send
from protocol.training.steps import STRETCH_VALUES

MEETING = timedelta(minutes=10)
"""For every rank to call `join`. NCCL waits as long."""
FAREWELL = timedelta(seconds=15)
"""For every rank to be on its way out. torchrun kills them all 30 s after a signal."""

_LOCAL = Access()
_PARTED = "another rank of this member has stopped; see its error, and start all ranks again"


def has_ranks() -> bool:
    return distributed.is_initialized() and distributed.get_world_size() > 1


class Ranks(Access):
    """Every rank makes one. Rank 0 uses it as an `Access`, while the others `obey`."""

    def __init__(self, model: nn.Module) -> None:
        _check_parallelism(model)
        self.model = unwrapped(model)
        self.is_first = distributed.get_rank() == 0
        self._has_parted = False
        """The ranks are out of step. Rank 0 then has only what it holds itself."""
        self._sharded = [each for each in self.model.modules() if isinstance(each, FSDPModule)]
        self.reshard()
        self.is_sharded = any(isinstance(each, DTensor) for each in self.model.parameters())
        try:
            self._groups = [
                distributed.new_group(backend="gloo", timeout=timeout)
                for timeout in (MEETING, PATIENCE, FAREWELL)
            ]
        except RuntimeError as error:
            raise OperatorError(
                "some rank has not called `join`; the ranks of a process group are one member, so "
                "call `join`, `step` and `leave` on every one"
            ) from error
        _, self._group, self._farewell = self._groups
        self._check_alike()

    def reshard(self) -> None:
        """After a pass with no backward, FSDP2 keeps gathered copies, which would go stale."""
        for module in self._sharded:
            module.reshard()

    def obey(self) -> dict[str, Any]:
        """On the other ranks, until rank 0 ends its call. Returns what it gave to `end`."""
        inventory = cache(partial(Inventory, self.model))
        with self._in_step():
            while (command := receive(self._group))["do"] != "end":
                self._carry_out(command, inventory().tensors[command["name"]], None)
        outcome: dict[str, Any] = command["outcome"]
        return outcome

    def end(self, outcome: Mapping[str, object]) -> None:
        with self._in_step():
            send({"do": "end", "outcome": outcome}, self._group)

    def are_all_leaving(self) -> bool:
        """After an exception, which may be ours alone, or as the program ends."""
        with suppress(OperatorError), self._in_step():
            distributed.all_reduce(torch.zeros(1), group=self._farewell)
        return not self._has_parted

    def close(self) -> None:
        if not self._has_parted:
            self._has_parted = True
            for group in self._groups:
                distributed.destroy_process_group(group)

    def read(self, name: str, own: Tensor, part: slice) -> Tensor:
        if not isinstance(own, DTensor):
            return _LOCAL.read(name, own, part)
        self._command("read", name, own, part, out := own.to_local().new_empty(_length(part)))
        return out.detach()

    def write(self, name: str, own: Tensor, part: slice, values: Tensor) -> None:
        self._command("write", name, own, part, values)

    def add(self, name: str, own: Tensor, part: slice, values: Tensor) -> None:
        self._command("add", name, own, part, values)

    def _command(self, do: str, name: str, own: Tensor, part: slice, values: Tensor) -> None:
        if self._has_parted and not isinstance(own, DTensor):
            getattr(_LOCAL, do)(name, own, part, values)
            return
        dtype = str(values.dtype).removeprefix("torch.")
        command = {"do": do, "name": name, "part": (part.start, part.stop), "dtype": dtype}
        with self._in_step():
            send(command, self._group)
            self._carry_out(command, own, values)

    @torch.no_grad()
    def _carry_out(self, command: Mapping[str, Any], own: Tensor, given: Tensor | None) -> None:
        """Every rank's side of a command. Only rank 0 has values to give, or room to fill."""
        (start, stop), dtype = command["part"], getattr(torch, command["dtype"])
        device = own.to_local().device if isinstance(own, DTensor) else own.device
        group = self._group if device.type == "cpu" else None
        for done in range(0, stop - start, STRETCH_VALUES):
            part = slice(start + done, min(start + done + STRETCH_VALUES, stop))
            at = slice(done, done + _length(part))
            if command["do"] == "read":
                assert isinstance(own, DTensor)
                distributed.all_reduce(values := _contribution(own, part), group=group)
                if given is not None:
                    given[at] = values
                continue
            values = torch.empty(_length(part), dtype=dtype, device=device)
            if given is not None:
                values.copy_(given[at])
            distributed.broadcast(values.view(torch.uint8), 0, group)
            change: Callable[..., None] = getattr(_LOCAL, command["do"])
            if isinstance(own, DTensor):
                with _rows_around(own, part) as (rows, inside):
                    change(command["name"], rows, inside, values)
            else:
                change(command["name"], own, part, values)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Whatever interrupts a collective leaves the ranks out of step for good."""
        was_in_step, self._has_parted = not self._has_parted, True
        if not was_in_step:
            raise OperatorError(_PARTED)
        if not distributed.is_initialized():
            raise OperatorError("the process group has been destroyed; `leave` before that")
        try:
            yield
        except RuntimeError as error:
            raise OperatorError(f"{_PARTED} ({str(error).splitlines()[0]})") from error
        self._has_parted = False

    def _check_alike(self) -> None:
        held = [(k, v.shape, isinstance(v, DTensor)) for k, v in self.model.named_parameters()]
        ours = torch.tensor(int(digest_of(str(held).encode())[:15], 16))
        ends = torch.stack([ours, -ours])
        with self._in_step():
            distributed.all_reduce(ends, distributed.ReduceOp.MAX, self._group)
        if ends.sum():
            raise OperatorError(
                "the ranks hold different parameters, as a pipeline's do; a member's ranks must "
                "share one model, under DDP or FSDP2"
            )


def _check_parallelism(model: nn.Module) -> None:
    spans = set()
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel):
            raise OperatorError("this model is under FSDP1; use `fully_shard`, which is FSDP2")
        if isinstance(module, DistributedDataParallel):
            spans.add(module.process_group.size())
    for name, value in model.named_parameters():
        if isinstance(value, DTensor):
            spans.add(value.device_mesh.size())
            if not {type(each) for each in value.placements} <= {Shard, Replicate}:
                raise OperatorError(
                    f"the model's {name!r} is laid out as {value.placements}; a member takes DDP "
                    "or FSDP2, with no tensor parallelism beneath"
                )
    if others := spans - {world := distributed.get_world_size()}:
        raise OperatorError(
            f"this model lies on {min(others)} of {world} ranks, but all ranks are one member; "
            "start each member with a torchrun of its own"
        )


def _contribution(own: DTensor, part: slice) -> Tensor:
    """That part, with zeros for what is another rank's to give."""
    places = zip(own.placements, own.device_mesh.get_coordinate() or (), strict=True)
    is_copy = any(index and each.is_replicate() for each, index in places)
    with _rows_around(own, part) as (rows, inside):
        values = rows.view(-1)[inside]
    return values.zero_() if is_copy else values


@contextmanager
def _rows_around(own: DTensor, part: slice) -> Iterator[tuple[Tensor, slice]]:
    """The whole rows that hold a part, and its place in them. Our shard's values are copied in, and
    afterwards back. The rest are zeros."""
    box, mesh = [range(size) for size in own.shape or (1,)], own.device_mesh
    for each, count, index in zip(
        own.placements, mesh.shape, mesh.get_coordinate() or (), strict=True
    ):
        if isinstance(each, Shard):  # It cuts as `torch.chunk` does.
            share = math.ceil(len(box[each.dim]) / count)
            box[each.dim] = box[each.dim][index * share : (index + 1) * share]
    row, local = math.prod(own.shape[1:]), own.to_local().view([*map(len, box)])
    first, last = part.start // row, -(-part.stop // row)
    low = max(first, box[0].start)
    high = max(min(last, box[0].stop), low)
    rows = local.new_zeros(last - first, *own.shape[1:])
    ours = local[low - box[0].start : high - box[0].start]
    there = rows[(slice(low - first, high - first), *(slice(e.start, e.stop) for e in box[1:]))]
    there.copy_(ours)
    yield rows, slice(part.start - first * row, part.stop - first * row)
    ours.copy_(there)


def _length(part: slice) -> int:
    return int(part.stop - part.start)
