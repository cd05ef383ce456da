"""Text into token shards, in constant memory, resuming where it was stopped."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from node.owner.data.folder import TOKENIZER_FOLDER, is_prepared, read_manifest
from node.owner.data.formats import BinaryFileError, Reading
from node.owner.data.passages import Split, read_passages
from node.owner.data.resume import SPOOL_FILE, Job, ResumePoint, open_resume_point
from node.owner.data.sources import list_files
from node.owner.data.tokenizer import BYTES, Encoder, Passage, load_encoder
from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically
from protocol.base.progress import Progress
from protocol.training.data.shards import (
    DEFAULT_SHARD_TOKENS,
    MANIFEST_FILE,
    Shard,
    ShardIndex,
    ShardWriter,
)

MIN_TEXT_BYTES = 1024

_BATCH_CHARACTERS = 2**20
"""Tokenizers spread a batch over the cores."""


@dataclass(frozen=True)
class _Placed:
    passage: Passage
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
    skipped: list[str] | None = None,
    kinds: list[str] | None = None,
) -> ShardIndex:
    """Prepare files, folders or Hub datasets. With no tokenizer, the tokens are bytes.

    The names of files in the folders that are not text are added to `skipped`, and how each of the
    others was read to `kinds`.
    """
    files, reading = list_files(sources, out), reading or Reading()
    split = Split.of(sum(file.size for file in files), held_out_share)
    how = astuple(reading)[: 3 if reading.as_text else 2]  # as older resume points have it
    job = Job(files, [tokenizer or BYTES, how, held_out_share, shard_tokens])
    # Before anything is overwritten, in case its name is wrong.
    encoder = load_encoder(tokenizer)
    with _claimed(out):
        point = open_resume_point(out, job, split, overwrite=overwrite)
        if is_prepared(out):
            return read_manifest(out)
        skipped = [] if skipped is None else skipped
        preparation = _Preparation(
            job, reading, encoder, point, out, skipped, [] if kinds is None else kinds
        )
        train = preparation.write_train(shard_tokens)
        if point.seen_bytes < MIN_TEXT_BYTES or not point.held_bytes:
            raise OperatorError(
                f"found {point.seen_bytes:,} bytes of text in {', '.join(sources)}, too little "
                f"to train on and hold some out; give at least {MIN_TEXT_BYTES:,}, better megabytes"
            )
        manifest = ShardIndex(encoder.vocab_size, train, preparation.write_held_out())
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
    point: ResumePoint
    out: Path
    skipped: list[str]
    kinds: list[str]

    def write_train(self, shard_tokens: int) -> tuple[Shard, ...]:
        point, vocab_size = self.point, self.encoder.vocab_size
        writer = ShardWriter(
            self.out, "train", vocab_size, shard_tokens=shard_tokens, finished=point.train
        )
        with writer, (self.out / SPOOL_FILE).open("ab") as spool:
            spool.truncate(point.spool_bytes)
            for batch in _batches(self._pieces(point.file, point.pieces)):
                encoded = self.encoder.encode([placed.passage for placed in batch])
                for placed, ids in zip(batch, encoded, strict=True):
                    size = len(placed.passage.text.encode())
                    held = point.split.holds_out(point.seen_bytes, point.held_bytes)
                    point.seen_bytes += size
                    if held:
                        point.held_bytes += size
                        spool.write(json.dumps(astuple(placed.passage)).encode() + b"\n")
                    elif writer.write(ids, size):
                        self._note(placed.file, placed.number, writer.shards, spool)
        return writer.shards

    def write_held_out(self) -> tuple[Shard, ...]:
        writer = ShardWriter(self.out, "held_out", self.encoder.vocab_size)
        with writer, (self.out / SPOOL_FILE).open("rb") as spool:
            for line in spool:
                passage = Passage(*json.loads(line))
                writer.write(self.encoder.encode([passage])[0], len(passage.text.encode()))
        return writer.shards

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

    def _pieces(self, first_file: int, pieces_done: int) -> Iterator[_Placed]:
        before = sum(file.size for file in self.job.files[:first_file])
        progress = Progress("reading", sum(file.size for file in self.job.files), done=before)
        for index, file in enumerate(self.job.files[first_file:], first_file):
            passages = enumerate(
                read_passages(file, self.reading, self.point.split.piece_length, self.kinds.append),
                1,
            )
            done = pieces_done if index == first_file else 0
            try:
                for number, (passage, position) in islice(passages, done, None):
                    progress.reach(before + position)
                    yield _Placed(passage, index, number)
            except BinaryFileError:
                if file.named:
                    raise
                self.skipped.append(file.name)
            before += file.size
            progress.reach(before)


def _batches(passages: Iterable[_Placed]) -> Iterator[list[_Placed]]:
    batch, size = [], 0
    for placed in passages:
        batch.append(placed)
        # A short piece costs the tokenizer far more than its characters.
        size += max(len(placed.passage.text), 256)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
