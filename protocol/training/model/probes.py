"""Asking a model what its config does not say."""

import math

import torch
from transformers import PretrainedConfig

from protocol.training.data.batch import Batch
from protocol.training.data.shards import FIRST, UNTRAINED
from protocol.training.model.causal_lm import blank_model
from protocol.training.model.network import Network


@torch.no_grad()
def keeps_examples_apart(config: PretrainedConfig) -> bool:
    """Whether an example gives the same logits behind another as alone.

    Recurrent layers, and attention that builds its own mask, let one example see the last. All
    matrices here share one buffer of noise, so that even a large model takes little memory.
    """
    model, generator = blank_model(config), torch.Generator().manual_seed(0)
    noise = torch.randn(max(value.numel() for value in model.parameters()), generator=generator)
    noise /= math.sqrt(model.get_input_embeddings().weight.shape[-1])  # type: ignore[index]
    for value in model.parameters():
        value.data = (
            noise[: value.numel()].view_as(value) if value.ndim > 1 else value.data.fill_(1)
        )
    network = Network(model).eval()
    ids = torch.arange(1, 8) % config.get_text_config().vocab_size
    ids[:5] |= UNTRAINED
    ids[4] |= FIRST
    try:
        packed, alone = (
            torch.cat([logits for logits, _ in network.logits(Batch.of(row[None]))])
            for row in (ids, ids[4:])
        )
    except (TypeError, ValueError):  # It takes no positions.
        return False
    return bool((packed - alone).norm() <= 1e-4 * alone.norm())
