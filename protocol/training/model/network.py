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
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from protocol.training.data.batch import Batch
from protocol.training.devices import Precision, autocast, holds_bfloat16, out_of_memory
from protocol.training.model.causal_lm import parameters, unflatten
from protocol.training.model.head import Head
from protocol.training.model.llama import streamline
from protocol.training.model.partial_files import read_base


def _unpadded_mask(*args: Any, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
    return sdpa_mask(*args, **kwargs)


# Given no padding mask, transformers reads the positions back from the device to look for packed
# sequences; given one, it reads the mask back to see whether it pads. Either stalls a GPU in every
# pass. No token that counts comes after padding, so unless examples are packed we pass a mask, to
# an attention that does not look at it.
_UNPADDED = "sdpa_unpadded"
AttentionInterface.register(_UNPADDED, sdpa_attention_forward)
AttentionMaskInterface.register(_UNPADDED, _unpadded_mask)


class Network(nn.Module):
    """Calling it on a batch gives the mean loss of its trained tokens."""

    def __init__(self, model: PreTrainedModel, *, compile: bool = False) -> None:
        super().__init__()
        self.model = model
        self.blocks = _blocks(model)
        self.checkpointing = False
        half_base = any(value.dtype == torch.bfloat16 for value in model.parameters())
        self.has_half_base = half_base
        self.autocast: Precision = partial(autocast, half_base=half_base)
        with self.autocast(model.device) if half_base else nullcontext():
            self.head = Head.of(model.eval())
        if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
            model.set_attn_implementation(_UNPADDED)
        streamline(model)
        for block in self.blocks:
            # Block by block: they share one compiled graph, and FSDP's hooks stay outside it.
            forward = torch.compile(block.forward) if compile else block.forward
            block.forward = partial(self._run_block, forward)
        if compile and self.head:
            self.head.score = torch.compile(self.head.score)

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
        given = {"input_ids": batch.inputs, "use_cache": False}
        if batch.positions is None:
            given["attention_mask"] = torch.ones_like(batch.inputs)
        else:
            given["position_ids"] = batch.positions
        if not self.head:
            output = self.model(**given)
            return batch.pick(output.logits.flatten(0, 1)), output
        with self.head.bypassed() as inputs:
            output = self.model(**given)
        return batch.pick(inputs[0].flatten(0, -2)), output

    def _run_block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        return forward(*args, **kwargs)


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
