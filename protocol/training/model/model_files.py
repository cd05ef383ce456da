"""Flat weights as the files of a transformers checkpoint, and back."""

import copy
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PretrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.logging import disable_progress_bar

from protocol.base.errors import InvalidError
from protocol.base.files import replacing, write_atomically
from protocol.training.model import buffers, custom, partial_files, selection
from protocol.training.model.causal_lm import (
    BUILDING,
    Shapes,
    blank_model,
    build_skeleton,
    parameters,
    shapes,
    unflatten,
)

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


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


def save_model(config: PretrainedConfig, weights: Tensor, folder: Path) -> None:
    """Write the tensors that `save_pretrained` would, which first copies all of the weights.

    A family's files keep its original names and one tensor for each expert, whatever
    transformers has in memory today. That is the layout that other readers know. Of a model with a
    frozen base, only what trains is written.
    """
    skeleton = build_skeleton(config)
    tensors = unflatten(weights, {k: tuple(v.shape) for k, v in parameters(skeleton).items()})
    if selection.trainable_of(config).has_base:
        partial_files.save_trained(config, skeleton, tensors, folder)
    else:
        if buffers.persistent(skeleton):
            tensors |= buffers.persistent(blank_model(config))
        elif isinstance(config, custom.CustomConfig):
            tensors = config.by_name(tensors)
        stored = revert_weight_conversion(skeleton, tensors)
        with replacing(folder / WEIGHTS_FILE) as draft:
            save_file({k: v.contiguous() for k, v in stored.items()}, draft, {"format": "pt"})
    content = json.dumps(hub_config(config), indent=2, sort_keys=True) + "\n"
    write_atomically(folder / CONFIG_FILE, content.encode())


def load_weights(
    config: PretrainedConfig, folder: Path, allocate: Callable[[int], Tensor] = torch.empty
) -> Tensor:
    """The flat weights of a safetensors checkpoint. Nothing else in the folder is read."""
    return _load(config, folder, allocate)[0]


def load_checkpoint(config: PretrainedConfig, folder: Path) -> tuple[PretrainedConfig, Tensor]:
    """The config with the buffers that this checkpoint has learned, and its flat weights."""
    weights, stored = _load(config, folder)
    config = copy.deepcopy(config)
    vars(config).pop(buffers.KEY, None)
    fresh = buffers.persistent(blank_model(config)) if stored else {}
    if learned := {k: v for k, v in stored.items() if not torch.equal(v, fresh[k])}:
        setattr(config, buffers.KEY, buffers.encode(learned))
    return config, weights


def _load(
    config: PretrainedConfig, folder: Path, allocate: Callable[[int], Tensor] = torch.empty
) -> tuple[Tensor, dict[str, Tensor]]:
    """The flat weights, and the stored buffers."""
    layout = shapes(config)
    if selection.trainable_of(config).has_base:
        tensors = _read_trained(config, layout, folder)
    elif isinstance(config, custom.CustomConfig):
        tensors = config.flat_tensors(_read_files(sorted(folder.glob("model*.safetensors"))))
    elif (tensors := _read_tensors(folder)).keys() != layout.keys():
        with BUILDING:
            tensors = _convert(config, tensors)
    for name, shape in layout.items():
        if tensors[name].shape != shape or not tensors[name].is_floating_point():
            raise InvalidError(f"the checkpoint's {name} is not a float tensor of shape {shape}")
    flat = allocate(sum(map(math.prod, layout.values()))).float()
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
    return _unquantised(_read_files(paths))


def _unquantised(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """gpt-oss was published only with its experts in MXFP4, which bfloat16 holds exactly. Any other
    format's values would be taken without their scales."""
    for name in [key.removesuffix("_blocks") for key in tensors if key.endswith("_proj_blocks")]:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", None)
        if scales is None or blocks.ndim != 4 or blocks.shape[:-1] != scales.shape:
            raise InvalidError(f"the checkpoint's {name[:100]!r} lacks its MXFP4 scales")
        tensors[name] = convert_moe_packed_tensors(blocks, scales)
    for name, tensor in tensors.items():
        if tensor.itemsize == 1 and name.endswith((".weight", "_proj")):
            raise InvalidError(f"the checkpoint's {name[:100]!r} is quantised, to {tensor.dtype}")
    return tensors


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
    skeleton = build_skeleton(config)
    family: Any = type(skeleton)
    disable_progress_bar()  # It would land in the middle of a log or a table.
    try:
        model, report = family.from_pretrained(
            None,
            config=copy.deepcopy(skeleton.config),  # of a nested config, perhaps only the text's
            state_dict=tensors,
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,  # By default it may fetch code from the Hub.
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
