"""Text to tokens: raw bytes, or any transformers tokenizer. Bytes need no transformers import."""

import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from node.owner.data.worker import LimitError, Worker, allow, seconds_for
from node.owner.public import locate_model
from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BYTES = "bytes"
"""The byte tokenizer's name, wherever a tokenizer is named."""
TOKENIZER_FILES = (
    *("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "chat_template.jinja"),
)


@dataclass(frozen=True)
class Passage:
    """A document, or a stretch of one that is too long to hold whole."""

    text: str
    first: bool = True
    last: bool = True
    place: str = field(default="", compare=False)


class Encoder(Protocol):
    vocab_size: int
    end: int
    """The token that ends a document."""

    def encode(self, passages: Sequence[Passage]) -> Sequence[bytes | list[int]]: ...

    def quotes(self, text: str) -> bool:
        """Whether the text spells out a special token, which will stay text."""

    def save(self, folder: Path) -> None: ...


class ByteEncoder:
    """256 tokens, each id its byte's value, and no others."""

    vocab_size = 256
    end = ord("\n")

    def encode(self, passages: Sequence[Passage]) -> list[bytes]:
        # No token is free to end a document, so each at least ends its line.
        return [
            passage.text.encode() + b"\n" * (passage.last and not passage.text.endswith("\n"))
            for passage in passages
        ]

    def quotes(self, text: str) -> bool:
        return False

    def save(self, folder: Path) -> None:
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        write_atomically(folder / "tokenizer.json", _byte_backend().to_str().encode())
        write_atomically(folder / "tokenizer_config.json", json.dumps(settings).encode())


class TransformersEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", *, as_tokens: bool = False) -> None:
        """With `as_tokens`, a special token that the text spells out is taken as that token."""
        self.vocab_size = max(tokenizer.get_vocab().values()) + 1
        self.tokenizer = tokenizer
        self._quotable = None if as_tokens else special_pattern(tokenizer)
        self._as_tokens = as_tokens
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._worker = _worker(tokenizer)
        framed, line_end = self._worker.call(_conventions)
        self._start = [start] if framed[:1] == [start] else []
        self._end = [end] if end is not None else line_end
        self.end: int = self._end[-1] if self._end else -1

    def encode(self, passages: Sequence[Passage]) -> list[list[int]]:
        try:
            encoded = self._worker.call(_ids, [each.text for each in passages], self._as_tokens)
        except LimitError as error:
            if len(passages) == 1:
                raise (error.at(passages[0].place) if passages[0].place else error) from None
            return self._one_by_one(passages, error)
        return [
            self._start * (passage.first and ids[:1] != self._start)
            + ids
            + self._ending(passage, ids)
            for passage, ids in zip(passages, encoded, strict=True)
        ]

    def quotes(self, text: str) -> bool:
        return bool(self._quotable and self._quotable.search(text))

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    def _one_by_one(self, passages: Sequence[Passage], error: LimitError) -> list[list[int]]:
        """To find the passage at which the tokenizer fails, or its time runs out."""
        deadline = time.monotonic() + seconds_for(sum(len(each.text) for each in passages))
        encoded = []
        for passage in passages:
            encoded += self.encode([passage])
            if time.monotonic() > deadline:
                raise error.at(passage.place) from None
        return encoded

    def _ending(self, passage: Passage, ids: list[int]) -> list[int]:
        has_own = self._as_tokens and ids[-1:] == self._end
        return self._end if passage.last and not has_own else []


class Decoder:
    """Tokens to text. A tokenizer's decoder can have patterns too."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._worker = _worker(tokenizer)

    def decode(self, ids: list[int], *, skip_special: bool = False) -> str:
        return self._worker.call(_text, ids, skip_special)


def _worker(tokenizer: "PreTrainedTokenizerBase") -> Worker["PreTrainedTokenizerBase"]:
    cure = "look for a pattern that backtracks in its tokenizer.json, or name another"
    return Worker(tokenizer, "the tokenizer", cure)


def _conventions(tokenizer: "PreTrainedTokenizerBase") -> tuple[list[int], list[int]]:
    return tokenizer.encode("a"), tokenizer.encode("\n", add_special_tokens=False)


def _ids(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], as_tokens: bool
) -> list[list[int]]:
    allow(sum(map(len, texts)))
    # A text that quotes "<|endoftext|>" does not end there.
    if not tokenizer.is_fast:
        options: dict[str, Any] = {
            "add_special_tokens": False,
            "split_special_tokens": not as_tokens,
        }
        return list(tokenizer(texts, verbose=False, **options)["input_ids"])
    backend = bare_backend(tokenizer, split_special=not as_tokens)
    return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


def bare_backend(tokenizer: "PreTrainedTokenizerBase", *, split_special: bool) -> Tokenizer:
    """Set up as transformers would. Going through that doubles the time of a short text."""
    backend: Tokenizer = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = split_special
    return backend


def _text(tokenizer: "PreTrainedTokenizerBase", ids: list[int], skip_special: bool) -> str:
    allow(len(ids))
    return str(tokenizer.decode(ids, skip_special_tokens=skip_special))


def special_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[int, str]:
    added = tokenizer.added_tokens_decoder.items()
    return {number: token.content for number, token in added if token.special}


def special_pattern(tokenizer: "PreTrainedTokenizerBase") -> re.Pattern[str] | None:
    spelled = sorted(special_tokens(tokenizer).values(), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, spelled))) if spelled else None


def load_tokenizer(name: str) -> "PreTrainedTokenizerBase":
    """The tokenizer of a folder or a Hub model. Its repo's code is never run."""
    folder = locate_model(name, TOKENIZER_FILES)
    from transformers import AutoTokenizer

    load = partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=False)
    try:
        # Loading runs the normalizer over the added tokens. One with a pattern is tried first.
        source = path.read_bytes() if (path := folder / "tokenizer.json").is_file() else b""
        if b'"Replace"' in source and b'"Regex"' in source:
            Worker(load, "it", "look for a pattern that backtracks").call(_try_loading)
        tokenizer: PreTrainedTokenizerBase = load()
    except Exception as error:  # The tokenizers library raises a bare Exception for a bad file.
        cause = " ".join(str(error).split())[:200]
        raise OperatorError(
            f"{name} has no tokenizer that loads without remote code ({cause}); name another"
        ) from error
    # Given a model's config alone, transformers makes up a tokenizer with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise OperatorError(f"{name} has no tokenizer files; name a model that has them")
    return tokenizer


def _try_loading(load: Callable[[], object]) -> None:
    allow(2**20)
    load()


def load_encoder(name: str | None, *, as_tokens: bool = False) -> Encoder:
    if name is None or name == BYTES:
        return ByteEncoder()
    return TransformersEncoder(load_tokenizer(name), as_tokens=as_tokens)


def _byte_backend() -> Tokenizer:
    # ByteLevel spells printable bytes as themselves, and the others as U+0100 onwards.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocab = {chr(n) if chr(n) in alphabet else next(stand_ins): n for n in range(256)}
    backend = Tokenizer(models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return backend
