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
    """Stands in for the experts, with their matrices in another type or place."""

    def __init__(self, experts: nn.Module, matrices: dict[str, Tensor]) -> None:
        self._experts, self._matrices = experts, matrices

    def __getattr__(self, name: str) -> Any:
        return self._matrices[name] if name in self._matrices else getattr(self._experts, name)


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    kind = hidden_states.device.type
    names = ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    matrices = {name: getattr(experts, name) for name in names}
    fits = all(side % _ALIGNMENT == 0 for each in matrices.values() for side in each.shape[1:])
    if fits and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        matrices = {name: each.to(dtype) for name, each in matrices.items()}
        hidden_states = hidden_states.to(dtype)
    elif not torch.compiler.is_compiling():  # A graph uses another kernel for float32.
        matrices = {name: _aligned(each) for name, each in matrices.items()}
    experts = _Rounded(experts, matrices)
    return moe.grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)


def _aligned(matrices: Tensor) -> Tensor:
    """On a card `grouped_mm` refuses an address that is no multiple of 16. In the flat weights, a
    tensor of odd size shifts those after it."""
    is_shifted = matrices.storage_offset() * matrices.element_size() % 16
    return matrices.clone() if is_shifted else matrices


moe.ExpertsInterface.register(_NAME, _forward)
