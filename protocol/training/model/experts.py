"""Stacked experts, multiplied in the pass's precision.

Autocast does not know `grouped_mm`, and transformers widens its input to the weights' type. So the
experts, which are nearly all of such a model's work, would run in float32 and off the tensor cores.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import moe

_NAME = "autocast"
_ALIGNMENT = 8
"""`grouped_mm` takes only rows that are a multiple of 16 bytes."""


def adopt(model: PreTrainedModel) -> None:
    """Families that multiply their experts for themselves do so under autocast already."""
    if model.config.get_text_config()._experts_implementation == "auto":
        model.set_experts_implementation(_NAME)


class _Rounded:
    """Stands in for the experts, with their matrices in another type."""

    def __init__(self, experts: nn.Module, matrices: dict[str, Tensor]) -> None:
        self._experts, self._matrices = experts, matrices

    def __getattr__(self, name: str) -> Any:
        return self._matrices[name] if name in self._matrices else getattr(self._experts, name)


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    kind = hidden_states.device.type
    if torch.is_autocast_enabled(kind):
        names = ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
        matrices = {name: getattr(experts, name) for name in names}
        if all(side % _ALIGNMENT == 0 for each in matrices.values() for side in each.shape[1:]):
            dtype = torch.get_autocast_dtype(kind)
            experts = _Rounded(experts, {name: each.to(dtype) for name, each in matrices.items()})
            hidden_states = hidden_states.to(dtype)
    return moe.grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)


moe.ExpertsInterface.register(_NAME, _forward)
