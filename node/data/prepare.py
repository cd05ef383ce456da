"""Text into token shards, in constant memory, resuming where it was stopped."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from node.data.folder import TOKENIZER_FOLDER, is_prepared, read_manifest
from node.data.formats import BinaryFileError, Reading
from node.data.journal import SPOOL_FILE, Job, Journal, open_journal
from node.data.pieces import Split, read_pieces
from node.data.sources import list_files
from node.data.tokenizer import BYTES, Encoder, Piece, load_encoder
from protocol.errors import OperatorError
from protocol.files import write_atomically
from protocol.training.shards import (
    DEFAULT_SHARD_TOKENS,
    MANIFEST_FILE,
    DataManifest,
    Shard,
    ShardWriter,
)

MIN_TEXT_BYTES = 1024

_BATCH_CHARACTERS = 2**20
"""Tokenizers spread a batch over the cores."""


@dataclass(frozen=True)
class Progress:
    read_bytes: int
    total_bytes: int
    tokens: int
    skipped: tuple[str, ...]
    """Files in the folders that are not text."""


@dataclass(frozen=True)
class _Placed:
    piece: Piece
    file: int
    number: int
    """Counted from 1 within the file."""


def prepare(
    sources: Sequence[str],
    out: Path,
    *,
    tokenizer: str | None = None,
    reading: Reading | None = None,
    held_out_share: float | None = None,
    shard_tokens: int = DEFAULT_SHARD_TOKENS,
    overwrite: bool = False,
    report: Callable[[Progress], object] = lambda progress: None,
) -> DataManifest:
    """Prepare files, folders or Hub datasets. With no tokenizer, the tokens are bytes."""
    files, reading = list_files(sources, out), reading or Reading()
    split = Split.of(sum(file.size for file in files), held_out_share)
    job = Job(files, [tokenizer or BYTES, astuple(reading), held_out_share, shard_tokens])
    # Before anything is overwritten, in case its name is wrong.
    encoder = load_encoder(tokenizer)
    with _claimed(out):
        journal = open_journal(out, job, split, overwrite=overwrite)
        if is_prepared(out):
            return read_manifest(out)
        preparation = _Preparation(job, reading, encoder, journal, out)
        train = preparation.write_train(shard_tokens, report)
        if journal.seen_bytes < MIN_TEXT_BYTES or not journal.held_bytes:
            raise OperatorError(
                f"found {journal.seen_bytes:,} bytes of text in {', '.join(sources)}, too little "
                f"to train on and hold some out; give at least {MIN_TEXT_BYTES:,}, better megabytes"
            )
        manifest = DataManifest(encoder.vocab_size, train, preparation.write_held_out())
        encoder.save(out / TOKENIZER_FOLDER)
        preparation.finish(train)
        write_atomically(out / MANIFEST_FILE, manifest.encode())
        (out / SPOOL_FILE).unlink()
    return manifest


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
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
    reading: Reading
    encoder: Encoder
    journal: Journal
    out: Path
    read_bytes: int = 0
    skipped: tuple[str, ...] = ()

    def write_train(
        self, shard_tokens: int, report: Callable[[Progress], object]
    ) -> tuple[Shard, ...]:
        journal, vocab_size = self.journal, self.encoder.vocab_size
        total, tokens = sum(f.size for f in self.job.files), sum(s.tokens for s in journal.train)
        writer = ShardWriter(
            self.out, "train", vocab_size, shard_tokens=shard_tokens, finished=journal.train
        )
        with writer, (self.out / SPOOL_FILE).open("ab") as spool:
            spool.truncate(journal.spool_bytes)
            for batch in _batches(self._pieces(journal.file, journal.pieces)):
                encoded = self.encoder.encode([placed.piece for placed in batch])
                for placed, ids in zip(batch, encoded, strict=True):
                    size = len(placed.piece.text.encode())
                    held = journal.split.holds_out(journal.seen_bytes, journal.held_bytes)
                    journal.seen_bytes += size
                    tokens += len(ids)
                    if held:
                        journal.held_bytes += size
                        spool.write(json.dumps(astuple(placed.piece)).encode() + b"\n")
                    elif writer.write(ids, size):
                        self._note(placed.file, placed.number, writer.shards, spool)
                report(Progress(self.read_bytes, total, tokens, self.skipped))
        report(Progress(total, total, tokens, self.skipped))
        return writer.shards

    def write_held_out(self) -> tuple[Shard, ...]:
        writer = ShardWriter(self.out, "held_out", self.encoder.vocab_size)
        with writer, (self.out / SPOOL_FILE).open("rb") as spool:
            for line in spool:
                piece = Piece(*json.loads(line))
                writer.write(self.encoder.encode([piece])[0], len(piece.text.encode()))
        return writer.shards

    def finish(self, train: tuple[Shard, ...]) -> None:
        with (self.out / SPOOL_FILE).open("ab") as spool:
            self._note(len(self.job.files), 0, train, spool)

    def _note(self, file: int, pieces: int, train: tuple[Shard, ...], spool: BinaryIO) -> None:
        spool.flush()
        os.fsync(spool.fileno())
        self.journal.spool_bytes = os.fstat(spool.fileno()).st_size
        self.journal.file, self.journal.pieces = file, pieces
        self.journal.train = train
        self.journal.save(self.out, self.job)

    def _pieces(self, first_file: int, pieces_done: int) -> Iterator[_Placed]:
        before = sum(file.size for file in self.job.files[:first_file])
        for index, file in enumerate(self.job.files[first_file:], first_file):
            pieces = enumerate(read_pieces(file, self.reading, self.journal.split.piece_length), 1)
            done = pieces_done if index == first_file else 0
            try:
                for number, (piece, position) in islice(pieces, done, None):
                    self.read_bytes = before + position
                    yield _Placed(piece, index, number)
            except BinaryFileError:
                if file.named:
                    raise
                self.skipped += (file.name,)
            before += file.size


def _batches(pieces: Iterable[_Placed]) -> Iterator[list[_Placed]]:
    batch, size = [], 0
    for placed in pieces:
        batch.append(placed)
        # A short piece costs the tokenizer far more than its characters.
        size += max(len(placed.piece.text), 256)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
