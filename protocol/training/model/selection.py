"""Dividing a model's parameters into those that train and the frozen base.

The choice travels on the model's config, so that whatever builds a model from a run's config
builds the same one. It is never written to `config.json`.
"""

import copy
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from protocol.base.errors import OperatorError
from protocol.training.model.token_rows import add_rows
from protocol.training.trainable import EVERYTHING, LoraConfig, Trainable, matches

if TYPE_CHECKING:
    import peft

KEY = "_swarm_trainable"
_FROZEN = "_swarm_frozen"


def with_trainable(
    config: PretrainedConfig, trainable: Trainable, base: Path | None = None
) -> PretrainedConfig:
    """`base` is where this machine has the frozen base. Shapes can be had without it."""
    config = copy.deepcopy(config)
    vars(config).pop(KEY, None)
    if trainable.has_base:
        setattr(config, KEY, asdict(trainable) | {"file": str(base) if base else None})
    return config


def trainable_of(config: PretrainedConfig) -> Trainable:
    if (given := getattr(config, KEY, None)) is None:
        return EVERYTHING
    lora = LoraConfig(**given["lora"]) if given["lora"] else None
    return Trainable(lora, tuple(given["freeze"]), given["base_dtype"])


def base_file(config: PretrainedConfig) -> Path:
    if (file := getattr(config, KEY)["file"]) is None:
        raise RuntimeError("this config was not told where its frozen base is")
    return Path(file)


def select(model: PreTrainedModel, config: PretrainedConfig) -> None:
    """Add the adapters, and freeze what the config says."""
    trainable = trainable_of(config)
    if not trainable.has_base:
        return
    setattr(model.config, KEY, getattr(config, KEY))  # Of a nested config it has only the text's.
    model.tie_weights()  # A blank model is not tied yet, and either name must freeze the two.
    if trainable.lora:
        _add_adapters(model, trainable.lora)
    named = dict(model.named_parameters(remove_duplicate=False))
    for pattern in trainable.freeze:
        if not (found := [value for name, value in named.items() if matches(pattern, name)]):
            examples = ", ".join(list(named)[:2])
            raise OperatorError(
                f"freeze has {pattern!r}, which matches no parameter; their names are like "
                f"{examples}"
            )
        for value in found:
            value.requires_grad_(False)
    frozen = frozenset(name for name, value in named.items() if not value.requires_grad)
    if len(frozen) == len(named):
        raise OperatorError("freeze leaves nothing to train; remove some of its patterns")
    setattr(model, _FROZEN, frozen)
    if trainable.lora and trainable.lora.trainable_token_indices:
        add_rows(model, trainable.lora.trainable_token_indices)


def frozen_names(model: nn.Module) -> frozenset[str]:
    """By name, since an evaluator turns every gradient off, and FSDP replaces the parameters."""
    return getattr(model, _FROZEN, frozenset())


def frozen_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    frozen = frozen_names(model)
    return {name: value for name, value in model.named_parameters() if name in frozen}


def peft_config(lora: LoraConfig, **more: Any) -> "peft.LoraConfig":
    import peft  # It takes half a second, which other runs need not spend.

    settings: dict[str, Any] = {
        k: (list(v) or None) if isinstance(v, tuple) else v for k, v in asdict(lora).items()
    }
    return peft.LoraConfig(**settings | more)


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: each for name, each in model.named_modules() if isinstance(each, LoraLayer)}


def _add_adapters(model: PreTrainedModel, lora: LoraConfig) -> None:
    from peft import inject_adapter_in_model

    edges = (model.get_input_embeddings(), model.get_output_embeddings())
    try:
        with warnings.catch_warnings(action="ignore"):  # That GPT-2's matrices are transposed.
            inject_adapter_in_model(peft_config(lora, trainable_token_indices=None), model)
    except ValueError as error:
        cause = " ".join(str(error).split())[:200]
        if "lora_dropout" in cause:
            raise OperatorError(
                "the adapters of stacked experts can have no dropout; set lora.lora_dropout to 0, "
                "or give lora.target_modules only attention's, as in [q_proj, v_proj]"
            ) from None
        raise OperatorError(
            f"lora.target_modules does not fit this model ({cause}); give all-linear, or a list "
            "such as [q_proj, v_proj]. One name alone is a regular expression for the whole name"
        ) from None
    for name, layer in adapted_layers(model).items():
        if layer.get_base_layer() in edges:
            raise OperatorError(
                f"lora.target_modules takes {name}, but the embeddings and the head get no "
                "adapter; leave them out"
            )
        # Otherwise each input is widened to float32, only for autocast to round it again.
        layer.cast_input_dtype_enabled = False
