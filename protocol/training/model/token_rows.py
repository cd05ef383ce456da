"""A few tokens' rows of the embeddings and the head, which train beside LoRA's adapters.

This is PEFT's `trainable_token_indices`: the trained rows replace the matrix's own. PEFT copies the
whole matrix in every pass, and wraps the head so that it cannot be applied in chunks. Here the
frozen matrix is used as it is, and only the results for those tokens are corrected.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from protocol.base.errors import OperatorError

ROWS = "lora_rows"
"""The parameter's name, in the embeddings and in the head."""


class LinearWithRows(nn.Linear):
    lora_rows: nn.Parameter
    row_tokens: Tensor

    def shift(self) -> Tensor:
        """From the frozen rows to the trained ones."""
        return self.lora_rows - self.weight[self.row_tokens]

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        return output.index_add(-1, self.row_tokens, functional.linear(input, self.shift()))


def add_rows(model: PreTrainedModel, tokens: Sequence[int]) -> None:
    """Their values are undefined until `reset_rows`. A tied head shares the embeddings' rows."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_plain = isinstance(embedding, nn.Embedding) and not any(embedding.children())
    if not is_plain or type(head) is not nn.Linear:
        raise OperatorError(
            f"single rows of {model.config.model_type}'s embeddings cannot be trained; train the "
            "whole model, or set `lora.trainable_token_indices: []`"
        )
    weight = embedding.get_parameter("weight")
    if max(tokens) >= (known := min(len(weight), len(head.weight))):
        raise OperatorError(
            f"lora.trainable_token_indices has {max(tokens)}, but the model has {known:,} tokens; "
            "correct it"
        )
    for module in (embedding, head):
        rows = nn.Parameter(torch.empty(len(tokens), module.get_parameter("weight").shape[1]))
        is_tied = module is head and head.weight is weight
        module.register_parameter(ROWS, embedding.get_parameter(ROWS) if is_tied else rows)
        module.register_buffer("row_tokens", torch.tensor(tokens), persistent=False)
    embedding.register_forward_hook(_look_up_rows)
    head.__class__ = LinearWithRows


def modules_with_rows(model: nn.Module) -> list[str]:
    """Without a tied head."""
    suffix = f".{ROWS}"
    names = (name for name, _ in model.named_parameters())
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]


def reset_rows(model: nn.Module) -> None:
    for module in map(model.get_submodule, modules_with_rows(model)):
        tokens = module.get_buffer("row_tokens")
        module.get_parameter(ROWS).data = module.get_parameter("weight").data[tokens]


def merge_rows(model: nn.Module) -> None:
    for module in map(model.get_submodule, modules_with_rows(model)):
        tokens = module.get_buffer("row_tokens")
        module.get_parameter("weight").data[tokens] = module.get_parameter(ROWS).data


def _look_up_rows(embedding: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    is_trained, place = (inputs[0][..., None] == embedding.get_buffer("row_tokens")).max(-1)
    scale = getattr(embedding, "embed_scale", 1)  # Gemma's, for one.
    rows = functional.embedding(place, embedding.get_parameter(ROWS)) * scale
    return torch.where(is_trained[..., None], rows.to(output.dtype), output)
