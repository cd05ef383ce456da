"""From a whole model to a run's trained weights and frozen base, and back to a whole model."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import PretrainedConfig

from protocol.training.model.causal_lm import (
    blank_model,
    build_skeleton,
    parameters,
    shapes,
    unflatten,
)
from protocol.training.model.partial_files import is_adapter, plain_name, read_base, save_base
from protocol.training.model.selection import (
    adapted_layers,
    frozen_parameters,
    peft_config,
    trainable_of,
    with_trainable,
)
from protocol.training.model.token_rows import merge_rows, modules_with_rows, reset_rows
from protocol.training.trainable import EVERYTHING, LoraConfig


def whole_config(config: PretrainedConfig) -> PretrainedConfig:
    return with_trainable(config, EVERYTHING)


@torch.no_grad()
def split(config: PretrainedConfig, whole: Tensor, seed: int) -> Tensor:
    """Write the config's base file, and return the flat weights that train, with fresh adapters."""
    if not (trainable := trainable_of(config)).has_base:
        return whole
    model, given = blank_model(config), unflatten(whole, shapes(whole_config(config)))
    for name, value in model.named_parameters():
        if not is_adapter(name):
            value.data = given[plain_name(name)]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for layer in adapted_layers(model).values() if trainable.lora else ():
            layer.reset_lora_parameters("default", True)
    reset_rows(model)
    save_base(config, {name: value.data for name, value in frozen_parameters(model).items()})
    return torch.cat([value.flatten() for value in parameters(model).values()])


@torch.no_grad()
def merge(config: PretrainedConfig, weights: Tensor) -> Tensor:
    """The flat weights of the `whole_config`: the base, with what was trained."""
    model = blank_model(config)
    whole = torch.empty(sum(v.numel() for k, v in model.named_parameters() if not is_adapter(k)))
    views = unflatten(whole, shapes(whole_config(config)))
    for name, value in model.named_parameters():
        if not is_adapter(name):
            value.data = views[plain_name(name)]
    for parameter, stored in read_base(config, model):
        parameter.copy_(stored)
    trained = parameters(model)
    for name, values in unflatten(weights, {k: tuple(v.shape) for k, v in trained.items()}).items():
        trained[name].copy_(values)
    for layer in adapted_layers(model).values() if trainable_of(config).lora else ():
        layer.merge()
    merge_rows(model)
    for name, value in model.named_parameters():
        if not is_adapter(name):
            views[plain_name(name)].copy_(value)  # PEFT may have merged into new memory.
    return whole


def write_adapter_config(config: PretrainedConfig, base_name: str | None, folder: Path) -> None:
    lora = trainable_of(config).lora or LoraConfig()
    rows = dict.fromkeys(modules_with_rows(build_skeleton(config)), lora.trainable_token_indices)
    settings = peft_config(
        lora,
        trainable_token_indices=rows or None,
        base_model_name_or_path=base_name,
        inference_mode=True,
    )
    settings.save_pretrained(str(folder))
