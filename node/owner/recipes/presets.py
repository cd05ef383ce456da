"""Runs that need no config file. Their sizes are in docs/recipes.md."""

import dataclasses
from collections.abc import Callable
from typing import Any

from node.owner.recipes.recipe import Recipe, StepSchedule

_ADAMW: dict[str, Any] = {
    "optimizer": "adamw",
    "betas": [0.9, 0.95],
    "epsilon": 1e-8,
    "weight_decay": 0.1,
}


def _demo() -> Recipe:
    from node.owner.recipes.demo import demo_spec

    demo = demo_spec()
    spec = demo.model_dump(mode="json", exclude_defaults=True)
    spec["inner"] = dataclasses.asdict(demo.inner)
    del spec["schedule"], spec["update"]  # They suit the demo, and the planner fits the run's own.
    spec["rounds"] = 100  # It is for trying runs out, and its few tokens would end one at once.
    return Recipe("a preset", spec.pop("model"), spec)


def _gpt_neo_125m() -> Recipe:
    model = {
        "model_type": "gpt_neo",
        "vocab_size": 50257,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_layers": 12,
        "num_heads": 12,
        "attention_types": [[["global", "local"], 6]],
        "window_size": 256,
        "max_position_embeddings": 2048,
    }
    return Recipe("a preset", model)


def _jais_256m() -> Recipe:
    model = {
        "model_type": "jais",
        "vocab_size": 84992,
        "hidden_size": 1088,
        "intermediate_size": 2912,
        "num_hidden_layers": 14,
        "num_attention_heads": 17,
        "max_position_embeddings": 2048,
        "embeddings_scale": 9.1705785388303,
        "output_logits_scale": 0.2576902348606329,
        "scale_qk_dot_by_d": True,
        "kernel_rate_scale": 256 / 1088,
        "initializer_range": 0.04203434605680388,
        "output_initializer_range": 0.007943744727823684,
        "embedding_initializer_range": 0.0866560243479838,
    }
    inner = {"learning_rate": 0.0016, "clip_norm": 1.0, "batch_size": 256, "sequence_length": 2048}
    schedule = StepSchedule(695, decay="linear", decay_steps=23995, final_share=0.1, total=24690)
    return Recipe("a preset", model, {"seed": 1, "inner": _ADAMW | inner}, schedule)


def _llama_1b() -> Recipe:
    model = {
        "model_type": "llama",
        "vocab_size": 32000,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
    }
    return Recipe("a preset", model)


def _scaling_3b() -> Recipe:
    model = {
        "model_type": "llama",
        "vocab_size": 65536,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 24,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    inner = {"learning_rate": 4e-4, "clip_norm": None, "batch_size": 1024, "sequence_length": 4096}
    schedule = StepSchedule(500, decay="cosine", decay_steps=71500, final_share=0.1, total=72000)
    spec = {"seed": 42, "sharding": True, "inner": _ADAMW | inner}
    return Recipe("a preset", model, spec, schedule)


PRESETS: dict[str, Callable[[], Recipe]] = {
    "demo": _demo,
    "gpt-neo-125m": _gpt_neo_125m,
    "jais-256m": _jais_256m,
    "llama-1b": _llama_1b,
    "scaling-3b": _scaling_3b,
}
