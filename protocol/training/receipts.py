"""Receipts: a few bits for each row, which it takes that row's forward and backward pass to know.

A backward pass ends with the gradient of each row's loss at the input embeddings. Scaled to unit
length for each token, it depends on neither the micro-batch nor the optimizer. A receipt is the
signs of a count sketch of it, taken for each quarter of the row.
"""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from protocol.training.config import RECEIPT_BITS, RECEIPT_QUARTERS, STEP_RECEIPT_BITS


def salt_of(hotkey: str, block_hash: str) -> str:
    """Seeds the sketch's signs, so that a receipt is of no use to another miner, or later."""
    return json.dumps(["swarm-node/receipts/1", hotkey, block_hash], separators=(",", ":"))


@contextmanager
def sketching(model: PreTrainedModel, salt: str | None) -> Iterator[list[Tensor]]:
    """Inside, each backward pass adds its rows' sketches to the list. With no salt, none does."""
    sketches: list[Tensor] = []
    if salt is None:
        yield sketches
        return

    def tap(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if not output.requires_grad:  # frozen embeddings; the clone lets a model work in place
            output = output.requires_grad_().clone()
        output.register_hook(lambda gradient: sketches.append(sketch(gradient, salt)))
        return output

    with model.get_input_embeddings().register_forward_hook(tap):
        yield sketches


def sketch(gradient: Tensor, salt: str) -> Tensor:
    """From `[rows, tokens, width]` to `[rows, quarters, bits]`."""
    rows, tokens, width = gradient.shape
    lengths = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True, dtype=torch.float32)
    signed = (gradient / lengths.clamp_min(1e-30)).mul_(_signs(salt, tokens, width, lengths.device))
    quarters = _padded(signed, RECEIPT_QUARTERS, dim=1).reshape(rows, RECEIPT_QUARTERS, -1)
    buckets = _padded(quarters, RECEIPT_BITS, dim=2).unflatten(2, (-1, RECEIPT_BITS))
    return torch.nan_to_num(buckets.sum(2), 0, 0, 0)


def pack(rows: Tensor, step: Tensor) -> Tensor:
    """A page's receipts, as bytes on the same device: each row's, and then the step's."""
    signs = torch.cat([rows.flatten(), functional.pad(step, (0, STEP_RECEIPT_BITS - len(step)))])
    places = torch.arange(7, -1, -1, dtype=torch.uint8, device=signs.device)
    return ((signs > 0).view(-1, 8).to(torch.uint8) << places).sum(-1, dtype=torch.uint8)


def unpack(receipts: bytes) -> tuple[Tensor, Tensor]:
    """The reverse of `pack`, as signs."""
    bits = np.unpackbits(np.frombuffer(receipts, np.uint8)).astype(np.float32)
    rows, step = torch.from_numpy(2 * bits - 1).tensor_split([-STEP_RECEIPT_BITS])
    return rows.view(-1, RECEIPT_QUARTERS, RECEIPT_BITS), step


def cosines(signs: Tensor, sketches: Tensor) -> Tensor:
    """Along the last dimension, an estimate of the cosine of the gradients behind the two."""
    return (signs * sketches).sum(-1) / sketches.abs().sum(-1).clamp_min(1e-30)


def random_bits(seed: str, count: int) -> Tensor:
    stream = np.frombuffer(hashlib.shake_256(seed.encode()).digest(math.ceil(count / 8)), np.uint8)
    return torch.from_numpy(np.unpackbits(stream, count=count).view(np.bool_))


@lru_cache(maxsize=2)
def _signs(salt: str, tokens: int, width: int, device: torch.device) -> Tensor:
    return (2 * random_bits(salt, tokens * width).to(torch.int8) - 1).view(tokens, width).to(device)


def _padded(values: Tensor, multiple: int, dim: int) -> Tensor:
    missing = -values.shape[dim] % multiple
    return functional.pad(values, (0, 0) * (2 - dim) + (0, missing)) if missing else values
