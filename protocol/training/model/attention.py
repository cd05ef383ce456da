"""Attention that stays on a GPU's fused kernels, and never reads a value back from the device.

Left to itself, transformers does three costly things.

- Given no padding mask, it reads the positions back to look for packed examples. Given one, it
  reads the mask back to see whether it pads. No token that counts comes after padding, so we pass
  a mask, to a mask function that does not look at it, and say for ourselves what is packed.
- It keeps packed examples apart with a mask of `sequence_length`² a row, which the flash kernel
  does not take. Where that kernel can run, our "mask" is `Examples`, which goes to `varlen_attn`.
- It lets several heads share their keys. On a GPU only the flash kernel can do that, so in float32,
  and on any card before Ampere, SDPA falls to its math kernel and keeps every head's scores.
  There we repeat the keys, which the memory-efficient kernel takes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from protocol.base.platform import gpu
from protocol.training.data.batch import Batch

_NAME = "sdpa_unpadded"
_FLASH_HEAD_SIZES = (*range(8, 193, 8), 256)
"""Those for which the flash kernel has a backward pass on every card that has it at all."""


@dataclass(frozen=True)
class Examples:
    """In place of a mask: a token sees those of its own example, up to itself."""

    starts: Tensor
    positions: Tensor
    """Both as in `Batch`."""
    window: int | None
    """How many tokens it sees at most, with itself."""

    def as_mask(self) -> Tensor:
        places = torch.arange(self.positions.shape[1], device=self.positions.device)
        behind = places[:, None] - places
        seen = (behind >= 0) & (behind <= self.positions[:, None, :, None])
        return seen if self.window is None else seen & (behind < self.window)


_packing: ContextVar[tuple[Tensor, Tensor | None] | None] = ContextVar("packing", default=None)
"""The positions of the packed batch that is passing, and its starts if `varlen_attn` can run."""


def adopt(model: PreTrainedModel) -> None:
    """Give the model this attention, if its family has SDPA and lets it be replaced."""
    if model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation():
        model.set_attn_implementation(_NAME)


@contextmanager
def inputs_for(model: PreTrainedModel, batch: Batch) -> Iterator[dict[str, Any]]:
    """The model's arguments for a batch. Call it inside, and under the pass's autocast."""
    given = {"input_ids": batch.inputs, "use_cache": False}
    if batch.positions is None or model.config._attn_implementation == _NAME:
        given["attention_mask"] = torch.ones_like(batch.inputs)
    if batch.positions is None:
        yield given
        return
    device = batch.inputs.device
    has_kernel = torch.is_autocast_enabled(device.type) and gpu.has_flash_attention(device)
    # A family that can run on the flash kernel hands its mask on without looking at it.
    is_fused = has_kernel and model._supports_flash_attn
    token = _packing.set((batch.positions, batch.starts if is_fused else None))
    try:
        yield given | {"position_ids": batch.positions}
    finally:
        _packing.reset(token)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | Examples | None,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """Causal attention within whole rows. Each tensor is `[rows, tokens, heads, head size]`."""
    kind, size = queries.device.type, queries.shape[-1]
    is_half = torch.is_autocast_enabled(kind)
    fits_flash = is_half and size == values.shape[-1] and size in _FLASH_HEAD_SIZES and not dropout
    if is_half:
        dtype = torch.get_autocast_dtype(kind)
        queries, keys, values = queries.to(dtype), keys.to(dtype), values.to(dtype)
    else:
        # Softmax ignores what all keys share, but a fused backward pass, which computes it again,
        # does not bear its size. Pythia's scores reach 75,000, and nine tenths of its gradient were
        # noise. In bfloat16 the keys have lost their differences already.
        keys = keys - keys.detach().narrow(1, 0, 1)
    if isinstance(mask, Examples) and not fits_flash:
        mask = mask.as_mask()
    # For `varlen_attn` too: it costs little, and needs no option that an older torch may lack.
    can_share = not isinstance(mask, Examples) and (kind == "cpu" or (fits_flash and mask is None))
    if (groups := queries.shape[2] // keys.shape[2]) > 1 and not can_share:
        keys, values = keys.repeat_interleave(groups, 2), values.repeat_interleave(groups, 2)
    if isinstance(mask, Examples):
        return _attend_in_examples(queries, keys, values, mask, scale)
    return functional.scaled_dot_product_attention(
        queries.transpose(1, 2),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=keys.shape[2] < queries.shape[2],
    ).transpose(1, 2)


def _attend_in_examples(
    queries: Tensor, keys: Tensor, values: Tensor, examples: Examples, scale: float | None
) -> Tensor:
    # The row's length bounds the longest example's, which would be another graph for each batch.
    longest, starts = queries.shape[1], examples.starts
    q, k, v = (each.flatten(0, 1).contiguous() for each in (queries, keys, values))
    reach = (-1 if examples.window is None else examples.window - 1, 0)
    mixed = varlen_attn(q, k, v, starts, starts, longest, longest, scale=scale, window_size=reach)
    assert isinstance(mixed, Tensor)
    return mixed.view(queries.shape)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Examples | None,
    **more: Any,
) -> tuple[Tensor, None]:
    """As transformers calls it, with the heads before the tokens."""
    is_causal = more.get("is_causal") is not False and getattr(module, "is_causal", True)
    is_plain = more.get("position_bias") is None and more.get("softcap") is None
    if is_causal and is_plain and query.shape[2] == key.shape[2]:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        scale, dropout = more.get("scaling"), more.get("dropout") or 0.0
        return attend(query, key, value, attention_mask, scale, dropout).contiguous(), None
    mask = attention_mask.as_mask() if isinstance(attention_mask, Examples) else attention_mask
    return sdpa_attention_forward(module, query, key, value, mask, **more)


def _mask(
    *, mask_function: Callable[..., Tensor], attention_mask: Tensor | None = None, **more: Any
) -> Tensor | Examples | None:
    """`mask_function` is the family's rule for whether one place sees another."""
    if not (packing := _packing.get()):
        return sdpa_mask(mask_function=mask_function, **more)
    (positions, starts), reach = packing, more.get("local_size")
    # Transformers allows the skip when the rule is causal, with at most a window or chunks.
    is_causal = more.get("allow_is_causal_skip", False)
    if starts is not None and is_causal:
        torch._dynamo.maybe_mark_dynamic(starts, 0)  # One graph for any number of examples.
        if reach is None or reach >= positions.shape[1]:
            return Examples(starts, positions, None)
        if reach != getattr(more["config"], "attention_chunk_size", None):
            return Examples(starts, positions, reach)

    def within_examples(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        ours, theirs = positions[row, query], positions[row, key]
        return mask_function(row, head, ours, theirs) & (query - ours == key - theirs)

    more |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(mask_function=within_examples, **more)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
