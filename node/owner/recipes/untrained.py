"""Special tokens that the data uses, and whose rows the base model never trained.

Pretraining pushes all tokens that it never sees the same way, so their rows end up nearly equal.
Adapters change only the hidden state, which cannot tell equal rows apart: the model never learns to
end its turn. So such rows train beside the adapters.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PretrainedConfig

from node.owner.data.examples import open_shard
from node.owner.data.folder import TOKENIZER_FOLDER, read_manifest
from node.owner.data.tokenizer import load_tokenizer
from protocol.base.errors import OperatorError
from protocol.training.data.shards import FIRST, TOKEN_ID, UNTRAINED
from protocol.training.model.causal_lm import build_skeleton
from protocol.training.model.selection import frozen_names, with_trainable
from protocol.training.trainable import MAX_TOKEN_ROWS, Trainable

ALIKE = 1 / 8
"""Of the median distance from the mean row. In GPT-2, Pythia and SmolLM2 an unseen token is within
0.07 of another, an ordinary one rarely within 0.4, and SmolLM2-Instruct's end of a turn 0.2."""
_TOKENS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 2**8

Weights = Callable[[str], Tensor | None]
"""A base model's parameter by name, if it is at hand."""


@dataclass(frozen=True)
class Untrained:
    """The tokens' spellings, by id."""

    read: dict[int, str]
    """The model cannot tell these from others."""
    written: dict[int, str]
    """The data has a loss on these, and the model cannot choose them."""


def settle_rows(
    config: PretrainedConfig, trainable: Trainable, weights: Weights, data: Path
) -> tuple[Trainable, str]:
    """With the rows that this prepared data needs trained, and a sentence that says so."""
    lora = trainable.lora
    if lora and lora.trainable_token_indices == ():
        return trainable, ""
    found = find_untrained(config, trainable, weights, data)
    if not lora and found.written:
        raise OperatorError(
            f"the data trains {listed(found.written)}, whose row in the head the base never "
            "trained, so with that frozen the model could not learn to write it; leave it out of "
            "freeze, or use lora, which trains such rows"
        )
    if not lora or not (tokens := found.read | found.written):
        return trainable, ""
    indices = tuple(sorted({*tokens, *(lora.trainable_token_indices or ())}))
    if len(indices) > MAX_TOKEN_ROWS:
        raise OperatorError(
            f"the data has {len(indices):,} tokens that the base never trained, and at most "
            f"{MAX_TOKEN_ROWS:,} rows can train beside adapters; use freeze in place of lora"
        )
    return (
        replace(trainable, lora=replace(lora, trainable_token_indices=indices)),
        f"The base never trained {listed(tokens)}, so those rows of its embeddings and head train "
        "beside the adapters (lora.trainable_token_indices).",
    )


def stored_weights(folder: Path) -> Weights:
    """Reads one tensor, and not the model. Families differ in what they put before its name."""

    def read(name: str) -> Tensor | None:
        ending = "." + ".".join(name.split(".")[-2:])
        for path in sorted(folder.glob("model*.safetensors")):
            try:
                with safe_open(path, "pt") as file:
                    if keys := [key for key in file.offset_keys() if f".{key}".endswith(ending)]:
                        return torch.as_tensor(file.get_tensor(min(keys, key=len)))
            except (SafetensorError, OSError) as error:
                raise OperatorError(f"{path} is unreadable ({error}); fetch it again") from None
        return None

    return read


def find_untrained(
    config: PretrainedConfig, trainable: Trainable, weights: Weights, data: Path
) -> Untrained:
    """None, if the whole head trains."""
    model = build_skeleton(config if trainable.lora else with_trainable(config, trainable))
    names = {id(value): name for name, value in model.named_parameters()}
    edges = (model.get_input_embeddings(), model.get_output_embeddings())
    embedding, head = (names.get(id(getattr(each, "weight", None)), "") for each in edges)
    added = load_tokenizer(str(data / TOKENIZER_FOLDER)).added_tokens_decoder
    if not added or not (trainable.lora or head in frozen_names(model)):
        return Untrained({}, {})
    used, trained = _occurring(data)
    read, written = (
        {
            token: added[token].content
            for token in _like_another(weights(name), sorted(tokens & added.keys()))
        }
        for name, tokens in ((embedding, used), (head, trained))
    )
    return Untrained(read, written)


def _occurring(data: Path) -> tuple[set[int], set[int]]:
    """The tokens of the training split, and those of them that have a loss."""
    manifest = read_manifest(data)
    used, trained = np.zeros((2, manifest.vocab_size), np.bool_)
    for shard in manifest.train:
        tokens = open_shard(data, manifest, shard)
        for start in range(0, len(tokens), _TOKENS_AT_ONCE):
            some = tokens[start : start + _TOKENS_AT_ONCE].astype(np.uint32, copy=False)
            used[some[some != UNTRAINED] & TOKEN_ID] = True  # That value alone is padding.
            trained[some[some & (UNTRAINED | FIRST) == 0]] = True
    return set(np.flatnonzero(used).tolist()), set(np.flatnonzero(trained).tolist())


def _like_another(matrix: Tensor | None, tokens: list[int]) -> list[int]:
    """Those whose row is nearly another row, or zero, or the mean, as a resized model's are."""
    if matrix is None or not (tokens := [token for token in tokens if token < len(matrix)]):
        return []
    mean = matrix.mean(0, dtype=torch.float32)
    rows = matrix - mean
    squares = torch.linalg.vector_norm(rows, dim=1).square()
    limit, found = ALIKE**2 * squares.median(), list[int]()
    for some in torch.tensor(tokens).split(_ROWS_AT_ONCE):
        apart = squares[some, None] + squares - 2 * rows[some] @ rows.T
        apart[torch.arange(len(some)), some] = squares[some]  # Not from itself, but from the mean.
        nearest = apart.amin(1).minimum(matrix[some].float().square().sum(1))
        found += some[nearest <= limit].tolist()
    return found


def listed(tokens: dict[int, str]) -> str:
    named = [f"{spelling[:40]!r} ({token})" for token, spelling in sorted(tokens.items())]
    return ", ".join(named[:8]) + (f" and {len(named) - 8:,} more" if named[8:] else "")
