"""Any transformers causal LM, from its config, and its weights as one flat vector.

Flat weights are one contiguous CPU float32 vector of the model's distinct parameters that train
(tied ones once), sorted by name.
"""

import copy
import importlib
import itertools
import json
import math
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights

from protocol.base.errors import InvalidError, OperatorError
from protocol.base.files import replacing, write_atomically
from protocol.training.memory import ModelSize
from protocol.training.model import buffers, custom, partial_files, selection
from protocol.training.trainable import EVERYTHING, Trainable

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
MAX_LAYERS = 1024
MAX_COUNT = 2**17
"""Of labels, experts or heads."""
MAX_PARAMETERS = 2**40
MAX_MODULES = 2**16
_COUNTED = re.compile(r"(?:^|_)(layer|block|label|expert|head|codebook)(?:s|(?<=n_layer))$")

_UNFIT = {
    **dict.fromkeys(("cpmant", "prophetnet", "xlnet"), "its attention sees later tokens"),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "it writes sound, not text"),
    **dict.fromkeys(
        ("gemma4_assistant", "gemma4_unified_assistant"), "it reads another model's states"
    ),
}
"""transformers lists these as causal language models."""

Shapes = Mapping[str, tuple[int, ...]]

_BUILDING = threading.RLock()
"""While transformers builds a model, it swaps torch's initialisers for the whole process."""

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
    known = isinstance(kind, str) and kind in CONFIG_MAPPING
    if not known or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise OperatorError(
            f"model_type {kind!r} is no causal language model that transformers knows, and remote "
            "code is never run; name one such as llama or gpt2, or upgrade transformers"
        )
    if kind in _UNFIT:
        raise OperatorError(f"{kind} cannot be trained here: {_UNFIT[kind]}; choose another family")
    try:
        _check_counts(config)
        parsed: PretrainedConfig = CONFIG_MAPPING[kind].from_dict(_architecture_only(config))
        _check_trainable(parsed.get_text_config())
        skeleton = _skeleton(parsed)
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
        _skeleton(parsed := selection.with_trainable(parsed, trainable, base))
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


def hub_config(config: PretrainedConfig) -> dict[str, Any]:
    """The content of `config.json`, with the keys that transformers 4 reads as well."""
    content: dict[str, Any] = json.loads(config.to_json_string())
    content.pop(selection.KEY, None)
    content["dtype"] = content["torch_dtype"] = "float32"
    rope = dict(content.get("rope_parameters") or {})
    if "rope_theta" in rope:
        content["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            content["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        content["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    return content


def shapes(config: PretrainedConfig) -> dict[str, tuple[int, ...]]:
    """Every trained parameter's shape, in flat order. Allocates none of them."""
    return {name: tuple(value.shape) for name, value in parameters(_skeleton(config)).items()}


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
    with _BUILDING, no_init_weights():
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
    matrices = sum(value.numel() for value in hidden_matrices(model).values())
    trained = sum(value.numel() for value in parameters(model).values())
    size = ModelSize.of(model.config.to_dict(), model.num_parameters(), matrices)
    is_half = selection.trainable_of(model.config).base_dtype == "bfloat16"
    return replace(size, parameters=trained, frozen=size.parameters - trained, half_base=is_half)


def size_of(config: PretrainedConfig) -> ModelSize:
    """Allocates no parameter."""
    return model_size(_skeleton(config))


def held_values(config: PretrainedConfig) -> int:
    """Of parameters and buffers. Allocates none."""
    skeleton = _skeleton(config)
    return skeleton.num_parameters() + sum(value.numel() for value in skeleton.buffers())


def fresh_weights(config: PretrainedConfig, seed: int) -> Tensor:
    with _BUILDING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return _flatten(_build(config))


def save_model(config: PretrainedConfig, weights: Tensor, folder: Path) -> None:
    """Write the tensors that `save_pretrained` would, which first copies all of the weights.

    A family's files keep its original names and one tensor for each expert, whatever
    transformers has in memory today. That is the layout that other readers know. Of a model with a
    frozen base, only what trains is written.
    """
    skeleton = _skeleton(config)
    tensors = unflatten(weights, {k: tuple(v.shape) for k, v in parameters(skeleton).items()})
    if selection.trainable_of(config).has_base:
        partial_files.save_trained(config, skeleton, tensors, folder)
    else:
        if buffers.persistent(skeleton):
            tensors |= buffers.persistent(blank_model(config))
        stored = revert_weight_conversion(skeleton, tensors)
        with replacing(folder / WEIGHTS_FILE) as draft:
            save_file({k: v.contiguous() for k, v in stored.items()}, draft, {"format": "pt"})
    content = json.dumps(hub_config(config), indent=2, sort_keys=True) + "\n"
    write_atomically(folder / CONFIG_FILE, content.encode())


def load_weights(config: PretrainedConfig, folder: Path) -> Tensor:
    """The flat weights of a safetensors checkpoint. Nothing else in the folder is read."""
    return _load(config, folder)[0]


def load_checkpoint(config: PretrainedConfig, folder: Path) -> tuple[PretrainedConfig, Tensor]:
    """The config with the buffers that this checkpoint has learned, and its flat weights."""
    weights, stored = _load(config, folder)
    config = copy.deepcopy(config)
    vars(config).pop(buffers.KEY, None)
    fresh = buffers.persistent(blank_model(config)) if stored else {}
    if learned := {k: v for k, v in stored.items() if not torch.equal(v, fresh[k])}:
        setattr(config, buffers.KEY, buffers.encode(learned))
    return config, weights


def _load(config: PretrainedConfig, folder: Path) -> tuple[Tensor, dict[str, Tensor]]:
    """The flat weights, and the stored buffers."""
    layout = shapes(config)
    if selection.trainable_of(config).has_base:
        tensors = _read_trained(config, layout, folder)
    elif (tensors := _read_tensors(folder)).keys() != layout.keys():
        if isinstance(config, custom.CustomConfig):
            found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
            raise InvalidError(str(custom.first_difference(found, layout)))
        with _BUILDING:
            tensors = _convert(config, tensors)
    for name, shape in layout.items():
        if tensors[name].shape != shape or not tensors[name].is_floating_point():
            raise InvalidError(f"the checkpoint's {name} is not a float tensor of shape {shape}")
    flat = torch.empty(sum(map(math.prod, layout.values())), dtype=torch.float32)
    for name, view in unflatten(flat, layout).items():
        if not view.copy_(tensors.pop(name)).isfinite().all():
            raise InvalidError(f"the checkpoint's {name} has values that are not finite")
    return flat, tensors


def _read_trained(config: PretrainedConfig, layout: Shapes, folder: Path) -> dict[str, Tensor]:
    stored = _read_files([folder / partial_files.trained_file(config)])
    names = {name: partial_files.stored_name(config, name) for name in layout}
    if missing := set(names.values()) - stored.keys():
        raise InvalidError(f"the checkpoint lacks {min(missing)}")
    return {name: stored[key] for name, key in names.items()}


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    whole = folder / WEIGHTS_FILE
    paths = [whole] if whole.is_file() else sorted(folder.glob("model*-of-*.safetensors"))
    if not paths:
        raise InvalidError(f"the checkpoint has no {WEIGHTS_FILE}; other formats are never read")
    return _read_files(paths)


def _read_files(paths: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            tensors |= load_file(path)
        except (SafetensorError, OSError) as error:
            raise InvalidError(f"the checkpoint's {path.name} is unreadable: {error}") from error
    # torch.compile puts this before the names of whatever it wraps.
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}


def _convert(config: PretrainedConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Let transformers map another writer's names and layouts to those of today's model."""
    skeleton = _skeleton(config)
    family: Any = type(skeleton)
    try:
        model, report = family.from_pretrained(
            None,
            config=copy.deepcopy(skeleton.config),  # of a nested config, perhaps only the text's
            state_dict=tensors,
            dtype=torch.float32,
            output_loading_info=True,
        )
    except (RuntimeError, ValueError) as error:
        raise InvalidError("the checkpoint's tensors do not have this model's shapes") from error
    names = parameters(skeleton).keys()
    loaded: dict[str, Tensor] = {name: value.data for name, value in model.named_parameters()}
    absent = set(report["missing_keys"])
    if missing := names & absent:
        raise InvalidError(f"the checkpoint lacks {min(missing)}")
    # Old checkpoints carry attention masks and rotary tables, which are computed today.
    extra = {name for name in report["unexpected_keys"] if name.endswith(".weight")}
    if extra := extra | (loaded.keys() ^ names):
        raise InvalidError(f"the checkpoint has {min(extra)[:100]!r}, which this model has not")
    return loaded | {k: v for k, v in buffers.persistent(model).items() if k not in absent}


def _check_counts(config: Mapping[str, Any]) -> None:
    """Before transformers sees them: it makes a list, or a module, for each."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            _check_counts(value)
        elif key == "attention_types":  # GPT-Neo's pairs of a pattern and its repeats
            if sum(abs(count) * max(len(each), 1) for each, count in value or ()) > MAX_LAYERS:
                raise ValueError(f"it has over {MAX_LAYERS} layers in {key}")
        elif isinstance(value, int | float) and (counted := _COUNTED.search(str(key))):
            limit = MAX_LAYERS if counted[1] in ("layer", "block") else MAX_COUNT
            if value > limit:
                raise ValueError(f"it has over {limit} {counted[1]}s: {key} is {value}")


def _check_trainable(config: PretrainedConfig) -> None:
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


def _architecture_only(config: Any) -> Any:
    if isinstance(config, list | tuple):
        return type(config)(map(_architecture_only, config))
    if not isinstance(config, Mapping):
        return config
    if config.keys() == {"__float__"}:  # how transformers writes infinity
        return float(config["__float__"])
    return {
        key: _architecture_only(value)
        for key, value in config.items()
        if key not in _NOT_THE_MODEL and not str(key).startswith("_")
    }


def _build(config: PretrainedConfig) -> PreTrainedModel:
    if isinstance(config, custom.CustomConfig):
        return custom.CustomTensors(copy.deepcopy(config))
    # transformers picks SDPA wherever a family has it, and writes its choice into the config.
    model: PreTrainedModel = AutoModelForCausalLM.from_config(
        copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False
    )
    selection.select(model, config)
    return model


def _skeleton(config: PretrainedConfig) -> PreTrainedModel:
    """It takes no memory for tensors, and stops whichever key asks for endless modules."""
    made = itertools.count(1)

    def count(*_: object) -> None:
        if next(made) > MAX_MODULES:
            raise ValueError(f"it has over {MAX_MODULES} modules")

    with _BUILDING, torch.device("meta"), register_module_module_registration_hook(count):
        return _build(config)


def _flatten(model: nn.Module) -> Tensor:
    return torch.cat([value.detach().reshape(-1) for value in parameters(model).values()])
