"""Text or chats into token shards, in constant memory, resuming where it was stopped."""

import json
import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import numpy.typing as npt
from filelock import FileLock, Timeout

from node.owner.data.chats.records import BadRecordError, LeftOut, Record
from node.owner.data.folder import TOKENIZER_FOLDER, is_prepared, read_manifest
from node.owner.data.formats import BinaryFileError, Reading
from node.owner.data.passages import Split, read_passages
from node.owner.data.resume import SPOOL_FILE, Job, ResumePoint, open_resume_point
from node.owner.data.sources import list_files
from node.owner.data.summary import left_out
from node.owner.data.tokenizer import BYTES, Encoder, Passage, TransformersEncoder, load_encoder
from node.owner.generation import write_stop_tokens
from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically
from protocol.base.progress import Progress
from protocol.training.data.shards import (
    DEFAULT_SHARD_TOKENS,
    MANIFEST_FILE,
    UNTRAINED,
    Shard,
    ShardIndex,
    ShardWriter,
)
from protocol.training.data.shards import Split as ShardSplit

if TYPE_CHECKING:
    from node.owner.data.chats.encoder import Example, Outcome

MIN_TEXT_BYTES = 1024

_BATCH_CHARACTERS = 2**20
"""Tokenizers spread a batch over the cores."""
_BYTES_A_TOKEN = 4
_MAX_UNREAD = 20


@dataclass(frozen=True)
class Settings:
    tokenizer: str | None = None
    """With none, the tokens are bytes."""
    reading: Reading = field(default_factory=Reading)
    held_out_share: float | None = None
    shard_tokens: int = DEFAULT_SHARD_TOKENS
    max_tokens: int | None = None
    """Reading stops once the train split has this many."""
    special_tokens: bool = False
    """A special token that the text spells out is taken as that token."""
    chat_template: str | None = None
    """Its Jinja source, in place of the tokenizer's own."""
    max_length: int | None = None
    """Longer examples are left out."""
    skip_bad: bool = False

    def key(self) -> list[object]:
        """The settings that must match for a preparation to resume. Defaults are left out, so that
        older resume points still match."""
        how, later = astuple(self.reading), astuple(self)[4:]
        how = how[: max([2, *(n for n, each in enumerate(how, 1) if each)])]
        first: list[object] = [self.tokenizer or BYTES, how, self.held_out_share, self.shard_tokens]
        return [*first, later] if any(later) else first


@dataclass(frozen=True)
class _Placed:
    piece: Passage | Record
    file: int
    number: int
    """Counted from 1 within the file."""


_Ids = bytes | list[int] | npt.NDArray[np.uint32]
_Encoded = tuple[_Placed, _Ids, int]
"""With the bytes of its text."""


def prepare(
    sources: Sequence[str],
    out: Path,
    *,
    overwrite: bool = False,
    skipped: list[str] | None = None,
    kinds: list[str] | None = None,
    **settings: Any,
) -> ShardIndex:
    """Prepare files, folders or Hub datasets, one after the other, with these `Settings`.

    The names of files in the folders that are not text are added to `skipped`, and how each of the
    others was read to `kinds`.
    """
    return prepare_source(sources, out, Settings(**settings), overwrite, skipped, kinds)


def prepare_source(
    sources: Sequence[str],
    out: Path,
    settings: Settings,
    overwrite: bool,
    skipped: list[str] | None,
    kinds: list[str] | None,
) -> ShardIndex:
    files = list_files(sources, out)
    size = sum(file.size for file in files)
    if settings.max_tokens:
        size = min(size, _BYTES_A_TOKEN * settings.max_tokens)
    split, job = Split.of(size, settings.held_out_share), Job(files, settings.key())
    # Before anything is overwritten, in case its name is wrong.
    encoder = load_encoder(settings.tokenizer, as_tokens=settings.special_tokens)
    if settings.chat_template and isinstance(encoder, TransformersEncoder):
        encoder.tokenizer.chat_template = settings.chat_template
    with claimed(out):
        point = open_resume_point(out, job, split, overwrite=overwrite)
        if is_prepared(out):
            return read_manifest(out)
        lists = [] if skipped is None else skipped, [] if kinds is None else kinds
        preparation = _Preparation(job, settings, encoder, point, out, *lists)
        train = preparation.write_train()
        _check_enough(point, ", ".join(sources))
        held_out = preparation.write_held_out()
        manifest = ShardIndex(encoder.vocab_size, train, held_out, preparation.has_chats)
        encoder.save(out / TOKENIZER_FOLDER)
        write_stop_tokens(out / TOKENIZER_FOLDER, point.counts.stops)
        preparation.finish(train)
        write_atomically(out / MANIFEST_FILE, manifest.encode())
        (out / SPOOL_FILE).unlink()
    return manifest


def _check_enough(point: ResumePoint, sources: str) -> None:
    counts = point.counts
    if counts.examples or counts.too_long or counts.bad or counts.unwanted:
        if not point.held_bytes:
            raise OperatorError(
                f"found {counts.examples} usable example(s) in {sources}; give at least 2, to "
                "train on and to hold out, better hundreds. " + " ".join(left_out(counts))
            )
    elif point.seen_bytes < MIN_TEXT_BYTES or not point.held_bytes:
        raise OperatorError(
            f"found {point.seen_bytes:,} bytes of text in {sources}, too little "
            f"to train on and hold some out; give at least {MIN_TEXT_BYTES:,}, better megabytes"
        )


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / ".lock", timeout=0):
            yield
    except Timeout:
        raise OperatorError(f"another process is preparing {out}; wait for it to end") from None
    except OSError as error:
        raise OperatorError(
            f"cannot use {error.filename or out}: {error.strerror}; mend that and run this again"
        ) from None


@dataclass
class _Preparation:
    job: Job
    settings: Settings
    encoder: Encoder
    point: ResumePoint
    out: Path
    skipped: list[str]
    kinds: list[str]
    has_chats: bool = False

    def write_train(self) -> tuple[Shard, ...]:
        point, budget = self.point, self.settings.max_tokens or math.inf
        written = sum(shard.tokens for shard in point.train)
        with closing(self._pieces(point.file, point.pieces)) as pieces:
            first = list(islice(pieces, 1 if written < budget else 0))
            self.has_chats = bool(point.counts.examples) or (
                not point.train and any(isinstance(each.piece, Record) for each in first)
            )
            writer = self._writer("train", self.settings.shard_tokens, point.train)
            with writer, (self.out / SPOOL_FILE).open("ab") as spool:
                spool.truncate(point.spool_bytes)
                encode = self._examples if self.has_chats else self._texts
                for placed, ids, size in encode(chain(first, pieces) if first else ()):
                    held = point.split.holds_out(point.seen_bytes, point.held_bytes)
                    point.seen_bytes += size
                    if held:
                        point.held_bytes += size
                        spool.write(_spooled(placed.piece, ids, size))
                        continue
                    if writer.write(ids, size):
                        self._note(placed.file, placed.number, writer.shards, spool)
                    if (written := written + len(ids)) >= budget and point.held_bytes:
                        break
        return writer.shards

    def write_held_out(self) -> tuple[Shard, ...]:
        writer = self._writer("held_out", DEFAULT_SHARD_TOKENS, ())
        with writer, (self.out / SPOOL_FILE).open("rb") as spool:
            entries = map(json.loads, spool)
            if self.has_chats:
                for entry in entries:
                    writer.write(*entry)
            else:
                for batch in _batches(
                    (_Placed(Passage(*each), 0, 0) for each in entries), _BATCH_CHARACTERS
                ):
                    passages = [passage for _, passage in batch]
                    for passage, ids in zip(passages, self.encoder.encode(passages), strict=True):
                        writer.write(ids, len(passage.text.encode()))
        return writer.shards

    def _writer(self, split: ShardSplit, size: int, done: Sequence[Shard]) -> ShardWriter:
        vocab_size, flags = self.encoder.vocab_size, self.has_chats
        return ShardWriter(
            self.out, split, vocab_size, shard_tokens=size, finished=done, flags=flags
        )

    def _texts(self, pieces: Iterable[_Placed]) -> Iterator[_Encoded]:
        # With a budget, a batch must not reach far beyond it, into a file that is yet to download.
        size = min(_BATCH_CHARACTERS, self.settings.max_tokens or _BATCH_CHARACTERS)
        for batch in _batches(pieces, size):
            encoded = self.encoder.encode([passage for _, passage in batch])
            for (placed, passage), ids in zip(batch, encoded, strict=True):
                self.point.counts.passages += 1
                self.point.counts.quoting += self.encoder.quotes(passage.text)
                yield placed, ids, len(passage.text.encode())

    def _examples(self, pieces: Iterable[_Placed]) -> Iterator[_Encoded]:
        waiting = deque[_Placed]()
        for outcome in self._outcomes(self._records(pieces, waiting)):
            placed = waiting.popleft()
            if example := self._example(placed.piece.place, outcome):
                counts = self.point.counts
                counts.examples += 1
                counts.example_tokens += len(example.tokens)
                counts.trained_tokens += int((example.tokens & UNTRAINED == 0).sum())
                counts.quoting += example.quotes
                counts.endless += example.endless
                counts.forgetting += example.forgets
                if not example.unread.issubset(counts.unread):
                    counts.unread = sorted({*counts.unread, *example.unread})[:_MAX_UNREAD]
                counts.stops += [each for each in example.stops if each not in counts.stops]
                yield placed, example.tokens, max(example.text_bytes, 1)

    def _records(self, pieces: Iterable[_Placed], waiting: deque[_Placed]) -> Iterator[Record]:
        for placed in pieces:
            if not isinstance(placed.piece, Record):
                raise _mixed(f"{self.job.files[placed.file].name} has text, after chats")
            waiting.append(placed)
            yield placed.piece

    def _example(self, place: str, outcome: "Outcome") -> "Example | None":
        """Counts what is left out."""
        counts = self.point.counts
        if isinstance(outcome, BadRecordError):
            if not self.settings.skip_bad:
                cure = f"{outcome.cure}, or pass --skip-bad to leave such records out"
                raise OperatorError(f"{place}: {outcome}; {cure}")
            counts.bad += 1
            counts.first_bad = counts.first_bad or f"{place} ({outcome})"
        elif outcome is LeftOut.TOO_LONG:
            counts.too_long += 1
            counts.first_too_long = counts.first_too_long or place
        elif outcome is LeftOut.UNWANTED:
            counts.unwanted += 1
            counts.first_unwanted = counts.first_unwanted or place
        else:
            return outcome
        return None

    def _outcomes(self, records: Iterable[Record]) -> Iterator["Outcome"]:
        if not isinstance(self.encoder, TransformersEncoder):
            raise OperatorError(
                "these records are chats, which need a model's own tokens; name the model with "
                "--tokenizer"
            )
        from node.owner.data.chats.encoder import ChatEncoder  # It loads transformers.

        encoder = ChatEncoder(self.encoder.tokenizer, as_tokens=self.settings.special_tokens)
        return encoder.encode_each(records, self.settings.max_length)

    def finish(self, train: tuple[Shard, ...]) -> None:
        with (self.out / SPOOL_FILE).open("ab") as spool:
            self._note(len(self.job.files), 0, train, spool)

    def _note(self, file: int, passages: int, train: tuple[Shard, ...], spool: BinaryIO) -> None:
        spool.flush()
        os.fsync(spool.fileno())
        self.point.spool_bytes = os.fstat(spool.fileno()).st_size
        self.point.file, self.point.pieces = file, passages
        self.point.train = train
        self.point.save(self.out, self.job)

    def _pieces(self, first_file: int, pieces_done: int) -> Generator[_Placed]:
        before = sum(file.size for file in self.job.files[:first_file])
        progress = Progress("reading", sum(file.size for file in self.job.files), done=before)
        for index, file in enumerate(self.job.files[first_file:], first_file):
            reading, length = self.settings.reading, self.point.split.piece_length
            done = pieces_done if index == first_file else 0
            try:
                with closing(read_passages(file, reading, length, self.kinds.append)) as pieces:
                    for number, (piece, position) in islice(enumerate(pieces, 1), done, None):
                        progress.reach(before + position)
                        yield _Placed(piece, index, number)
            except BinaryFileError:
                if file.named:
                    raise
                self.skipped.append(file.name)
            before += file.size
            progress.reach(before)


def _batches(pieces: Iterable[_Placed], limit: int) -> Iterator[list[tuple[_Placed, Passage]]]:
    batch, size = [], 0
    for placed in pieces:
        if isinstance(placed.piece, Record):
            raise _mixed(f"{placed.piece.place} is a chat, after text")
        batch.append((placed, placed.piece))
        # A short piece costs the tokenizer far more than its characters.
        size += max(len(placed.piece.text), 256)
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _spooled(piece: Passage | Record, ids: _Ids, size: int) -> bytes:
    entry = astuple(piece)[:3] if isinstance(piece, Passage) else (list(map(int, ids)), size)
    return json.dumps(entry).encode() + b"\n"


def _mixed(problem: str) -> OperatorError:
    return OperatorError(
        f"{problem}; name only the files of one kind, or mix the two as sources of their own, "
        "with --weights"
    )
