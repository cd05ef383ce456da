"""The Jais language model, which transformers lacks. Importing this registers it with `Auto*`.

Parameters are named and laid out as in GPT-2, as they are in the published Jais checkpoints.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.pytorch_utils import Conv1D

from protocol.training.model.jais_config import JaisConfig

_GATES = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two; further heads fall between its terms."""
    power = 2 ** (heads.bit_length() - 1)
    series = [2 ** (-8 * head / power) for head in range(1, power + 1)]
    between = [2 ** (-8 * (head + 0.5) / power) for head in range(heads - power)]
    return series + between


class JaisProjection(Conv1D):
    """An affine map that knows how widely its first values are drawn."""

    def __init__(self, inputs: int, outputs: int, deviation: float) -> None:
        super().__init__(outputs, inputs)  # type: ignore[no-untyped-call]
        self.deviation = deviation


class JaisAttention(nn.Module):
    def __init__(self, config: JaisConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_size = config.hidden_size // config.num_attention_heads
        self.scale = self.head_size ** (-1.0 if config.scale_qk_dot_by_d else -0.5)
        self.dropout = config.attn_pdrop
        width = config.hidden_size
        self.c_attn = JaisProjection(width, 3 * width, config.initializer_range)
        self.c_proj = JaisProjection(width, width, config.output_initializer_range)

    def forward(self, hidden: Tensor, bias: Tensor, cache: Cache | None) -> Tensor:
        projected = self.c_attn(hidden).unflatten(-1, (3, -1, self.head_size))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        if cache is not None:
            key, value = cache.update(key, value, self.layer)
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, bias, self.dropout * self.training, scale=self.scale
        )
        output: Tensor = self.c_proj(mixed.transpose(1, 2).flatten(2))
        return output


class JaisMLP(nn.Module):
    def __init__(self, config: JaisConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        gate = _GATES.get(config.activation_function)
        self.c_fc = JaisProjection(width, inner, config.initializer_range)
        self.c_fc2 = JaisProjection(width, inner, config.initializer_range) if gate else None
        self.c_proj = JaisProjection(inner, width, config.output_initializer_range)
        self.act = ACT2FN[gate or config.activation_function]

    def forward(self, hidden: Tensor) -> Tensor:
        inner = self.c_fc(hidden)
        inner = self.act(inner) if self.c_fc2 is None else inner * self.act(self.c_fc2(hidden))
        output: Tensor = self.c_proj(inner)
        return output


class JaisBlock(GradientCheckpointingLayer):
    def __init__(self, config: JaisConfig, layer: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.attn = JaisAttention(config, layer)
        self.ln_2 = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mlp = JaisMLP(config)
        self.drop = nn.Dropout(config.resid_pdrop)

    def forward(self, hidden: Tensor, bias: Tensor, cache: Cache | None = None) -> Tensor:
        hidden = hidden + self.drop(self.attn(self.ln_1(hidden), bias, cache))
        output: Tensor = hidden + self.drop(self.mlp(self.ln_2(hidden)))
        return output


class JaisModel(nn.Module):
    def __init__(self, config: JaisConfig) -> None:
        super().__init__()
        learned = config.position_embedding_type == "learned"
        self.slopes = [0.0] if learned else alibi_slopes(config.num_attention_heads)
        self._slopes = torch.tensor(self.slopes)
        """Sent to a device once, since that waits for it. A buffer would be rounded with a model
        that is cast, and left empty by `from_pretrained`."""
        self.embeddings_scale = config.embeddings_scale
        self.wte = nn.Embedding(config.vocab_size, config.hidden_size)
        self.wpe = (
            nn.Embedding(config.max_position_embeddings, config.hidden_size) if learned else None
        )
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.ModuleList(JaisBlock(config, n) for n in range(config.num_hidden_layers))
        self.ln_f = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)

    def forward(self, input_ids: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
        new = input_ids.shape[1]
        length = new + (cache.get_seq_length() if cache is not None else 0)
        places = torch.arange(length, device=input_ids.device)
        hidden = self.wte(input_ids)
        if self.wpe is not None:
            positions = places if mask is None else (mask.cumsum(-1) - 1).clamp(min=0)
            hidden = hidden + self.wpe(positions[..., -new:])
        hidden = self.drop(hidden * self.embeddings_scale)
        bias = self._attention_bias(places[-new:, None] - places, mask)
        # Cast once, or autocast would keep a copy for each block's backward pass.
        autocast = torch.is_autocast_enabled(hidden.device.type)
        bias = bias.to(torch.get_autocast_dtype(hidden.device.type) if autocast else hidden.dtype)
        for block in self.h:
            hidden = block(hidden, bias, cache=cache)
        output: Tensor = self.ln_f(hidden)
        return output

    def _attention_bias(self, distance: Tensor, mask: Tensor | None) -> Tensor:
        """[batch or 1, heads or 1, queries, keys]"""
        unseen = (distance < 0)[None, None]
        if mask is not None:
            # Padding still sees itself: a row with nothing to see would turn into NaN.
            unseen = unseen | ((mask[:, None, None, :] == 0) & (distance != 0))
        if self._slopes.device != distance.device:
            self._slopes = torch.tensor(self.slopes, device=distance.device)
        slopes = self._slopes[:, None, None]
        return torch.where(unseen, -math.inf, -slopes * distance)


class JaisForCausalLM(PreTrainedModel, GenerationMixin):
    config: JaisConfig
    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["JaisBlock"]  # noqa: RUF012
    _tied_weights_keys = {"lm_head.weight": "transformer.wte.weight"}  # noqa: RUF012
    _keys_to_ignore_on_load_unexpected = [r"relative_pe\.slopes"]  # noqa: RUF012

    def __init__(self, config: JaisConfig) -> None:
        super().__init__(config)
        self.transformer = JaisModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()  # type: ignore[no-untyped-call]

    def get_input_embeddings(self) -> nn.Module:
        return self.transformer.wte

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.transformer.register_module("wte", value)

    def learning_rate_scales(self) -> dict[str, float]:
        """muP slows the blocks' matrices. Embeddings, biases and norms keep the full rate."""
        matrices = self.transformer.h.named_parameters("transformer.h")
        return {name: self.config.kernel_rate_scale for name, value in matrices if value.ndim == 2}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        if cache is None and use_cache:
            cache = DynamicCache(config=self.config)
        hidden = self.transformer(input_ids, attention_mask, cache)[:, -logits_to_keep:]
        # The head has no bias, so the scale can go on its far narrower input.
        logits = self.lm_head(hidden * self.config.output_logits_scale)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)

    def _init_weights(self, module: nn.Module) -> None:
        config = self.config
        if isinstance(module, nn.Embedding):
            self._draw(module.weight, config.embedding_initializer_range)
        elif isinstance(module, nn.Linear):
            self._draw(module.weight, config.initializer_range)
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
            init.zeros_(module.bias)
        elif isinstance(module, JaisProjection):
            self._draw(module.weight, module.deviation)
            init.zeros_(module.bias)

    def _draw(self, weight: Tensor, deviation: float) -> None:
        if (cutoff := self.config.initializer_cutoff) is None:
            init.normal_(weight, std=deviation)
        else:
            init.trunc_normal_(weight, std=deviation, a=-cutoff * deviation, b=cutoff * deviation)


AutoConfig.register(JaisConfig.model_type, JaisConfig)
AutoModelForCausalLM.register(JaisConfig, JaisForCausalLM)
