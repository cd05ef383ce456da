"""A prepared folder: `manifest.json`, the shards that it names, and `tokenizer/`."""

from pathlib import Path

import numpy as np

from protocol.base.errors import InvalidError, OperatorError
from protocol.training.data.shards import MANIFEST_FILE, UNTRAINED, ShardIndex, without_flags

TOKENIZER_FOLDER = "tokenizer"

_COUNTED_AT_ONCE = 2**22


def is_prepared(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file() and (folder / TOKENIZER_FOLDER).is_dir()


def read_manifest(folder: Path) -> ShardIndex:
    try:
        return ShardIndex.parse((folder / MANIFEST_FILE).read_bytes())
    except (OSError, InvalidError) as error:
        raise OperatorError(
            f"{folder} is not prepared data ({error}); run `node data prepare` again"
        ) from None


def unigram_entropy(folder: Path) -> float:
    """Nats a token of the training text: the loss of a model that knows only frequencies."""
    manifest = read_manifest(folder)
    counts = np.zeros(manifest.vocab_size, np.int64)
    for shard in manifest.train:
        with (folder / shard.file).open("rb") as file:
            while (tokens := np.fromfile(file, manifest.dtype, _COUNTED_AT_ONCE)).size:
                if manifest.examples:
                    tokens = without_flags(tokens[tokens & UNTRAINED == 0])
                counts += np.bincount(tokens, minlength=manifest.vocab_size)
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())
