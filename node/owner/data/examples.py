"""The examples of a prepared folder: each one's bounds, and the first few for a person to read."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import numpy.typing as npt

from node.owner.data.folder import read_manifest
from protocol.base.errors import OperatorError
from protocol.training.data.shards import FIRST, TOKEN_ID, UNTRAINED, Shard, ShardIndex

Tokens = npt.NDArray[np.unsignedinteger]

SHOWN_TOKENS = 1024
"""Of text, the most that count as one example."""


def open_shard(folder: Path, manifest: ShardIndex, shard: Shard) -> Tokens:
    try:
        return np.asarray(np.memmap(folder / shard.file, manifest.dtype, "r", shape=shard.tokens))
    except (OSError, ValueError) as error:
        raise OperatorError(f"{folder} is damaged ({error}); prepare the data again") from None


def bounds(tokens: Tokens) -> npt.NDArray[np.int64]:
    """Where each example starts, and then where the last one ends."""
    return np.append(np.flatnonzero(tokens & FIRST), len(tokens))


def is_text(first_token: Tokens) -> npt.NDArray[np.bool_]:
    """In a mixture with chats, a document has no prompt, and may be cut anywhere."""
    return ~(first_token & UNTRAINED).astype(np.bool_)


def fitting(tokens: Tokens, width: int) -> tuple[list[Tokens], int]:
    """The examples that a row of this width holds, and how many are too long."""
    found, too_long = [], 0
    for start, stop in pairwise(bounds(tokens).tolist()):
        if is_text(tokens[start]):
            # Each cut repeats one token, so that every token is still predicted once.
            cuts = range(start, stop - 1, width - 1)
            found += [tokens[cut : min(cut + width, stop)] for cut in cuts]
        elif stop - start <= width:
            found.append(tokens[start:stop])
        else:
            too_long += 1
    return found, too_long


def chat_lengths(folder: Path) -> npt.NDArray[np.int64]:
    """Of the training examples that must stay whole."""
    manifest, lengths = read_manifest(folder), [np.empty(0, np.int64)]
    for shard in manifest.train if manifest.examples else ():
        edges = bounds(tokens := open_shard(folder, manifest, shard))
        lengths.append(np.diff(edges)[~is_text(tokens[edges[:-1]])])
    return np.concatenate(lengths)


def training_examples(folder: Path, end: int | None) -> Iterator[tuple[list[int], list[int]]]:
    """Each one's ids and loss mask. Those of text are its documents, which `end` closes."""
    manifest = read_manifest(folder)
    for shard in manifest.train:
        tokens = open_shard(folder, manifest, shard)
        for example in _split(tokens) if manifest.examples else _documents(tokens, end):
            wide = example.astype(np.int64)
            yield (wide & TOKEN_ID).tolist(), (wide & UNTRAINED == 0).astype(int).tolist()


def stretches(ids: list[int], mask: list[int]) -> Iterator[tuple[list[int], bool]]:
    """An example's runs of trained and of untrained tokens."""
    for is_trained, run in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
        yield [token for token, _ in run], bool(is_trained)


def _split(tokens: Tokens) -> Iterator[Tokens]:
    return (tokens[start:stop] for start, stop in pairwise(bounds(tokens)))


def _documents(tokens: Tokens, end: int | None) -> Iterator[Tokens]:
    while len(tokens):
        ends = np.flatnonzero(tokens[:SHOWN_TOKENS] == end)
        length = ends[0] + 1 if len(ends) else SHOWN_TOKENS
        yield tokens[:length]
        tokens = tokens[length:]
