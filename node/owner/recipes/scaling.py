"""An Aleph Alpha Scaling config, as a Llama. Absent keys have Scaling's defaults."""

import math
from collections.abc import Mapping
from typing import Any

from node.owner.recipes.recipe import Recipe, StepSchedule
from node.owner.recipes.trainer_config import Amount, Count, Fraction, Positive, Size, TrainerConfig

_ONLY_VALUE = {
    "causal": True,
    "lm_head": True,
    "key_query_norm": False,
    "num_local_attention_heads": 0,
    "rotary_percentage": 1.0,
    "masked_softmax.scale": 1.0,
    "image_encoder": False,
    "umup.enable": False,
    **dict.fromkeys(("lora_config", "adapter_config", "softprompt_config", "bitfit_bias_config")),
    **dict.fromkeys(("embedding_head_config", "finetunable_token_ids")),
}
_OTHER_DROPOUT = ("dropout_embedding", "dropout_after_attention", "dropout_after_mlp")
_HARMLESS = (
    *("attention_qkv_in_one", "attention_use_matmul", "precision", "vocab_file"),
    *("layernorm.optimization_type", "masked_softmax.kernel", "masked_softmax.softmax_in_fp32"),
    *("masked_softmax.deterministic_flash_attn_bwd", "reset_position_ids"),
    *(f"fp8_config_{part}" for part in ("attention", "attention_dense_out", "lm_head")),
    *("fp8_config_mlp", "fp8_config_mlp_dense_out"),
    # These belong to features that are refused when they are switched on.
    *("umup", "dropout_image_encoder", "local_attention_window_size"),
)


def recognises(document: Mapping[str, Any]) -> bool:
    return "transformer_architecture" in document


def read(document: Mapping[str, Any], source: str) -> Recipe:
    settings, notes = TrainerConfig(document, source), list[str]()
    model = _model(settings.section("transformer_architecture"), notes)
    recipe = Recipe("an Aleph Alpha Scaling config", model, notes=notes)
    optimizer = settings.section("optimizer")
    optimizer.require("method", "adamw")
    inner = {
        "optimizer": "adamw",
        "betas": [
            optimizer.take("beta1", Fraction, 0.9),
            optimizer.take("beta2", Fraction, 0.95),
        ],
        "epsilon": optimizer.take("eps", Positive, 1e-8),
        "clip_norm": optimizer.take("gradient_clipping", Amount, 0.0) or None,
        "sequence_length": model["max_position_embeddings"],
    }
    if inner["clip_norm"] is None:
        notes.append("gradient_clipping 0.0 means no clipping: clip_norm is null.")
    if batch_size := _batch_size(settings.section("topology")):
        inner["batch_size"] = batch_size
    if group := _group(settings, inner):
        total = settings.take("trainer.train_iterations", Size, None)
        inner["learning_rate"], recipe.schedule = _schedule(group, total)
    recipe.spec = {"seed": settings.take("trainer.seed", Count, 42), "inner": inner}
    if optimizer.take("zero", bool, False):
        recipe.spec["sharding"] = True
        notes.append("zero becomes sharding: a miner splits the model over its own GPUs.")
    recipe.carried, recipe.ignored = settings.carried, settings.ignored()
    return recipe


def _model(model: TrainerConfig, notes: list[str]) -> dict[str, Any]:
    model.require("norm_type", "rms", default="layernorm")
    model.require("mlp_type", "swiglu", default="default")
    for key, value in _ONLY_VALUE.items():
        model.require(key, value)
    rotations = ("rotary", "rotary_complex")
    if model.choose("relative_position_embedding_type", rotations, "rotary") == "rotary_complex":
        notes.append(
            "rotary_complex pairs a head's values otherwise than Llama does: "
            "the same model, with the rows of its queries and keys in another order."
        )
    if model.take("reset_attention_mask", bool, True):
        notes.append("Attention crosses document ends here, although reset_attention_mask is on.")
    if dropped := [key for key in _OTHER_DROPOUT if model.take(key, Fraction, 0.0)]:
        notes.append(
            f"Llama has dropout only on attention, so it trains without {', '.join(dropped)}. "
            "The model is the same; over many epochs it may overfit sooner."
        )
    width, heads = model.take("hidden_size", Size), model.take("num_attention_heads", Size)
    inner = width * model.take("mlp_factor", Positive, 4.0)
    if inner > 2**40 or abs(inner - round(inner)) > 0.01:
        raise model.refusal("mlp_factor", f"which makes {inner:.2f} units; make it a whole number")
    config = {
        "model_type": "llama",
        "vocab_size": model.take("vocab_size", Size),
        "hidden_size": width,
        "intermediate_size": round(inner),
        "num_hidden_layers": model.take("num_layers", Size),
        "num_attention_heads": heads,
        "num_key_value_heads": model.take("attention_num_kv_heads", Size, heads),
        "max_position_embeddings": model.take("sequence_length", Size, 2048),
        "rms_norm_eps": model.take("layernorm.layernorm_epsilon", Positive, 1e-5),
        "rope_theta": model.take("rotary_embedding_base", Positive, 10000.0),
        "attention_bias": model.take("attention_bias", bool, True),
        "attention_dropout": model.take("dropout_attention_probs", Fraction, 0.0),
        "mlp_bias": model.take("mlp_bias", bool, True),
        "tie_word_embeddings": model.take("weight_tying", bool, True),
    }
    notes.append("The config names no initialiser; Llama's own is used.")
    model.ignore(*_HARMLESS)
    model.refuse_the_rest()
    return config


def _batch_size(topology: TrainerConfig) -> int | None:
    factors = ("micro_batch_size", "gradient_accumulation_steps", "data_parallel_size")
    if topology.has("global_batch_size"):
        return int(topology.take("global_batch_size", Size))
    if all(map(topology.has, factors)):
        return int(math.prod(topology.take(key, Size) for key in factors))
    return None


def _group(settings: TrainerConfig, inner: dict[str, Any]) -> TrainerConfig | None:
    """The scheduler of the one group of parameters, whose decay goes into `inner`."""
    key = "training_groups" if settings.has("training_groups") else "training.training_groups"
    groups = settings.sections(key)
    if len(groups) > 1:
        raise settings.refusal(key, "to several groups, but all our parameters share one; keep one")
    if not groups:
        # Scaling's first release had no groups.
        settings.require("training.finetune", False)
        inner["weight_decay"] = settings.take("training.weight_decay", Amount, 0.0)
        has_rate = settings.has("learning_rate_scheduler")
        return settings.section("learning_rate_scheduler") if has_rate else None
    for subset in ("parameters_include", "parameters_exclude"):
        groups[0].require(subset, None)
    groups[0].require("independent_weight_decay", False)
    inner["weight_decay"] = groups[0].take("weight_decay", Amount, 0.0)
    return groups[0].section("learning_rate_scheduler")


def _schedule(scheduler: TrainerConfig, total: int | None) -> tuple[float, StepSchedule]:
    scheduler.require("learning_rate_warmup_delay_steps", 0)
    rate = scheduler.take("learning_rate", Positive)
    warmup = scheduler.take("learning_rate_warmup_steps", Count, 0)
    styles = ("constant", "linear", "cosine")
    style = scheduler.choose("learning_rate_decay_style", styles, "cosine")
    if style == "constant":
        return rate, StepSchedule(warmup, total=total)
    # Scaling counts the warm-up among the decay's steps.
    steps = scheduler.take("learning_rate_decay_iters", Size) - warmup
    if steps <= 0:
        raise scheduler.refusal("learning_rate_decay_iters", "within the warm-up; raise it")
    share = scheduler.take("learning_rate_minimum", Amount, 0.0) / rate
    return rate, StepSchedule(warmup, 0, style, steps, share, total)
