"""The files of a model of which only a part trains: that part, and the frozen base."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PretrainedConfig

from protocol.base.files import replacing
from protocol.training.model.selection import base_file, frozen_parameters, trainable_of
from protocol.training.model.token_rows import ROWS

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
TRAINED_FILE = "trained.safetensors"
"""What a run with `freeze` has in place of an adapter."""


def trained_file(config: PretrainedConfig) -> str:
    return ADAPTER_FILE if trainable_of(config).lora else TRAINED_FILE


def plain_name(name: str) -> str:
    """A parameter's name in the model without adapters."""
    return name.replace(".base_layer", "")


def stored_name(config: PretrainedConfig, name: str) -> str:
    """A trained parameter's name in its file, which for an adapter is PEFT's."""
    if not trainable_of(config).lora:
        return name
    name = name.replace(".default.", ".").replace(ROWS, "token_adapter.trainable_tokens_delta")
    return f"base_model.model.{name}"


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def save_trained(
    config: PretrainedConfig, model: nn.Module, trained: Mapping[str, Tensor], folder: Path
) -> None:
    """An adapter's file must be whole, so it also gets those of its matrices that are frozen."""
    tensors = dict(trained)
    if frozen := list(filter(is_adapter, frozen_parameters(model))):
        with safe_open(base_file(config), "pt") as base:
            tensors |= {name: base.get_tensor(plain_name(name)).float() for name in frozen}
    with replacing(folder / trained_file(config)) as draft:
        stored = {stored_name(config, name): value for name, value in tensors.items()}
        save_file(stored, draft, metadata={"format": "pt"})


def save_base(config: PretrainedConfig, frozen: Mapping[str, Tensor]) -> None:
    """Vectors are small and stay float32, in which norms are computed."""
    dtype = getattr(torch, trainable_of(config).base_dtype)
    tensors = {plain_name(k): v.to(dtype) if v.ndim > 1 else v for k, v in frozen.items()}
    with replacing(base_file(config)) as draft:
        save_file(tensors, draft, metadata={"format": "pt", "version": "1"})


def read_base(config: PretrainedConfig, model: nn.Module) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Each frozen parameter with its stored values, which are the file's own memory: copy them."""
    if frozen := frozen_parameters(model):
        with safe_open(base_file(config), "pt") as base:
            for name, parameter in frozen.items():
                yield parameter, base.get_tensor(plain_name(name)).view(parameter.shape)
