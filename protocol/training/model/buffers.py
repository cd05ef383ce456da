"""Buffers that a pretrained model has learned, such as the routing bias of DeepSeek-V3.

No gradient moves them, so they are no part of the flat weights. Every peer must still compute with
the same values, so they travel in the model's config, as a safetensors file in base64.
"""

import base64
from collections.abc import Mapping

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from transformers import PretrainedConfig

from protocol.base.errors import InvalidError

KEY = "swarm_buffers"
MAX_BYTES = 2**19
"""In base64 that is two thirds of the largest run spec."""


def persistent(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a checkpoint stores. The others are computed from the config."""
    stored = model.state_dict().keys()
    return {name: value for name, value in model.named_buffers() if name in stored}


def encode(learned: Mapping[str, Tensor]) -> str:
    file = save({name: value.contiguous() for name, value in learned.items()})
    if len(file) > MAX_BYTES:
        raise InvalidError(
            f"its learned buffers, such as {min(learned)}, take {len(file):,} bytes, and a run "
            f"can carry {MAX_BYTES:,}"
        )
    return base64.b64encode(file).decode()


def restore(model: nn.Module, config: PretrainedConfig) -> None:
    """Give the model the buffers in its config. Raises `ValueError` if they are another's."""
    if (text := getattr(config, KEY, None)) is None:
        return
    try:
        learned = load(base64.b64decode(text))
    except (SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"{KEY} is unreadable: {error}") from error
    own = persistent(model)
    for name, value in learned.items():
        if name not in own or own[name].shape != value.shape:
            raise ValueError(f"{KEY} has {name[:100]!r}, which does not fit this model")
        own[name].copy_(value)
