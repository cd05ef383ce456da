"""Any transformers causal LM, from its config, and its weights as one flat vector.

Flat weights are one contiguous CPU float32 vector of the model's distinct parameters that train
(tied ones once), sorted by name.
"""

import copy
import importlib
import itertools
import math
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from protocol.base.errors import OperatorError
from protocol.training.memory import ModelSize, factor_values
from protocol.training.model import buffers, config_checks, custom, selection
from protocol.training.trainable import EVERYTHING, Trainable

MAX_PARAMETERS = 2**40
MAX_MODULES = 2**16
Shapes = Mapping[str, tuple[int, ...]]

BUILDING = threading.RLock()
"""While transformers builds a model, it swaps torch's initialisers for the whole process."""


def parse_config(
    config: Mapping[str, Any], trainable: Trainable = EVERYTHING, base: Path | None = None
) -> PretrainedConfig:
    """The config of a causal LM whose code is in transformers or in this package.

    If only a part of it is `trainable`, `base` is the file that has the rest.
    """
    kind = config.get("model_type", "")
    if kind == custom.MODEL_TYPE:
        return custom.parse_custom(config)
    if kind == "jais":
        importlib.import_module("protocol.training.model.jais")
    config_checks.check_family(kind)
    try:
        config_checks.check_counts(config)
        architecture = config_checks.architecture_only(config)
        parsed: PretrainedConfig = CONFIG_MAPPING[kind].from_dict(architecture)
        config_checks.check_trainable(parsed.get_text_config())
        skeleton = build_skeleton(parsed)
        buffers.restore(skeleton, parsed)
        if not 0 < skeleton.num_parameters() <= MAX_PARAMETERS:
            raise ValueError(f"it must have from 1 to {MAX_PARAMETERS} parameters")
    except Exception as error:  # A model's constructor fails on odd values in any way it likes.
        cause = " ".join(str(error).split())
        raise OperatorError(
            f"the {kind} config describes no model ({cause}); correct it"
        ) from error
    parsed.architectures = [type(skeleton).__name__]
    parsed.dtype = torch.float32
    if trainable.has_base:
        build_skeleton(parsed := selection.with_trainable(parsed, trainable, base))
    return parsed


def check_fits(config: PretrainedConfig, sequence_length: int, vocab_size: int = 1) -> None:
    """Raise `OperatorError` unless the model can read such sequences of such tokens."""
    if isinstance(config, custom.CustomConfig):
        raise OperatorError(
            "this is a custom model, which only its owner's code can run; serve its spec with "
            "`node host`, and train it with `node.api.join`"
        )
    text = config.get_text_config()
    if vocab_size > text.vocab_size:
        raise OperatorError(
            f"the data has a vocabulary of {vocab_size}, and the model one of {text.vocab_size}; "
            "prepare the data with the model's tokenizer, or raise vocab_size"
        )
    positions = getattr(text, "max_position_embeddings", None) or sequence_length
    if 0 < positions < sequence_length and not getattr(text, "rope_parameters", None):
        raise OperatorError(
            f"sequence_length is {sequence_length}, but the model has {positions} positions; "
            "lower sequence_length"
        )


def shapes(config: PretrainedConfig) -> dict[str, tuple[int, ...]]:
    """Every trained parameter's shape, in flat order. Allocates none of them."""
    return {name: tuple(value.shape) for name, value in parameters(build_skeleton(config)).items()}


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The distinct parameters that train, in flat order."""
    frozen = selection.frozen_names(model)
    return {name: value for name, value in sorted(model.named_parameters()) if name not in frozen}


def check_flat(flat: Tensor, size: int) -> None:
    """Without this, a copy would broadcast or round without a word."""
    if flat.shape != (size,) or flat.dtype != torch.float32:
        raise ValueError(f"expected {size} float32 weights, got {flat.dtype} {tuple(flat.shape)}")


def unflatten(flat: Tensor, layout: Shapes) -> dict[str, Tensor]:
    """Views of flat weights, by name."""
    sizes = [math.prod(shape) for shape in layout.values()]
    check_flat(flat, sum(sizes))
    pieces = zip(layout.items(), flat.split(sizes), strict=True)
    return {name: piece.view(shape) for (name, shape), piece in pieces}


def blank_model(config: PretrainedConfig) -> PreTrainedModel:
    """A model with true buffers, whose parameters are memory that nothing has touched yet."""
    with BUILDING, no_init_weights():
        model = _build(config)
    model.tie_weights()
    buffers.restore(model, config)
    return model


def hidden_matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """What Muon trains: every matrix but the embeddings and the head. Stacked experts are none."""
    edges = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    edges += filter(None, [getattr(model, "get_output_embeddings", lambda: None)()])
    outer = {id(value) for module in edges for value in module.parameters()}
    return {
        name: value
        for name, value in parameters(model).items()
        if value.ndim == 2 and min(value.shape) > 1 and id(value) not in outer
    }


def model_size(model: PreTrainedModel) -> ModelSize:
    trained, hidden = parameters(model), hidden_matrices(model)
    counts, text = [value.numel() for value in trained.values()], model.config.get_text_config()
    matrices = sum(value.numel() for value in hidden.values())
    size = ModelSize.of(model.config.to_dict(), model.num_parameters(), matrices)
    is_eager = text._attn_implementation == "eager"
    return replace(
        size,
        parameters=sum(counts),
        frozen=size.parameters - sum(counts),
        half_base=selection.trainable_of(model.config).base_dtype == "bfloat16",
        largest=max(counts, default=0),
        factors=sum(
            factor_values(value.shape, is_table=value.ndim == 2 and name not in hidden)
            for name, value in trained.items()
            if value.numel()
        ),
        eager_heads=is_eager * (getattr(text, "num_attention_heads", None) or 0),
    )


def size_of(config: PretrainedConfig) -> ModelSize:
    """Allocates no parameter."""
    return model_size(build_skeleton(config))


def held_values(config: PretrainedConfig) -> int:
    """Of parameters and buffers. Allocates none."""
    skeleton = build_skeleton(config)
    return skeleton.num_parameters() + sum(value.numel() for value in skeleton.buffers())


def fresh_weights(config: PretrainedConfig, seed: int) -> Tensor:
    with BUILDING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return _flatten(_build(config))


def _build(config: PretrainedConfig) -> PreTrainedModel:
    if isinstance(config, custom.CustomConfig):
        return custom.CustomTensors(copy.deepcopy(config))
    # transformers picks SDPA wherever a family has it, and writes its choice into the config.
    model: PreTrainedModel = AutoModelForCausalLM.from_config(
        copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False
    )
    selection.select(model, config)
    return model


def build_skeleton(config: PretrainedConfig) -> PreTrainedModel:
    """It takes no memory for tensors, and stops whichever key asks for endless modules."""
    made = itertools.count(1)

    def count(*_: object) -> None:
        if next(made) > MAX_MODULES:
            raise ValueError(f"it has over {MAX_MODULES} modules")

    with BUILDING, torch.device("meta"), register_module_module_registration_hook(count):
        return _build(config)


def _flatten(model: nn.Module) -> Tensor:
    return torch.cat([value.detach().reshape(-1) for value in parameters(model).values()])
