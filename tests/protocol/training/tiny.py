"""Tiny models of several families, and pages for them."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM

from protocol.training.config import InnerConfig, LocalConfig
from protocol.training.data.shards import FIRST, UNTRAINED
from protocol.training.model.causal_lm import fresh_weights, parse_config, shapes, unflatten
from protocol.training.model.model_files import hub_config
from protocol.training.model.selection import with_trainable
from protocol.training.model.whole import split
from protocol.training.trainer import Trainer

VOCAB = 61
LENGTH = 12

_LLAMA = {
    "model_type": "llama",
    "hidden_size": 24,
    "intermediate_size": 51,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 16,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "llama": _LLAMA,
    "llama-tied": _LLAMA | {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "gpt2": {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gpt-neo": {"model_type": "gpt_neo", "hidden_size": 16, "num_layers": 2, "num_heads": 2}
    | {"attention_types": [[["global", "local"], 1]], "window_size": 4}
    | {"max_position_embeddings": 16},
    "capped": _LLAMA | {"model_type": "gemma2", "final_logit_softcapping": 1.5},
    "scaled": _LLAMA | {"model_type": "granite", "logits_scaling": 4.0},
    "windowed": _LLAMA | {"model_type": "mistral", "sliding_window": 4},
    "biased-head": _LLAMA | {"model_type": "phi"},
    "experts": _LLAMA
    | {"model_type": "mixtral", "num_local_experts": 3, "hidden_size": 16}
    | {"intermediate_size": 32},
}
_PACKING = [[(6, 2), (7, 3)], [(3, 1), (4, 3), (3, 2)], [(13, 11)], [(2, 1), (9, 1)], [(5, 4)]]


@cache
def config(family="llama"):
    # Weights large enough for attention, caps and scales to matter.
    common = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    return parse_config(FAMILIES[family] | common)


def weights(family="llama"):
    return fresh_weights(config(family), 0)


def partly_trained(trainable, folder, family="llama"):
    """The config of `weights(family)` with its base in that folder, and the first flat weights."""
    chosen = with_trainable(config(family), trainable, folder / "base.safetensors")
    return chosen, split(chosen, weights(family), 0)


def pages(count, rows=5):
    generator = torch.Generator().manual_seed(1)
    return list(torch.randint(VOCAB, (count, rows, LENGTH + 1), generator=generator))


def packed():
    """A page of packed examples, and each example's ids with the length of its prompt."""
    rows, examples = [], []
    for row, layout in zip(pages(1)[0], _PACKING, strict=True):
        tokens = torch.full_like(row, UNTRAINED)
        start = 0
        for length, prompt in layout:
            ids = row[start : start + length]
            examples.append((ids, prompt))
            tokens[start : start + length] = ids | UNTRAINED * (torch.arange(length) < prompt)
            tokens[start] |= FIRST
            start += length
        rows.append(tokens)
    return torch.stack(rows), examples


def inner(**changes):
    return InnerConfig(**{"batch_size": 5, "sequence_length": LENGTH} | changes)


def trainer(family="llama", inner_config=None, **local):
    local = LocalConfig(**{"device": "cpu"} | local)
    built = Trainer(config(family), inner_config or inner(), local)
    built.write_weights(weights(family))
    return built


def read(trainer, family="llama"):
    out = torch.empty_like(weights(family))
    trainer.read_weights(out)
    return out


def change(trainer, family="llama", steps=3):
    """How far the weights have moved after some more steps."""
    for page in pages(steps):
        trainer.step(page, 1.0)
    return read(trainer, family) - weights(family)


def distance(ours, reference):
    return float((ours - reference).norm() / reference.norm())


def stock_model(family="llama"):
    """transformers' own model, with `weights(family)` and nothing else of ours."""
    model = AutoModelForCausalLM.from_config(type(config(family))(**hub_config(config(family))))
    with torch.no_grad():
        for name, values in unflatten(weights(family), shapes(config(family))).items():
            model.get_parameter(name).copy_(values)
    return model


def flat(model):
    return torch.cat([value.detach().flatten() for _, value in sorted(model.named_parameters())])
