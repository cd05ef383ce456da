"""What a stranger's config must pass before, and after, transformers reads it."""

import re
from collections.abc import Mapping
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    PretrainedConfig,
)

from protocol.base.errors import OperatorError

MAX_LAYERS = 1024
MAX_COUNT = 2**17
"""Of labels, experts or heads."""
_COUNTED = re.compile(r"(?:^|_)(layer|block|label|expert|head|codebook)(?:s|(?<=n_layer))$")

_UNFIT = {
    **dict.fromkeys(("cpmant", "prophetnet", "xlnet"), "its attention sees later tokens"),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "it writes sound, not text"),
    **dict.fromkeys(
        ("gemma4_assistant", "gemma4_unified_assistant"), "it reads another model's states"
    ),
}
"""transformers lists these as causal language models."""

_NOT_THE_MODEL = frozenset(
    {
        # These can name code to fetch and run.
        *("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation"),
        # These tell how one checkpoint was stored, or what a caller wanted back.
        *("dtype", "torch_dtype", "quantization_config", "transformers_weights"),
        *("return_dict", "output_attentions", "output_hidden_states", "gradient_checkpointing"),
        # These tell where a run stood.
        *("all_reduce_scores", "block_list", "page_counts", "inner_step", "last_allreduce_block"),
    }
)


def check_family(kind: Any) -> None:
    known = isinstance(kind, str) and kind in CONFIG_MAPPING
    if not known or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise OperatorError(
            f"model_type {kind!r} is no causal language model that transformers knows, and remote "
            "code is never run; name one such as llama or gpt2, or upgrade transformers"
        )
    if kind in _UNFIT:
        raise OperatorError(f"{kind} cannot be trained here: {_UNFIT[kind]}; choose another family")


def check_counts(config: Mapping[str, Any]) -> None:
    """Before transformers sees them: it makes a list, or a module, for each."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            check_counts(value)
        elif key == "attention_types":  # GPT-Neo's pairs of a pattern and its repeats
            if sum(abs(count) * max(len(each), 1) for each, count in value or ()) > MAX_LAYERS:
                raise ValueError(f"it has over {MAX_LAYERS} layers in {key}")
        elif isinstance(value, int | float) and (counted := _COUNTED.search(str(key))):
            limit = MAX_LAYERS if counted[1] in ("layer", "block") else MAX_COUNT
            if value > limit:
                raise ValueError(f"it has over {limit} {counted[1]}s: {key} is {value}")


def check_trainable(config: PretrainedConfig) -> None:
    """Catch what transformers builds happily, and then fails on or learns to cheat with."""
    shared = getattr(config, "num_key_value_heads", None)
    if isinstance(shared, int) and config.num_attention_heads % shared:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", True
    )
    if encoder or not getattr(config, "is_causal", True):
        raise ValueError("its attention sees later tokens; is_decoder and is_causal must be true")
    if config.model_type == "xlm" and not config.causal:
        raise ValueError("its attention sees later tokens; causal must be true")
    if config.model_type == "xmod" and not config.default_language:
        raise ValueError("it needs a default_language")


def architecture_only(config: Any) -> Any:
    if isinstance(config, list | tuple):
        return type(config)(map(architecture_only, config))
    if not isinstance(config, Mapping):
        return config
    if config.keys() == {"__float__"}:  # how transformers writes infinity
        return float(config["__float__"])
    return {
        key: architecture_only(value)
        for key, value in config.items()
        if key not in _NOT_THE_MODEL and not str(key).startswith("_")
    }
