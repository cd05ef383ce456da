"""A leaner forward pass for Llama's layers: transformers' formulas, on the same parameters.

It normalises in one kernel, casts each layer input once instead of once a projection, and rotates
queries and keys together in the precision that attention will use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer, LlamaRMSNorm

from protocol.training.model.attention import Examples, attend


def streamline(model: nn.Module) -> None:
    """Give the model's Llama layers, if it has any, the lean forward pass."""
    for module in model.modules():
        if type(module) is LlamaDecoderLayer and not module.self_attn.config.attention_bias:
            module.forward = partial(_forward, module, module.forward)


def _forward(
    layer: LlamaDecoderLayer, original: Callable[..., Tensor], x: Tensor, **inputs: Any
) -> Tensor:
    if inputs["use_cache"]:
        return original(x, **inputs)
    (cos, sin), mask = inputs["position_embeddings"], inputs["attention_mask"]
    x = x + _attend(layer.self_attn, _normalise(layer.input_layernorm, x), cos, sin, mask)
    fed: Tensor = layer.mlp(_normalise(layer.post_attention_layernorm, x))
    return x + fed


def _normalise(norm: LlamaRMSNorm, x: Tensor) -> Tensor:
    x = functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon)
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def _attend(
    attention: LlamaAttention, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | Examples | None
) -> Tensor:
    config, heads = attention.config, (-1, attention.head_dim)
    projections = (attention.q_proj, attention.k_proj)
    if all(type(each) is nn.Linear for each in projections):
        both = functional.linear(x, torch.cat([each.weight.to(x.dtype) for each in projections]))
    else:  # One has an adapter.
        both = torch.cat([each(x) for each in projections], -1)
    both = _rotate(both.unflatten(-1, heads), cos, sin)
    queries, keys = both.split([config.num_attention_heads, config.num_key_value_heads], dim=2)
    values = attention.v_proj(x).unflatten(-1, heads)
    dropout = (attention.attention_dropout or 0.0) if attention.training else 0.0
    mixed = attend(queries, keys, values, mask, attention.scaling, dropout)
    output: Tensor = attention.o_proj(mixed.flatten(2))
    return output


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding. With the sign moved into `sin`, swapping a head's halves is one roll."""
    half = x.shape[-1] // 2
    sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
    cos, sin = cos[:, :, None].to(x.dtype), sin[:, :, None].to(x.dtype)
    return torch.addcmul(x * cos, x.roll(half, -1), sin)
