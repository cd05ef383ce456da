"""The `model` section, as a Jais config."""

import math
from typing import Any

from node.owner.recipes.trainer_config import Fraction, Positive, Size, TrainerConfig

_FAMILIES = ("gpt2", "gpt3", "btlm", "jais")
_ACTIVATIONS = ("swiglu", "geglu", "reglu", "gelu", "gelu_new", "relu", "silu")
_ONLY_VALUE = {
    "norm_type": "layernorm",
    "use_rms_norm": False,
    "embedding_layer_norm": False,
    "use_position_embedding": True,
    "position_embedding_offset": 0,
    "alibi_trainable_slopes": False,
    "pos_scaling_factor": 1.0,
    "attention_module": "aiayn_attention",
    "attention_type": "scaled_dot_product",
    "attention_logits_alpha": 1.0,
    "scale_qk_dot_by_layer_idx": False,
    "use_projection_bias_in_attention": True,
    "use_ffn_bias_in_attention": True,
    "use_ffn_bias": True,
    "use_bias_in_output": False,
    "extra_attention_params": None,
    "attention_sliding_window_length": None,
    "fixed_sparse_attention": None,
    "lora_params": None,
    "sparsity": None,
}
_HARMLESS = (
    *("mixed_precision", "fp16_type", "use_bfloat16", "boundary_casting", "attention_kernel"),
    *("attention_softmax_fp32", "compute_eval_metrics", "loss_scaling", "loss_weight"),
    *("precision_opt_level", "allow_multireplica", "alibi_implementation"),
    # These belong to kinds of position embedding that are refused.
    *("num_relative_attention_buckets", "rotary_dim", "rope_theta", "pad_rope"),
)
_INITIALIZERS = {
    "initializer": "initializer_range",
    "output_layer_initializer": "output_initializer_range",
    "embedding_initializer": "embedding_initializer_range",
}
_SAME_WIDENING = 0.02
"""A filter's size is rounded, so it never grows quite as the hidden size does."""


def read_model(model: TrainerConfig) -> dict[str, Any]:
    model.choose("name", _FAMILIES, "gpt2")
    positions = model.choose("position_embedding_type", ("alibi", "learned"), "learned")
    for key, value in _ONLY_VALUE.items():
        model.require(key, value)
    dropout = model.take("dropout_rate", Fraction, 0.1)
    config = {
        "model_type": "jais",
        "vocab_size": model.take("vocab_size", Size),
        "hidden_size": model.take("hidden_size", Size),
        "num_hidden_layers": model.take("num_hidden_layers", Size),
        "num_attention_heads": model.take("num_heads", Size),
        "intermediate_size": model.take("filter_size", Size),
        "max_position_embeddings": model.take("max_position_embeddings", Size),
        "position_embedding_type": positions,
        "activation_function": model.choose("nonlinearity", _ACTIVATIONS, "gelu"),
        "layer_norm_epsilon": model.take("layer_norm_epsilon", Positive, 1e-5),
        "tie_word_embeddings": model.take("share_embedding_weights", bool, True),
        "embd_pdrop": model.take("embedding_dropout_rate", Fraction, dropout),
        "attn_pdrop": model.take("attention_dropout_rate", Fraction, dropout),
        "resid_pdrop": dropout,
        "embeddings_scale": model.take("embeddings_scale", Positive, 1.0),
        "output_logits_scale": model.take("output_logits_scale", Positive, 1.0),
        "scale_qk_dot_by_d": model.take("scale_qk_dot_by_d", bool, False),
    }
    config |= _initializers(model, config["num_hidden_layers"])
    if model.has("mup_base_hidden_size") or model.has("mup_base_filter_size"):
        config |= _scaled_from_base(model, config)
    model.ignore(*_HARMLESS, "initializer_range")
    model.refuse_the_rest()
    return config


def _initializers(model: TrainerConfig, layers: int) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, ours in _INITIALIZERS.items():
        if model.has(key):
            config[ours], cutoff = _initializer(model.section(key))
        else:
            damping = math.sqrt(2 * layers) if key == "output_layer_initializer" else 1
            config[ours], cutoff = model.take("initializer_range", Positive, 0.02) / damping, 2.0
        if config.setdefault("initializer_cutoff", cutoff) != cutoff:
            raise model.refusal(key, "and truncated unlike `initializer`; truncate all three alike")
    return config


def _initializer(initializer: TrainerConfig) -> tuple[float, float | None]:
    """The standard deviation, and at how many of them it is truncated."""
    distribution = initializer.choose("name", ("truncated_normal", "normal"))
    initializer.require("mean", 0.0)
    deviation = initializer.take("std", Positive)
    if distribution == "normal":
        return deviation, None
    high = initializer.take("b", Positive, 2 * deviation)
    if not math.isclose(initializer.take("a", float, -2 * deviation), -high, rel_tol=1e-3):
        raise initializer.refusal("a", "but we truncate evenly; make it the negative of b")
    return deviation, float(f"{high / deviation:.3g}")


def _scaled_from_base(model: TrainerConfig, config: dict[str, Any]) -> dict[str, float]:
    """From release 2.3 on, muP names the model that was tuned, and the scales follow from it."""
    width = config["hidden_size"] / model.take("mup_base_hidden_size", Positive)
    inner_width = config["intermediate_size"] / model.take("mup_base_filter_size", Positive)
    if not math.isclose(width, inner_width, rel_tol=_SAME_WIDENING):
        raise model.refusal(
            "mup_base_filter_size",
            "but all matrices have one rate here; widen filter_size as much as hidden_size",
        )
    model.require("output_logits_scale", None)
    power = 1 if model.take("scale_output_logits_by_d", bool, True) else 0.5
    depth = 2 * config["num_hidden_layers"]
    output = "output_initializer_range"
    if not model.has("output_layer_initializer"):
        config = config | {output: model.take("initializer_range", Positive, 0.02)}
    return {
        "initializer_range": config["initializer_range"] / math.sqrt(width),
        output: config[output] / math.sqrt(width * depth),
        "output_logits_scale": model.take("output_logits_alpha", Positive, 1.0) / width**power,
        "kernel_rate_scale": 1 / width,
    }
