"""The text that checkpoints are judged on, in each one's own tokens."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import numpy.typing as npt
from transformers import PreTrainedTokenizerBase

from node.owner.data.chats.encoder import ChatEncoder, Example
from node.owner.data.chats.records import BadRecordError, Record
from node.owner.data.folder import TOKENIZER_FOLDER, is_prepared, read_manifest
from node.owner.data.formats import BinaryFileError, Reading
from node.owner.data.passages import MAX_HELD_OUT, cut, read_passages
from node.owner.data.sources import list_files
from node.owner.data.tokenizer import Decoder, Passage, TransformersEncoder, load_tokenizer
from node.tools.eval.checkpoint import Checkpoint
from protocol.base.errors import InvalidError, OperatorError
from protocol.training.data.shards import MANIFEST_FILE

_PASSAGE_LENGTH = 2**16
_SHARD_CACHES = ("cache/data/*", "nodes/*/*/data")


@dataclass(frozen=True)
class Tokens:
    name: str
    ids: npt.NDArray[np.int64]
    text_bytes: int
    examples: bool = False
    """Whether the ids carry flags. `text_bytes` is then that of the trained tokens."""


def read_texts(
    checkpoints: Sequence[Checkpoint], data: str | None, home: Path, reading: Reading
) -> list[Tokens]:
    """The held-out split of prepared shards, or other text up to `MAX_HELD_OUT` characters."""
    if data is None:
        folder, tokenizer = _run_data(checkpoints, home.expanduser())
    elif is_prepared(folder := Path(data).expanduser()):
        tokenizer = load_tokenizer(str(folder / TOKENIZER_FOLDER))
    else:
        passages, records = _read(data, reading)
        if records:
            return [_encode_chats(data, records, each.tokenizer) for each in checkpoints]
        return [_encode(data, passages, each.tokenizer) for each in checkpoints]
    held_out = _held_out(folder)
    return [_translate(held_out, tokenizer, each.tokenizer) for each in checkpoints]


def _run_data(
    checkpoints: Sequence[Checkpoint], home: Path
) -> tuple[Path, PreTrainedTokenizerBase]:
    """The held-out shards of a checkpoint's run, which a node of this home has fetched."""
    manifests = [path for place in _SHARD_CACHES for path in home.glob(f"{place}/{MANIFEST_FILE}")]
    for checkpoint, path in product(checkpoints, sorted(manifests)):
        digest, folder = hashlib.sha256(path.read_bytes()).hexdigest(), path.parent
        if checkpoint.spec is None or checkpoint.spec.data.manifest != digest:
            continue
        if all((folder / shard.file).exists() for shard in read_manifest(folder).held_out):
            return folder, checkpoint.tokenizer
    raise OperatorError(f"{home} has no data of this run to judge by; give some with --data")


def _translate(
    tokens: Tokens, theirs: PreTrainedTokenizerBase, tokenizer: PreTrainedTokenizerBase
) -> Tokens:
    if theirs.get_vocab() == tokenizer.get_vocab():
        return tokens
    if tokens.examples:
        raise OperatorError(
            f"{tokens.name} is chats in another tokenizer's tokens; give their file with --data"
        )
    ends = np.flatnonzero(tokens.ids == theirs.eos_token_id) + 1
    decode = Decoder(theirs).decode
    texts = (decode(ids.tolist(), skip_special=True) for ids in np.split(tokens.ids, ends))
    passages = [passage for text in texts for passage in cut([text], _PASSAGE_LENGTH)]
    return replace(tokens, ids=_encode(tokens.name, passages, tokenizer).ids)


def _held_out(folder: Path) -> Tokens:
    manifest, parts = read_manifest(folder), [np.empty(0, np.int64)]
    for shard in manifest.held_out:
        try:
            shard.verify(folder / shard.file)
        except (OSError, InvalidError) as error:
            raise OperatorError(f"{folder} is damaged ({error}); prepare it again") from None
        parts.append(np.fromfile(folder / shard.file, manifest.dtype))
    size = sum(shard.text_bytes for shard in manifest.held_out)
    return Tokens(f"the held-out text of {folder}", np.concatenate(parts), size, manifest.examples)


def _read(source: str, reading: Reading) -> tuple[list[Passage], list[Record]]:
    passages, records, size = list[Passage](), list[Record](), 0
    for file in list_files([source]):
        try:
            for piece, _ in read_passages(file, reading, _PASSAGE_LENGTH):
                if isinstance(piece, Record):
                    records.append(piece)
                    size += min(len(str(piece.values)), 2**20)  # A huge one will be left out.
                else:
                    passages.append(piece)
                    size += len(piece.text)
                if size >= MAX_HELD_OUT:
                    return passages, records
        except BinaryFileError:
            if file.named:
                raise
    return passages, records


def _encode_chats(name: str, records: list[Record], tokenizer: PreTrainedTokenizerBase) -> Tokens:
    encoder, parts, size = ChatEncoder(tokenizer), [np.empty(0, np.int64)], 0
    for record, example in zip(records, encoder.encode_each(records), strict=True):
        if isinstance(example, BadRecordError):
            raise OperatorError(f"{record.place}: {example}; {example.cure}")
        if isinstance(example, Example):
            parts.append(example.tokens.astype(np.int64))
            size += example.text_bytes
    return Tokens(f"the answers in {name}", np.concatenate(parts), size, examples=True)


def _encode(name: str, passages: list[Passage], tokenizer: PreTrainedTokenizerBase) -> Tokens:
    encoder, parts = TransformersEncoder(tokenizer), [np.empty(0, np.int64)]
    parts += (np.array(encoder.encode([passage])[0], np.int64) for passage in passages)
    return Tokens(name, np.concatenate(parts), sum(len(each.text.encode()) for each in passages))
