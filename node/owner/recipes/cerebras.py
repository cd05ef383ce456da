"""Cerebras Model Zoo parameters of a GPT-style model, as a Jais."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from node.owner.recipes.recipe import Recipe, StepSchedule
from node.owner.recipes.trainer_config import Amount, Count, Fraction, Positive, Size, TrainerConfig

_ACTIVATIONS = ("swiglu", "geglu", "reglu", "gelu", "gelu_new", "relu", "silu")
_ONLY_VALUE = {
    "norm_type": "layernorm",
    "embedding_layer_norm": False,
    "use_position_embedding": True,
    "position_embedding_offset": 0,
    "alibi_trainable_slopes": False,
    "pos_scaling_factor": 1.0,
    "attention_module": "aiayn_attention",
    "attention_type": "scaled_dot_product",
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
    # These belong to kinds of position embedding that are refused.
    *("num_relative_attention_buckets", "rotary_dim", "rope_theta", "pad_rope"),
)
_INITIALIZERS = {
    "initializer": "initializer_range",
    "output_layer_initializer": "output_initializer_range",
    "embedding_initializer": "embedding_initializer_range",
}


def recognises(document: Mapping[str, Any]) -> bool:
    model = _as_one_level(document).get("model")
    if not isinstance(model, dict) or "model_type" in model:
        return False
    return "filter_size" in model or bool(document.keys() & {"runconfig", "train_input"})


def _as_one_level(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """The `trainer:` layout of release 2.4 and later, in the older one's sections."""
    init = _section(_section(document, "trainer"), "init")
    if not init:
        return document
    model = {key: value for key, value in _section(init, "model").items() if key != "name"}
    optimizer: dict[str, Any] = {}
    for name in _section(init, "optimizer"):
        optimizer = {"optimizer_type": name, **_section(init["optimizer"], name)}
    if "lr" in optimizer:
        optimizer["learning_rate"] = optimizer.pop("lr")
    if pieces := _schedulers(init.get("schedulers")):
        optimizer["learning_rate"] = pieces
    if norm := _section(init, "precision").get("max_gradient_norm"):
        optimizer["max_gradient_norm"] = norm
    return {
        "model": model,
        "optimizer": optimizer,
        "runconfig": {
            "max_steps": _section(init, "loop").get("max_steps"),
            "seed": init.get("seed"),
        },
        "train_input": _section(_section(document["trainer"], "fit"), "train_dataloader"),
        "sparsity": init.get("sparsity"),
    }


def _schedulers(listed: object) -> list[dict[str, Any]]:
    pieces = []
    for entry in listed if isinstance(listed, list) else [listed]:
        for name in entry if isinstance(entry, dict) else ():
            settings = _section(entry, name)
            if name == "SequentialLR":
                pieces += _schedulers(settings.get("schedulers"))
            else:
                pieces.append({"scheduler": name, **settings})
    return pieces


def _section(document: Any, key: str) -> Mapping[str, Any]:
    return section if isinstance(section := document.get(key), dict) else {}


def read(document: Mapping[str, Any], source: str) -> Recipe:
    settings = TrainerConfig(_as_one_level(document), source)
    settings.require("sparsity", None)
    recipe = Recipe("Cerebras Model Zoo parameters", _model(settings.section("model")))
    inner = {}
    if settings.has("optimizer"):
        inner = _optimizer(settings.section("optimizer"), recipe)
        schedule = StepSchedule()
        if settings.has("optimizer.learning_rate"):
            rated = _schedule(settings.section("optimizer"), recipe.notes)
            inner["learning_rate"], schedule = rated
        else:
            recipe.notes.append("The config names no learning rate; ours is used.")
        recipe.schedule = replace(schedule, total=settings.take("runconfig.max_steps", Size, None))
    if settings.has("train_input.batch_size"):
        inner["batch_size"] = settings.take("train_input.batch_size", Size)
    inner["sequence_length"] = settings.take(
        "train_input.max_sequence_length", Size, recipe.model["max_position_embeddings"]
    )
    recipe.spec = {"seed": settings.take("runconfig.seed", Count, 0), "inner": inner}
    if settings.has("runconfig.checkpoint_path"):
        recipe.notes.append("The weights are fresh: runconfig.checkpoint_path is not read.")
    recipe.carried, recipe.ignored = settings.carried, settings.ignored()
    return recipe


def _model(model: TrainerConfig) -> dict[str, Any]:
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


def _optimizer(optimizer: TrainerConfig, recipe: Recipe) -> dict[str, Any]:
    decoupled = optimizer.choose("optimizer_type", ("adamw", "adam")) == "adamw"
    inner = {
        "optimizer": "adamw",
        "betas": list(optimizer.take("betas", tuple[Fraction, Fraction], (0.9, 0.999))),
        "epsilon": optimizer.take("eps", Positive, 1e-6 if decoupled else 1e-8),
        "weight_decay": optimizer.take("weight_decay", Amount, 0.0),
        "clip_norm": optimizer.take("max_gradient_norm", Amount, None) or None,
    }
    if inner["weight_decay"] and not decoupled:
        raise optimizer.refusal("weight_decay", "but our decay is decoupled; choose AdamW")
    if not optimizer.take("correct_bias", bool, True):
        recipe.notes.append("AdamW corrects its bias here, although correct_bias is false.")
    optimizer.require("max_gradient_value", None)
    groups = optimizer.section("adjust_learning_rate")
    recipe.model["kernel_rate_scale"] = groups.take("decoder_kernel", Positive, 1.0)
    groups.refuse_the_rest()
    return inner


@dataclass(frozen=True)
class _Stretch:
    shape: Literal["constant", "linear", "cosine"]
    start: float
    end: float
    steps: int


def _stretch(piece: TrainerConfig) -> _Stretch:
    shapes: dict[str, Any] = {"constant": "constant", "linear": "linear", "cosinedecay": "cosine"}
    name = piece.choose("scheduler", [*shapes, *(f"{each}lr" for each in shapes)])
    shape = shapes[name.removesuffix("lr")]
    piece.require("cycle", False)
    length = "steps" if piece.has("steps") else "total_iters"
    if shape == "constant":
        rate = piece.take("learning_rate", Positive)
        return _Stretch(shape, rate, rate, piece.take(length, Count, 0))
    start, end = (piece.take(f"{side}_learning_rate", Amount) for side in ("initial", "end"))
    return _Stretch(shape, start, end, piece.take(length, Size))


def _schedule(optimizer: TrainerConfig, notes: list[str]) -> tuple[float, StepSchedule]:
    """The peak rate, and the way to and from it."""
    pieces = [_stretch(piece) for piece in optimizer.sections("learning_rate")]
    if not pieces:
        return optimizer.take("learning_rate", Positive), StepSchedule()
    rate, schedule = max(pieces[0].start, pieces[0].end), StepSchedule()
    if pieces[0].shape == "linear" and pieces[0].start < rate:
        if pieces[0].start:
            notes.append(f"The warm-up starts from 0, not from {pieces[0].start:g}.")
        schedule = replace(schedule, warmup=pieces.pop(0).steps)
    while pieces and _is_level(pieces[0], rate):
        schedule = replace(schedule, hold=schedule.hold + pieces.pop(0).steps)
    if pieces and math.isclose(pieces[0].start, rate, rel_tol=1e-3) and pieces[0].end < rate:
        fall = pieces.pop(0)
        share = fall.end / rate
        schedule = replace(schedule, decay=fall.shape, decay_steps=fall.steps, final_share=share)
    if not all(_is_level(piece, rate * schedule.final_share) for piece in pieces):
        raise optimizer.refusal(
            "learning_rate",
            "to a shape that we cannot follow; use a linear warm-up, a level stretch and one "
            "linear or cosine decay, each starting where the last one ended",
        )
    return rate, schedule


def _is_level(piece: _Stretch, rate: float) -> bool:
    return all(math.isclose(side, rate, rel_tol=1e-3) for side in (piece.start, piece.end))
