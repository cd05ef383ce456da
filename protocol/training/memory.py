"""How much memory the inner steps need, by arithmetic. Importing this does not import torch.

The terms are what the trainer holds at its peak, uncompiled. `benchmarks.memory` holds their sum
to a trace of the real steps.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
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
"""Python and its imports on the host."""
CONTEXT_BYTES = 600 * 2**20
"""The CUDA context and its libraries on a card."""
SYNC_BYTES = 2**28
"""What a sync takes on a card for a moment, to round or step a chunk. Passes leave it free."""
CPU_PASS_BYTES = 2**30
"""A CPU gets a fixed budget for a pass: there, running out ends the process instead of raising."""

_FLOAT = 4
_HALF = 2
_ALLOCATOR_SLACK = 1.1
"""On what comes and goes. The state leaves no gaps."""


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
    largest: int = 0
    """Values of the largest tensor that trains."""
    factors: int = 0
    """Values in the linear step's factors."""
    eager_heads: int = 0
    """A layer's heads, in a family whose attention keeps all its scores."""
    is_llama: bool = False
    """Its layers have a leaner pass."""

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
        """Values of optimizer state: two for each parameter under AdamW, and else one."""
        if optimizer == "kron":
            return self.parameters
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
            is_llama=config.get("model_type") == "llama",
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
        return self.state + int(self.working * _ALLOCATOR_SLACK) + CONTEXT_BYTES


def estimate(
    size: ModelSize, inner: InnerConfig, local: LocalConfig, *, gpus: int = 1
) -> MemoryEstimate:
    """On GPUs with bfloat16. With no `micro_batch`, for one sequence at a time."""
    rows, is_sharded = min(local.micro_batch or 1, inner.batch_size), gpus > 1
    passing = pass_bytes(
        size,
        rows,
        inner.sequence_length,
        checkpointing=local.activation_checkpointing,
        casts=not is_sharded,
    )
    if inner.optimizer == "kron":  # Lean, but that FSDP2 sums gradients in float32.
        each = _FLOAT + _HALF + (_FLOAT if is_sharded else _HALF)
        state = each * size.parameters + offloaded_bytes(size, inner)
    else:
        state = _full_state_bytes(size, inner)
    return MemoryEstimate(
        state=(state + (_FLOAT * size.frozen if is_sharded else size.base_bytes)) // gpus,
        working=max(
            passing + is_sharded * unsharded_bytes(size), _step_bytes(size, inner, is_sharded)
        ),
    )


def factor_blocks(size: int, other_side: int) -> tuple[int, int]:
    """How many equal blocks one side of a matrix has in its factor, and their width.

    A factor is never more than four times as large as its matrix, so an adapter's stays small.
    """
    count = math.ceil(size / min(FACTOR_BLOCK, 4 * other_side))
    return count, math.ceil(size / count)


def factor_values(shape: Sequence[int], *, is_table: bool) -> int:
    """Of one tensor. A table's factor along the vocabulary is diagonal, as a vector's is."""
    if len(shape) < 2:
        return math.prod(shape)
    *experts, rows, columns = shape
    left, right = (
        n * width**2 for n, width in map(factor_blocks, (rows, columns), (columns, rows))
    )
    return math.prod(experts) * ((rows if is_table else left) + right)


def offloaded_bytes(size: ModelSize, inner: InnerConfig) -> int:
    """What a trainer on GPUs keeps on the host: a triangle of each factor. Its root, on the card,
    is as large."""
    return _FLOAT * size.factors // 2 if inner.optimizer == "kron" else 0


def cpu_bytes(size: ModelSize, inner: InnerConfig) -> int:
    """What the inner steps add to the host's memory where there is no GPU."""
    one, page = (
        pass_bytes(size, rows, inner.sequence_length, checkpointing=False, half=False)
        for rows in (1, inner.batch_size)
    )
    working = max(one, min(page, CPU_PASS_BYTES), _step_bytes(size, inner, is_sharded=False))
    return _full_state_bytes(size, inner) + _FLOAT * size.frozen + working


def unsharded_bytes(size: ModelSize) -> int:
    """Under sharding, the embeddings are whole on each GPU, and two blocks in bfloat16."""
    return _FLOAT * (size.embeddings + (size.total - size.embeddings) // size.layers)


def pass_bytes(
    size: ModelSize,
    rows: int,
    length: int,
    *,
    checkpointing: bool,
    half: bool = True,
    casts: bool = True,
) -> int:
    """What one forward and backward pass holds at its peak. With `casts`, each block keeps its
    weights in bfloat16 too, which FSDP2 gathers again instead."""
    tokens, value = rows * length, _HALF if half else _FLOAT
    stream, scores = tokens * _FLOAT * size.width, tokens * length * size.eager_heads
    # Two norms keep their input and output. Attention keeps four tensors, and each projection a
    # cast of its input, which a Llama's share. A gated MLP keeps four.
    narrow = (5 if half else 6) if size.is_llama else 9
    block = 4 * stream + tokens * value * (narrow * size.width + 4 * size.feed_forward)
    block += scores * (_FLOAT + half * _HALF)
    block += size.experts * 2 * (stream + tokens * value * size.width)  # A token's copies.
    if half and casts:
        cast = size.parameters if size.half_base else max(size.total - size.embeddings, 0)
        block += _HALF * cast // size.layers
    backward = tokens * 2 * value * size.feed_forward + 2 * _FLOAT * scores
    if checkpointing:
        return size.layers * stream + max(_loss_bytes(size, tokens, half), block + backward)
    return size.layers * block + max(_loss_bytes(size, tokens, half), backward)


def largest_micro_batch(
    size: ModelSize, length: int, room: int, *, checkpointing: bool, half: bool, casts: bool = True
) -> int:
    """The most sequences whose pass fits in `room` bytes; 0 if not even one does."""

    def needs(rows: int) -> int:
        return pass_bytes(size, rows, length, checkpointing=checkpointing, half=half, casts=casts)

    return bisect_right(range(1, MAX_BATCH_SIZE + 1), int(room / _ALLOCATOR_SLACK), key=needs)


def _full_state_bytes(size: ModelSize, inner: InnerConfig) -> int:
    """With everything in float32, and both factors and roots whole."""
    values = 2 * size.parameters + size.moments(inner.optimizer)
    return _FLOAT * values + 4 * offloaded_bytes(size, inner)


def _loss_bytes(size: ModelSize, tokens: int, half: bool) -> int:
    """The last norm's tensors, the head's cast and its gradient, and then either a chunk's logits
    in several forms, or that chunk's share of the gradient."""
    head, logits = size.vocab_size * size.width, min(tokens * size.vocab_size, CHUNK_LOGITS)
    trained = head if size.largest >= head or not size.frozen else 0
    cast = half * _HALF * (trained if size.half_base else head)
    passing = max(3 * _FLOAT * logits, _HALF * trained + _FLOAT * logits)
    return 4 * _FLOAT * tokens * size.width + cast + _FLOAT * trained + passing


def _step_bytes(size: ModelSize, inner: InnerConfig, is_sharded: bool) -> int:
    """The optimizer works on three copies of a stack, and trading rows takes a fourth."""
    if inner.optimizer == "adamw":
        return 0
    largest = size.largest
    if inner.optimizer == "muon":
        largest = min(largest, size.width * size.feed_forward)
    return (3 + is_sharded) * _FLOAT * max(largest, min(STACK_VALUES, size.parameters))


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0
