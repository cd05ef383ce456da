"""A corpus on disk: `manifest.json`, and shards of raw little-endian token ids."""

import hashlib
import json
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
VERSION = 1
MAX_MANIFEST_BYTES = 32 * 2**20
MAX_SHARDS = 2**17
MAX_SHARD_TOKENS = 2**30
MAX_VOCAB_SIZE = 2**24
DEFAULT_SHARD_TOKENS = 2**26

Split = Literal["train", "held_out"]

_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}\.bin")
_DIGEST = re.compile(r"[0-9a-f]{64}")


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    """The narrowest type that holds every token id."""
    return np.dtype("<u1" if vocab_size <= 2**8 else "<u2" if vocab_size <= 2**16 else "<u4")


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
class ShardIndex:
    vocab_size: int
    train: tuple[Shard, ...]
    held_out: tuple[Shard, ...]

    def __post_init__(self) -> None:
        _check_count("the vocabulary's size", self.vocab_size, 1, MAX_VOCAB_SIZE)
        _check_count("the number of train shards", len(self.train), 1, MAX_SHARDS)
        _check_count("the number of shards", len(self.shards), 1, MAX_SHARDS)
        if len({shard.file.lower() for shard in self.shards}) != len(self.shards):
            raise InvalidError("the data manifest names a file twice")

    @property
    def shards(self) -> tuple[Shard, ...]:
        return (*self.train, *self.held_out)

    @property
    def dtype(self) -> np.dtype[Any]:
        return token_dtype(self.vocab_size)

    def file_size(self, shard: Shard) -> int:
        return shard.tokens * self.dtype.itemsize

    def encode(self) -> bytes:
        content = {"version": VERSION, "dtype": self.dtype.name, **asdict(self)}
        return json.dumps(content, indent=1).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if len(data) > MAX_MANIFEST_BYTES:
            raise InvalidError(f"the data manifest is over {MAX_MANIFEST_BYTES} bytes")
        try:
            content = json.loads(data.decode())
        except (ValueError, RecursionError) as error:
            raise InvalidError("the data manifest is not JSON in UTF-8") from error
        version = content.get("version") if isinstance(content, dict) else None
        if type(version) is not int or version != VERSION:
            raise InvalidError(f"the data manifest is not of version {VERSION}")
        _check_keys(content, ["version", "dtype", *(field.name for field in fields(cls))])
        manifest = cls(
            content["vocab_size"],
            _parse_shards(content["train"]),
            _parse_shards(content["held_out"]),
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
    ) -> None:
        if not 1 <= shard_tokens <= MAX_SHARD_TOKENS // 2:
            raise ValueError(f"give a shard from 1 to {MAX_SHARD_TOKENS // 2} tokens")
        self.shards = tuple(finished)
        self._folder = folder
        self._split = split
        self._vocab_size = vocab_size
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
        if ids.dtype.kind not in "iu" or ids.min() < 0 or int(ids.max()) >= self._vocab_size:
            raise ValueError(f"token ids must be whole numbers from 0 to {self._vocab_size - 1}")
        if self._file is None:
            draft = self._draft.enter_context(replacing(self._folder / self._next_name()))
            self._file = self._draft.enter_context(draft.open("wb"))
        data = ids.astype(token_dtype(self._vocab_size), copy=False).tobytes()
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


def _check_keys(entry: object, keys: list[str]) -> None:
    if not isinstance(entry, dict) or entry.keys() != set(keys):
        raise InvalidError(f"an entry of the data manifest must have just {', '.join(keys)}")


def _check_count(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise InvalidError(f"{name} is not a whole number from {low} to {high}")
