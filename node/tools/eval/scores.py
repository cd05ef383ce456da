"""Loss, perplexity, bits per byte and accuracy, of checkpoints on one text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from node.owner.data.examples import fitting
from node.tools.eval.checkpoint import Checkpoint
from node.tools.eval.texts import Tokens
from protocol.base.errors import OperatorError
from protocol.training.config import LocalConfig
from protocol.training.data.batch import trained_tokens
from protocol.training.data.shards import without_flags
from protocol.training.memory import CHUNK_LOGITS

DEFAULT_LENGTH = 1024

_PASS_TOKENS = 2**14


@dataclass(frozen=True)
class Score:
    checkpoint: str
    loss: float
    """Nats a token."""
    perplexity: float
    bits_per_byte: float
    """The one measure that compares models with different tokenizers."""
    accuracy: float
    tokens: int
    sequence_length: int


def shared_length(checkpoints: Sequence[Checkpoint], chosen: int | None) -> int:
    """One sequence length for all, since more context lowers a loss. By default the run's."""
    limit = min((each.context for each in checkpoints if each.context), default=2**20)
    if chosen and chosen > limit:
        raise OperatorError(
            f"--sequence-length is {chosen}, but a model has only {limit} positions"
        )
    trained = (each.spec.inner.sequence_length for each in checkpoints if each.spec)
    return chosen or min(min(trained, default=DEFAULT_LENGTH), limit)


def score(
    checkpoint: Checkpoint, tokens: Tokens, *, length: int, max_tokens: int, device: str
) -> Score:
    if len(tokens.ids) < 2:
        raise OperatorError("there is no text to judge by; give some with --data")
    checkpoint.check_tokens(int(without_flags(tokens.ids).max()))
    pass_tokens = min(CHUNK_LOGITS // checkpoint.vocab_size, _PASS_TOKENS)
    evaluator = checkpoint.evaluator(LocalConfig(device, max(pass_tokens // length, 1)))
    ids = torch.from_numpy(tokens.ids)
    metrics = evaluator.metrics((_examples if tokens.examples else _pages)(ids, length, max_tokens))
    counted = trained_tokens(ids[None]) if tokens.examples else len(ids)
    return Score(
        checkpoint.name,
        metrics.loss,
        math.exp(min(metrics.loss, 700)),
        metrics.loss / math.log(2) * counted / max(tokens.text_bytes, 1),
        metrics.accuracy,
        metrics.tokens,
        length,
    )


def _examples(tokens: Tensor, length: int, max_tokens: int) -> list[Tensor]:
    """Each on its own, which suits every family. Of many, evenly spread ones."""
    examples = fitting(tokens.numpy(), length + 1)[0]
    if not examples:
        raise OperatorError(f"every example is over {length} tokens; raise --sequence-length")
    step = math.ceil(sum(map(len, examples)) / max_tokens)
    return [torch.from_numpy(example)[None] for example in examples[::step]]


def _pages(ids: Tensor, length: int, max_tokens: int) -> list[Tensor]:
    """Every token but the first is predicted once; of a longer text, evenly spread rows are."""
    whole = (len(ids) - 1) // length
    if not whole:
        return [ids[None]]
    rows, rest = ids.unfold(0, length + 1, length), ids[whole * length :]
    if len(ids) - 1 > max_tokens:
        count = max(max_tokens // length, 1)
        return [rows[torch.arange(count) * whole // count]]
    return [rows, rest[None]] if len(rest) > 1 else [rows]
