"""The settings of a Jais model: GPT-2's layout with ALiBi, SwiGLU and muP's scales."""

import math
from typing import Any, ClassVar

from transformers import PreTrainedConfig

ACTIVATIONS = ("swiglu", "geglu", "reglu", "gelu", "gelu_new", "relu", "silu")
POSITION_EMBEDDINGS = ("alibi", "learned")


class JaisConfig(PreTrainedConfig):
    model_type = "jais"
    attribute_map: ClassVar[dict[str, str]] = {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "n_positions": "max_position_embeddings",
    }

    vocab_size: int = 84992
    hidden_size: int = 1088
    num_hidden_layers: int = 14
    num_attention_heads: int = 17
    intermediate_size: int = 2912
    max_position_embeddings: int = 2048
    position_embedding_type: str = "alibi"
    activation_function: str = "swiglu"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True

    embd_pdrop: float = 0.0
    attn_pdrop: float = 0.0
    resid_pdrop: float = 0.0

    embeddings_scale: float = 1.0
    output_logits_scale: float = 1.0
    scale_qk_dot_by_d: bool = False
    """Divide attention scores by the head's width, rather than by its square root."""
    kernel_rate_scale: float = 1.0
    """The share of the learning rate that the blocks' matrices get."""

    initializer_range: float = 0.02
    """The standard deviation, before truncation, of matrices that read the residual stream."""
    output_initializer_range: float = 0.02
    """The same, of those that write to it."""
    embedding_initializer_range: float = 0.02
    initializer_cutoff: float | None = 2.0
    """Initial values lie within this many standard deviations; with none, anywhere."""

    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        _adopt_published_keys(kwargs)
        super().__post_init__(**kwargs)  # type: ignore[no-untyped-call]
        self.intermediate_size = self.intermediate_size or 4 * self.hidden_size
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.activation_function not in ACTIVATIONS:
            raise ValueError(f"activation_function must be one of {', '.join(ACTIVATIONS)}")
        if self.position_embedding_type not in POSITION_EMBEDDINGS:
            raise ValueError("position_embedding_type must be alibi or learned")
        for name in _POSITIVE:
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number")
        if self.initializer_cutoff is not None and not self.initializer_cutoff > 0:
            raise ValueError("initializer_cutoff must be a positive number, or null")


_POSITIVE = (
    *("embeddings_scale", "output_logits_scale", "kernel_rate_scale", "layer_norm_epsilon"),
    *("initializer_range", "output_initializer_range", "embedding_initializer_range"),
)
_ONLY_VALUE = {
    "alibi_scaling": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}


def _adopt_published_keys(settings: dict[str, Any]) -> None:
    """Jais checkpoints on the Hub name muP's scales in two other ways."""
    for key, value in _ONLY_VALUE.items():
        if settings.pop(key, value) != value:
            raise ValueError(f"{key} must be {value}")
    for key in ("embeddings_scale", "scale_qk_dot_by_d"):
        if f"mup_{key}" in settings:
            settings[key] = settings.pop(f"mup_{key}")
    if "width_scale" in settings or "mup_width_scale" in settings:
        width = settings.pop("mup_width_scale", settings.pop("width_scale", 1.0))
        settings["output_logits_scale"] = width * settings.pop("mup_output_alpha", 1.0)
        settings["kernel_rate_scale"] = width
