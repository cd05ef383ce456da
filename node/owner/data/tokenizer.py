"""Text to tokens: raw bytes, or any transformers tokenizer. Bytes need no transformers import."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from node.owner.public import locate_model
from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BYTES = "bytes"
"""The byte tokenizer's name, wherever a tokenizer is named."""
TOKENIZER_FILES = (
    *("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model"),
)


@dataclass(frozen=True)
class Passage:
    """A document, or a stretch of one that is too long to hold whole."""

    text: str
    first: bool = True
    last: bool = True


class Encoder(Protocol):
    vocab_size: int

    def encode(self, passages: Sequence[Passage]) -> Sequence[bytes | list[int]]: ...

    def save(self, folder: Path) -> None: ...


class ByteEncoder:
    """256 tokens, each id its byte's value, and no others."""

    vocab_size = 256

    def encode(self, passages: Sequence[Passage]) -> list[bytes]:
        # No token is free to end a document, so each at least ends its line.
        return [
            passage.text.encode() + b"\n" * (passage.last and not passage.text.endswith("\n"))
            for passage in passages
        ]

    def save(self, folder: Path) -> None:
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        write_atomically(folder / "tokenizer.json", _byte_backend().to_str().encode())
        write_atomically(folder / "tokenizer_config.json", json.dumps(settings).encode())


class TransformersEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.vocab_size = max(tokenizer.get_vocab().values()) + 1
        self._tokenizer = tokenizer
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._start = [start] if tokenizer.encode("a")[:1] == [start] else []
        self._end = [end] if end is not None else tokenizer.encode("\n", add_special_tokens=False)

    def encode(self, passages: Sequence[Passage]) -> list[list[int]]:
        encoded = self._tokenizer(
            [passage.text for passage in passages],
            add_special_tokens=False,
            split_special_tokens=True,  # A text that quotes "<|endoftext|>" does not end there.
            return_attention_mask=False,
            verbose=False,
        )
        return [
            self._start * passage.first + ids + self._end * passage.last
            for passage, ids in zip(passages, encoded["input_ids"], strict=True)
        ]

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


def load_tokenizer(name: str) -> "PreTrainedTokenizerBase":
    """The tokenizer of a folder or a Hub model. Its repo's code is never run."""
    folder = locate_model(name, TOKENIZER_FILES)
    from transformers import AutoTokenizer

    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False
        )
    except Exception as error:  # The tokenizers library raises a bare Exception for a bad file.
        cause = " ".join(str(error).split())[:200]
        raise OperatorError(
            f"{name} has no tokenizer that loads without remote code ({cause}); name another"
        ) from error
    # Given a model's config alone, transformers makes up a tokenizer with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise OperatorError(f"{name} has no tokenizer files; name a model that has them")
    return tokenizer


def load_encoder(name: str | None) -> Encoder:
    if name is None or name == BYTES:
        return ByteEncoder()
    return TransformersEncoder(load_tokenizer(name))


def _byte_backend() -> Tokenizer:
    # ByteLevel spells printable bytes as themselves, and the others as U+0100 onwards.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocab = {chr(n) if chr(n) in alphabet else next(stand_ins): n for n in range(256)}
    backend = Tokenizer(models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return backend
