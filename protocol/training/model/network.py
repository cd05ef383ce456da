"""A transformers model, arranged to take whole rows of a page quickly and in little memory."""

import gc
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from protocol.training.data.batch import Batch
from protocol.training.devices import Precision, autocast, holds_bfloat16, out_of_memory
from protocol.training.model import attention, experts
from protocol.training.model.causal_lm import parameters, unflatten
from protocol.training.model.compiling import Compiler
from protocol.training.model.head import Head, score
from protocol.training.model.llama import streamline
from protocol.training.model.partial_files import read_base

_KERNEL_ALIGNMENT = 16


class Network(nn.Module):
    """Calling it on a batch gives the mean loss of its trained tokens."""

    def __init__(self, model: PreTrainedModel, *, compile: bool | None = False) -> None:
        """`compile` is as in `LocalConfig`."""
        super().__init__()
        self.model = model
        self.blocks = _blocks(model)
        self.checkpointing = False
        half_base = any(value.dtype == torch.bfloat16 for value in model.parameters())
        self.has_half_base = self.has_one_precision = half_base
        self.autocast: Precision = partial(autocast, half_base=half_base)
        experts.adopt(model)  # First, since finding the head takes a pass.
        with self.autocast(model.device) if half_base else nullcontext():
            self.head = Head.of(model.eval())
        attention.adopt(model)
        streamline(model)
        self.compiler = Compiler(compile)
        if compile is not False:
            _keep_out_of_graphs(model)
        for block in self.blocks:
            block.forward = partial(self._run_block, block, block.forward)
        if self.head:
            self.head.score = self._score

    def forward(self, batch: Batch) -> Tensor:
        targets = batch.targets
        with self.autocast(targets.device):
            features, output = self._features(batch)
            if self.head:
                loss = self.head.loss(features, targets)
            else:
                loss = functional.cross_entropy(features.float(), targets, reduction="sum")
        loss = loss / max(len(targets), 1)
        # A mixture of experts adds its router's balance, where its config asks for that.
        if isinstance(balance := output.get("aux_loss"), Tensor):
            loss = loss + balance * self.model.config.router_aux_loss_coef
        return loss

    def logits(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """Float32 logits with their targets, in the trained tokens' order, a chunk at a time."""
        targets = batch.targets
        with self.autocast(targets.device):
            features, _ = self._features(batch)
        size = self.head.chunk_tokens if self.head else len(features)
        for chunk, wanted in zip(features.split(size), targets.split(size), strict=True):
            with self.autocast(targets.device):
                logits = self.head.logits(chunk) if self.head else chunk.float()
            yield logits, wanted

    def _features(self, batch: Batch) -> tuple[Tensor, Any]:
        """For each target the head's input, or the logits where the head cannot be split off."""
        with attention.inputs_for(self.model, batch) as given:
            if not self.head:
                output = self.model(**given)
                return batch.pick(output.logits.flatten(0, 1)), output
            with self.head.bypassed() as inputs:
                output = self.model(**given)
        return batch.pick(inputs[0].flatten(0, -2)), output

    def _run_block(
        self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        def call(function: Callable[..., Any]) -> Any:
            if self.checkpointing and torch.is_grad_enabled():
                return checkpoint(partial(function, **kwargs), *args, use_reentrant=False)
            return function(*args, **kwargs)

        device = self.model.device
        if not self.compiler.is_on(device) or not _is_aligned(block):
            return call(forward)
        if args and not args[0].requires_grad and any(p.requires_grad for p in block.parameters()):
            # Behind frozen embeddings, the first block would otherwise need a graph of its own.
            args = (args[0].detach().requires_grad_(), *args[1:])
        return self.compiler.run(forward, call, device)

    def _score(self, raw: Tensor, targets: Tensor, scale: float, cap: float | None) -> Any:
        if len(raw) == 1 or not self.compiler.is_on(raw.device):  # One row would get its own graph.
            return score(raw, targets, scale, cap)
        for each in (raw, targets):  # A chat's last chunk has any length.
            torch._dynamo.maybe_mark_dynamic(each, 0)
        return self.compiler.run(score, lambda f: f(raw, targets, scale, cap), raw.device)


def _is_aligned(block: nn.Module) -> bool:
    """A GPU's compiled kernels take every block's parameters to be as well aligned as the first
    one's, and do not check. In the flat weights, a tensor of odd size shifts those after it."""
    return all(
        each.is_cpu or each.storage_offset() * each.element_size() % _KERNEL_ALIGNMENT == 0
        for each in block.parameters()
    )


def _keep_out_of_graphs(model: nn.Module) -> None:
    """PEFT's adapter for stacked experts makes a class in every pass, which no graph would fit."""
    for module in model.modules():
        if type(module).__name__ == "ParamWrapper":
            module.forward = torch.compiler.disable(module.forward)


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: in every family, the list of modules with the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    largest = max(lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=None)
    return list(largest or [])


def place_flat(model: PreTrainedModel, device: torch.device) -> Tensor:
    """Move a blank model to the device: what trains as views of one zeroed vector in flat order,
    and the frozen base from its file."""
    if device.type != "cpu":
        gc.collect()  # An earlier run's network is a reference cycle that still holds the memory.
    named = parameters(model)
    size = sum(value.numel() for value in named.values())
    try:
        flat = torch.zeros(size, dtype=torch.float32, device=device)
        for parameter, stored in read_base(model.config, model):
            dtype = stored.dtype if holds_bfloat16(device) else torch.float32
            parameter.data = stored.to(device, dtype, copy=True)
    except torch.OutOfMemoryError as error:
        raise out_of_memory(device) from error
    views = unflatten(flat, {name: tuple(value.shape) for name, value in named.items()})
    for name, value in named.items():
        value.data = views[name]
    model.to(device)
    return flat
