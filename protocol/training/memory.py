"""How much memory the inner steps need, by arithmetic. Importing this does not import torch.

The activations' sizes are those of a gated transformer under SDPA. A family with plain attention
needs more, and the trainer's back-off covers that.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from protocol.training.config import MAX_BATCH_SIZE, InnerConfig, LocalConfig

CHUNK_LOGITS = 2**26
"""The loss holds this many logits at a time."""
STACK_VALUES = 2**25
"""Muon and the linear step stack equal matrices up to this many values."""
FACTOR_BLOCK = 512
"""The linear step's factors are cut into diagonal blocks no wider than this."""
RUNTIME_BYTES = 2**30
"""The CUDA context and its libraries on a GPU; Python and its imports on the host."""
CPU_PASS_BYTES = 2**30
"""A CPU gets a fixed budget for a pass: there, running out ends the process instead of raising."""

_FLOAT = 4
_ALLOCATOR_SLACK = 1.05


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    """Those that train."""
    layers: int
    width: int
    feed_forward: int
    vocab_size: int
    matrices: int | None = None
    """Parameters that Muon trains. With none given, all but the embeddings."""
    experts: int = 0
    """How many experts each token passes through, in a mixture of experts."""
    frozen: int = 0
    half_base: bool = False
    """Whether the frozen parameters are stored in bfloat16."""

    @property
    def total(self) -> int:
        return self.parameters + self.frozen

    @property
    def base_bytes(self) -> int:
        return self.frozen * (2 if self.half_base else _FLOAT)

    @property
    def embeddings(self) -> int:
        """Parameters of the embedding and the head, at most."""
        return min(2 * self.vocab_size * self.width, self.total)

    def moments(self, optimizer: str) -> int:
        """Values of optimizer state: one for each parameter under Muon, and two under AdamW."""
        matrices = self.parameters - self.embeddings if self.matrices is None else self.matrices
        return 2 * self.parameters - (matrices if optimizer == "muon" else 0)

    @classmethod
    def of(cls, config: Mapping[str, Any], parameters: int, matrices: int | None = None) -> Self:
        """From the content of a `config.json`, in any family's key names."""
        config = config.get("text_config") or config

        def first(*keys: str, default: int) -> int:
            return next((config[key] for key in keys if _is_count(config.get(key))), default)

        width = first("hidden_size", "n_embd", "d_model", default=1024)
        guess = max(parameters // (12 * width**2), 1)
        feed_forward = first("intermediate_size", "n_inner", "ffn_dim", "d_ff", default=4 * width)
        experts = first("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", default=0)
        if experts:
            routed = experts * first("moe_intermediate_size", default=feed_forward)
            # Beside small experts there are shared ones, or dense layers, of the full size.
            feed_forward = routed + (feed_forward if "moe_intermediate_size" in config else 0)
        return cls(
            parameters,
            first("num_hidden_layers", "n_layer", "num_layers", "n_layers", default=guess),
            width,
            feed_forward,
            first("vocab_size", default=32000),
            matrices,
            experts,
        )


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes. `device` is for each GPU."""

    state: int
    """Weights, gradients and optimizer state, and the frozen base."""
    working: int
    """The larger of one pass's memory and the optimizer step's."""

    @property
    def device(self) -> int:
        return int((self.state + self.working) * _ALLOCATOR_SLACK) + RUNTIME_BYTES


def estimate(
    size: ModelSize, inner: InnerConfig, local: LocalConfig, *, gpus: int = 1
) -> MemoryEstimate:
    """On GPUs with bfloat16. With no `micro_batch`, for one sequence at a time."""
    tokens = min(local.micro_batch or 1, inner.batch_size) * inner.sequence_length
    moments = size.moments(inner.optimizer)
    working = pass_bytes(size, tokens, checkpointing=local.activation_checkpointing)
    if inner.optimizer == "muon":
        working = max(working, 4 * _FLOAT * min(STACK_VALUES, size.parameters))
    if gpus > 1:
        working += unsharded_bytes(size)
    base = size.base_bytes if gpus == 1 else _FLOAT * size.frozen
    return MemoryEstimate(
        state=(_FLOAT * (2 * size.parameters + moments) + base) // gpus,
        working=working,
    )


def factor_blocks(size: int, other_side: int) -> tuple[int, int]:
    """How many equal blocks one side of a matrix has in its factor, and their width.

    A factor is never more than four times as large as its matrix, so an adapter's stays small.
    """
    count = math.ceil(size / min(FACTOR_BLOCK, 4 * other_side))
    return count, math.ceil(size / count)


def offloaded_bytes(size: ModelSize, inner: InnerConfig) -> int:
    """What a trainer on GPUs keeps on the host."""
    return 0


def cpu_bytes(size: ModelSize, inner: InnerConfig) -> int:
    """What the inner steps add to the host's memory where there is no GPU."""
    one, page = (
        pass_bytes(size, tokens, checkpointing=False, half=False)
        for tokens in (inner.sequence_length, inner.page_tokens)
    )
    needs = estimate(size, inner, LocalConfig())
    widened = _FLOAT * size.frozen - size.base_bytes  # On a CPU without bfloat16.
    return needs.state + widened + max(one, min(page, CPU_PASS_BYTES), needs.working)


def unsharded_bytes(size: ModelSize) -> int:
    """Under sharding, the embeddings and two blocks are whole on each GPU, with their gradients."""
    return 2 * _FLOAT * (size.embeddings + 2 * size.total // size.layers)


def pass_bytes(size: ModelSize, tokens: int, *, checkpointing: bool, half: bool = True) -> int:
    """What one forward and backward pass over this many tokens holds at its peak."""
    value = 2 if half else _FLOAT
    block = tokens * (4 * _FLOAT * size.width + value * (10 * size.width + 4 * size.feed_forward))
    block += tokens * size.experts * 3 * _FLOAT * size.width  # A token's copies for each expert.
    if half:
        cast = size.parameters if size.half_base else size.total
        block += value * cast // size.layers  # The casts of its weights.
    kept = size.layers * (tokens * _FLOAT * size.width if checkpointing else block)
    logits = min(tokens * size.vocab_size, CHUNK_LOGITS)
    loss = _FLOAT * (3 * logits + 2 * size.vocab_size * size.width)
    return kept + max(loss, 2 * block)


def largest_micro_batch(
    size: ModelSize, sequence_length: int, room: int, *, checkpointing: bool, half: bool
) -> int:
    """The most sequences whose pass fits in `room` bytes; 0 if not even one does."""

    def needs(sequences: int) -> int:
        tokens = sequences * sequence_length
        return pass_bytes(size, tokens, checkpointing=checkpointing, half=half)

    return bisect_right(range(1, MAX_BATCH_SIZE + 1), int(room / _ALLOCATOR_SLACK), key=needs)


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0
