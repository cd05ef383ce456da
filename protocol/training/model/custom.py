"""A model that a private run's members bring themselves. The run knows only its tensors' names and
shapes, which is enough to merge, store and replay it, but not to run it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from protocol.base.errors import OperatorError

MODEL_TYPE = "custom"
MAX_TENSORS = 8192
MAX_NAME = 256
MAX_VALUES = 2**40

Shapes = Mapping[str, tuple[int, ...]]


class CustomConfig(PretrainedConfig):
    model_type = MODEL_TYPE
    tensors: dict[str, list[int]] | None = None

    @property
    def shapes(self) -> Shapes:
        return {name: tuple(shape) for name, shape in (self.tensors or {}).items()}


class CustomTensors(PreTrainedModel):
    """Parameters under any names, and no forward pass."""

    config: CustomConfig

    def __init__(self, config: CustomConfig) -> None:
        super().__init__(config)
        self.values = nn.ParameterList(map(torch.empty, config.shapes.values()))
        self.post_init()  # type: ignore[no-untyped-call]

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return zip(self.config.shapes, self.values, strict=True)

    def init_weights(self) -> None:
        """Only its members' code knows how."""


def parse_custom(config: Mapping[str, Any]) -> CustomConfig:
    tensors = config.get("tensors")
    if not (
        isinstance(tensors, dict)
        and 0 < len(tensors) <= MAX_TENSORS
        and all(map(_is_tensor, tensors, tensors.values()))
        and sum(map(math.prod, tensors.values())) <= MAX_VALUES
    ):
        raise OperatorError(
            f"a custom model's `tensors` map 1 to {MAX_TENSORS:,} names to their shapes, as in "
            "`fc.weight: [10, 64]`; write the spec again with `node.api.write_spec`"
        )
    return CustomConfig(tensors=dict(tensors))


def first_difference(found: Shapes, wanted: Shapes) -> str | None:
    """In flat order, and worded for whoever holds `found`."""
    for name in sorted({*found, *wanted}):
        if name not in found:
            return f"it lacks {name!r}, which has shape {list(wanted[name])} in the run"
        if name not in wanted:
            return f"it has {name!r}, and the run has no such tensor"
        if found[name] != wanted[name]:
            return f"its {name!r} has shape {list(found[name])}, and the run's {list(wanted[name])}"
    return None


def _is_tensor(name: object, shape: object) -> bool:
    is_name = isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()
    return is_name and isinstance(shape, list) and all(type(n) is int and n > 0 for n in shape)
