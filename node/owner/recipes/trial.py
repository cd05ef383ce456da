"""One pass through a small model. transformers builds many a model that it then cannot run."""

import torch
from transformers import PretrainedConfig

from protocol.base.errors import OperatorError
from protocol.training.model.causal_lm import blank_model, held_values

MOST_VALUES = 2**25
"""A larger model would take `node init` too long, and is rarely written by hand."""


def try_a_pass(config: PretrainedConfig, source: str) -> None:
    if held_values(config) > MOST_VALUES:
        return
    try:
        model = blank_model(config).eval()
        with torch.no_grad():
            for value in model.parameters():
                value.zero_()
            model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    except Exception as error:  # A model fails on odd values in any way it likes.
        cause = " ".join(str(error).split())
        raise OperatorError(
            f"{source}: transformers cannot run this {config.model_type} ({cause}); correct its "
            "sizes, or start from a published config of that family"
        ) from error
