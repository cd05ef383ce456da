"""A corpus on disk: `manifest.json`, and shards of raw little-endian token ids.

Text is one stream of ids. In a corpus of examples, such as chats, each id also carries flags.
"""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

import numpy as np
import numpy.typing as npt

from protocol.base.errors import InvalidError
from protocol.base.files import replacing

DATA_FOLDER = "data"
"""Where a Hub repo has these files."""
MANIFEST_FILE = "manifest.json"
MAX_MANIFEST_BYTES = 32 * 2**20
MAX_SHARDS = 2**17
MAX_SHARD_TOKENS = 2**30
MAX_VOCAB_SIZE = 2**24
MAX_SOURCES = 32
SOURCE_NAME = "[A-Za-z0-9_-]{1,48}"
DEFAULT_SHARD_TOKENS = 2**26

TOKEN_ID = MAX_VOCAB_SIZE - 1
"""The bits of a token that are its id. The flags lie above them."""
UNTRAINED = 1 << 24
"""There is no loss on predicting this token: it is a prompt's, or padding."""
FIRST = 1 << 25
"""This token begins an example, and sees nothing before it."""

Split = Literal["train", "held_out"]

_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}\.bin")
_DIGEST = re.compile(r"[0-9a-f]{64}")
_KEYS = {1: ["version", "dtype", "vocab_size", "train", "held_out"]}
_KEYS[2] = [*_KEYS[1], "examples", "row_tokens", "sources"]


def token_dtype(vocab_size: int, *, flags: bool = False) -> np.dtype[Any]:
    """The narrowest type that holds every token."""
    if flags:
        return np.dtype("<u4")
    return np.dtype("<u1" if vocab_size <= 2**8 else "<u2" if vocab_size <= 2**16 else "<u4")


def without_flags(tokens: npt.NDArray[Any]) -> npt.NDArray[np.int64]:
    return tokens.astype(np.int64, copy=False) & ~(UNTRAINED | FIRST)


@dataclass(frozen=True)
class Shard:
    file: str
    tokens: int
    text_bytes: int
    """The UTF-8 length of the text that the tokens stand for, for bits per byte."""
    sha256: str

    def __post_init__(self) -> None:
        if not isinstance(self.file, str) or not _FILE_NAME.fullmatch(self.file):
            raise InvalidError("a shard's file name is not a plain name that ends in .bin")
        _check_count(f"the token count of {self.file}", self.tokens, 1, MAX_SHARD_TOKENS)
        _check_count(f"the text length of {self.file}", self.text_bytes, 0, 2**50)
        if not isinstance(self.sha256, str) or not _DIGEST.fullmatch(self.sha256):
            raise InvalidError(f"the digest of {self.file} is not a SHA-256 in lower-case hex")

    def verify(self, path: Path) -> None:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self.sha256:
                raise InvalidError(f"shard {self.file} does not match the data manifest's digest")


@dataclass(frozen=True)
class Source:
    """One part of a mixture."""

    name: str
    tokens: int
    """How many of the train shards' tokens came from it."""
    epochs: float
    """How often that repeats what was read of it."""
    held_out: tuple[str, ...]
    """The files of its held-out shards."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(SOURCE_NAME, self.name):
            raise InvalidError("a source's name is not 1 to 48 letters, digits, _ or -")
        _check_count(f"the token count of {self.name}", self.tokens, 1, 2**50)
        if type(self.epochs) is not float or not 0 < self.epochs < math.inf:
            raise InvalidError(f"the epochs of {self.name} are not a number above 0")


@dataclass(frozen=True)
class ShardIndex:
    """Version 1 has only the first three fields, and is written if the others say nothing."""

    vocab_size: int
    train: tuple[Shard, ...]
    held_out: tuple[Shard, ...]
    examples: bool = False
    """Whether the tokens carry flags."""
    row_tokens: int | None = None
    """Set once the examples are packed for a run, in rows of this many tokens."""
    sources: tuple[Source, ...] = ()

    def __post_init__(self) -> None:
        _check_count("the vocabulary's size", self.vocab_size, 1, MAX_VOCAB_SIZE)
        _check_count("the number of train shards", len(self.train), 1, MAX_SHARDS)
        _check_count("the number of shards", len(self.shards), 1, MAX_SHARDS)
        if len({shard.file.lower() for shard in self.shards}) != len(self.shards):
            raise InvalidError("the data manifest names a file twice")
        if type(self.examples) is not bool:
            raise InvalidError("the data manifest's `examples` is neither true nor false")
        if self.row_tokens is not None:
            _check_count("a row's length", self.row_tokens, 2, MAX_SHARD_TOKENS)
            if any(shard.tokens % self.row_tokens for shard in self.shards):
                raise InvalidError("a shard of the data manifest does not hold whole rows")
        if len({source.name for source in self.sources}) != len(self.sources):
            raise InvalidError("the data manifest names a source twice")
        files = [shard.file for shard in self.held_out]
        if any(file not in files for source in self.sources for file in source.held_out):
            raise InvalidError("a source of the data manifest names no held-out shard")

    @property
    def version(self) -> int:
        return 2 if self.examples or self.row_tokens or self.sources else 1

    def held_out_of(self, source: Source) -> tuple[Shard, ...]:
        return tuple(shard for shard in self.held_out if shard.file in source.held_out)

    @property
    def shards(self) -> tuple[Shard, ...]:
        return (*self.train, *self.held_out)

    @property
    def dtype(self) -> np.dtype[Any]:
        return token_dtype(self.vocab_size, flags=self.examples)

    def file_size(self, shard: Shard) -> int:
        return shard.tokens * self.dtype.itemsize

    def encode(self) -> bytes:
        content = {"version": self.version, "dtype": self.dtype.name, **asdict(self)}
        return (
            json.dumps({key: content[key] for key in _KEYS[self.version]}, indent=1).encode()
            + b"\n"
        )

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if len(data) > MAX_MANIFEST_BYTES:
            raise InvalidError(f"the data manifest is over {MAX_MANIFEST_BYTES} bytes")
        try:
            content = json.loads(data.decode())
        except (ValueError, RecursionError) as error:
            raise InvalidError("the data manifest is not JSON in UTF-8") from error
        version = content.get("version") if isinstance(content, dict) else None
        if type(version) is not int or version not in _KEYS:
            raise InvalidError("the data manifest is not of version 1 or 2")
        _check_keys(content, _KEYS[version])
        manifest = cls(
            content["vocab_size"],
            _parse_shards(content["train"]),
            _parse_shards(content["held_out"]),
            content.get("examples", False),
            content.get("row_tokens"),
            _parse_sources(content.get("sources", [])),
        )
        if content["dtype"] != manifest.dtype.name:
            raise InvalidError(f"the data manifest's dtype is not {manifest.dtype.name}")
        return manifest


class ShardWriter:
    """Streams one split's documents into shards. Use it in a `with`, then read `shards`.

    A shard ends with the `write` that fills it, never inside one, and appears whole or not at all.
    To resume, note `shards` and your place in the text whenever `write` returns a shard, and pass
    them back as `finished`.
    """

    def __init__(
        self,
        folder: Path,
        split: Split,
        vocab_size: int,
        *,
        shard_tokens: int = DEFAULT_SHARD_TOKENS,
        finished: Sequence[Shard] = (),
        flags: bool = False,
    ) -> None:
        if not 1 <= shard_tokens <= MAX_SHARD_TOKENS // 2:
            raise ValueError(f"give a shard from 1 to {MAX_SHARD_TOKENS // 2} tokens")
        self.shards = tuple(finished)
        self._folder = folder
        self._split = split
        self._vocab_size = vocab_size
        self._flags = flags
        self._shard_tokens = shard_tokens
        self._draft = ExitStack()
        self._file: BinaryIO | None = None
        self._digest = hashlib.sha256()
        self._tokens = self._text_bytes = 0

    def write(self, tokens: npt.ArrayLike, text_bytes: int) -> Shard | None:
        """Append token ids. Returns the shard, if that finished one."""
        ids = np.frombuffer(tokens, np.uint8) if isinstance(tokens, bytes) else np.asarray(tokens)
        if ids.size == 0:
            return None
        bare = without_flags(ids) if self._flags else ids
        if ids.dtype.kind not in "iu" or ids.min() < 0 or int(bare.max()) >= self._vocab_size:
            raise ValueError(f"token ids must be whole numbers from 0 to {self._vocab_size - 1}")
        if self._file is None:
            draft = self._draft.enter_context(replacing(self._folder / self._next_name()))
            self._file = self._draft.enter_context(draft.open("wb"))
        data = ids.astype(token_dtype(self._vocab_size, flags=self._flags), copy=False).tobytes()
        self._file.write(data)
        self._digest.update(data)
        self._tokens += ids.size
        self._text_bytes += text_bytes
        return self.finish() if self._tokens >= self._shard_tokens else None

    def finish(self) -> Shard | None:
        """End the open shard, if there is one."""
        if self._file is None:
            return None
        shard = Shard(self._next_name(), self._tokens, self._text_bytes, self._digest.hexdigest())
        self._draft.close()
        self.shards += (shard,)
        self._file, self._digest = None, hashlib.sha256()
        self._tokens = self._text_bytes = 0
        return shard

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is None:
            self.finish()
        else:
            self._draft.__exit__(*failure)

    def _next_name(self) -> str:
        return f"{self._split}-{len(self.shards):06}.bin"


def _parse_shards(entries: object) -> tuple[Shard, ...]:
    if not isinstance(entries, list) or len(entries) > MAX_SHARDS:
        raise InvalidError(f"a split of the data manifest is no list of up to {MAX_SHARDS} shards")
    keys = [field.name for field in fields(Shard)]
    for entry in entries:
        _check_keys(entry, keys)
    return tuple(Shard(**entry) for entry in entries)


def _parse_sources(entries: object) -> tuple[Source, ...]:
    if not isinstance(entries, list) or len(entries) > MAX_SOURCES:
        raise InvalidError(f"the data manifest's sources are no list of up to {MAX_SOURCES}")
    for entry in entries:
        _check_keys(entry, [field.name for field in fields(Source)])
        if not isinstance(entry["held_out"], list):
            raise InvalidError("a source's held-out shards are no list")
    return tuple(Source(**entry | {"held_out": tuple(entry["held_out"])}) for entry in entries)


def _check_keys(entry: object, keys: list[str]) -> None:
    if not isinstance(entry, dict) or entry.keys() != set(keys):
        raise InvalidError(f"an entry of the data manifest must have just {', '.join(keys)}")


def _check_count(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise InvalidError(f"{name} is not a whole number from {low} to {high}")
