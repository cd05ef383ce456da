"""The text that checkpoints are judged on, in each one's own tokens."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt
from transformers import PreTrainedTokenizerBase

from node.data.folder import TOKENIZER_FOLDER, is_prepared, read_manifest
from node.data.formats import BinaryFileError, Reading
from node.data.pieces import MAX_HELD_OUT, cut, read_pieces
from node.data.sources import list_files
from node.data.tokenizer import Piece, TransformersEncoder, load_tokenizer
from node.evaluation.checkpoint import Checkpoint
from protocol.errors import InvalidError, OperatorError
from protocol.training.shards import MANIFEST_FILE

_PIECE_LENGTH = 2**16


@dataclass(frozen=True)
class Tokens:
    name: str
    ids: npt.NDArray[np.int64]
    text_bytes: int


def run_data(checkpoints: Sequence[Checkpoint], home: Path) -> str:
    """The prepared data of a checkpoint's run, if it is where runs keep it on this machine."""
    for checkpoint in checkpoints:
        if checkpoint.spec is None:
            continue
        data, home = checkpoint.spec.data, home.expanduser()
        places = [checkpoint.folder / "data", *([Path(data.path)] if data.path else [])]
        for folder in [*places, *sorted(home.glob("data")), *sorted(home.glob("*/data"))]:
            if is_prepared(folder):
                digest = hashlib.sha256((folder / MANIFEST_FILE).read_bytes()).hexdigest()
                if digest == data.manifest:
                    return str(folder)
    raise OperatorError("there is no run's data to judge by here; give text or shards with --data")


def read_tokens(data: str, tokenizer: PreTrainedTokenizerBase, reading: Reading) -> Tokens:
    """A prepared folder's held-out split; or all of other text, up to the size of such a split."""
    folder = Path(data).expanduser()
    if not is_prepared(folder):
        return _encode(data, _read_pieces(data, reading), tokenizer)
    tokens, theirs = _held_out(folder), load_tokenizer(str(folder / TOKENIZER_FOLDER))
    if theirs.get_vocab() == tokenizer.get_vocab():
        return tokens
    ends = np.flatnonzero(tokens.ids == theirs.eos_token_id) + 1
    texts = (
        theirs.decode(ids.tolist(), skip_special_tokens=True) for ids in np.split(tokens.ids, ends)
    )
    pieces = [piece for text in texts for piece in cut([str(text)], _PIECE_LENGTH)]
    return replace(tokens, ids=_encode(data, pieces, tokenizer).ids)


def _held_out(folder: Path) -> Tokens:
    manifest, parts = read_manifest(folder), [np.empty(0, np.int64)]
    for shard in manifest.held_out:
        try:
            shard.verify(folder / shard.file)
        except (OSError, InvalidError) as error:
            raise OperatorError(f"{folder} is damaged ({error}); prepare it again") from None
        parts.append(np.fromfile(folder / shard.file, manifest.dtype))
    size = sum(shard.text_bytes for shard in manifest.held_out)
    return Tokens(f"the held-out text of {folder}", np.concatenate(parts), size)


def _read_pieces(source: str, reading: Reading) -> list[Piece]:
    pieces, size = [], 0
    for file in list_files([source]):
        try:
            for piece, _ in read_pieces(file, reading, _PIECE_LENGTH):
                pieces.append(piece)
                size += len(piece.text)
                if size >= MAX_HELD_OUT:
                    return pieces
        except BinaryFileError:
            if file.named:
                raise
    return pieces


def _encode(name: str, pieces: list[Piece], tokenizer: PreTrainedTokenizerBase) -> Tokens:
    encoder, parts = TransformersEncoder(tokenizer), [np.empty(0, np.int64)]
    parts += (np.array(encoder.encode([piece])[0], np.int64) for piece in pieces)
    return Tokens(name, np.concatenate(parts), sum(len(piece.text.encode()) for piece in pieces))
