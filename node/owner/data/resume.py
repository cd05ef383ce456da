"""How far a preparation has come, written at each finished shard so that it can resume."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from node.owner.data.folder import TOKENIZER_FOLDER, is_prepared
from node.owner.data.passages import Split
from node.owner.data.sources import SourceFile
from protocol.base.errors import InvalidError, OperatorError
from protocol.base.files import remove_drafts, write_atomically
from protocol.training.data.shards import MANIFEST_FILE, Shard

JOURNAL_FILE = ".journal.json"
SPOOL_FILE = ".held_out.jsonl"
"""Held-out pieces wait here, to end in one shard however many train shards there are."""


@dataclass(frozen=True)
class Job:
    files: Sequence[SourceFile]
    settings: Sequence[object]

    def digest(self, last_file: int) -> str:
        """Later files are left out, so that mending a broken one loses no work."""
        read = [(file.name, file.size, file.version) for file in self.files[: last_file + 1]]
        return hashlib.sha256(json.dumps([self.settings, read]).encode()).hexdigest()


class Counts(BaseModel):
    """What has been read so far, for the summary."""

    passages: int = 0
    examples: int = 0
    example_tokens: int = 0
    trained_tokens: int = 0
    quoting: int = 0
    """Passages and examples in which a special token stayed text."""
    endless: int = 0
    """Examples whose answer no special token ends."""
    too_long: int = 0
    first_too_long: str = ""
    bad: int = 0
    first_bad: str = ""
    unwanted: int = 0
    """Records that say that they are not to be trained on."""
    first_unwanted: str = ""
    forgetting: int = 0
    """Examples in which the template left out earlier reasoning."""
    unread: list[str] = []
    """Keys that nothing reads."""
    stops: list[int] = []
    """The tokens that end the examples' answers."""

    def __add__(self, other: Self) -> Self:
        pairs = ((key, ours, getattr(other, key)) for key, ours in self)
        return self.model_validate(
            {key: (a or b) if isinstance(a, str) else a + b for key, a, b in pairs}
        )


class ResumePoint(BaseModel):
    version: Literal[1] = 1
    split: Split
    digest: str = ""
    file: int = 0
    pieces: int = 0
    """How many passages of that file are done. The name is part of the stored format."""
    seen_bytes: int = 0
    held_bytes: int = 0
    spool_bytes: int = 0
    train: tuple[Shard, ...] = ()
    counts: Counts = Field(default_factory=Counts, exclude_if=lambda counts: counts == Counts())

    def save(self, out: Path, job: Job) -> None:
        self.digest = job.digest(self.file)
        write_atomically(out / JOURNAL_FILE, self.model_dump_json().encode())


def open_resume_point(out: Path, job: Job, split: Split, *, overwrite: bool) -> ResumePoint:
    """This job's journal, or a new one in a cleared folder. Others' files are never removed."""
    is_ours = (out / JOURNAL_FILE).exists() or is_prepared(out)
    if not is_ours and any(not path.name.startswith(".") for path in out.iterdir()):
        raise OperatorError(f"{out} has other files in it; choose a new or empty folder")
    resume_point = _read(out)
    has_work = is_ours and (resume_point is None or bool(resume_point.train))
    if has_work and not overwrite:
        if resume_point is None or resume_point.digest != job.digest(resume_point.file):
            raise OperatorError(
                f"{out} holds shards of other text or other settings; "
                "choose another folder, or pass --overwrite"
            )
        remove_drafts(out)
        return resume_point
    _clear(out)
    resume_point = ResumePoint(split=split)
    resume_point.save(out, job)
    return resume_point


def read_counts(out: Path) -> Counts:
    return point.counts if (point := _read(out)) else Counts()


def _read(out: Path) -> ResumePoint | None:
    try:
        return ResumePoint.model_validate_json((out / JOURNAL_FILE).read_bytes())
    except (FileNotFoundError, ValidationError, InvalidError):
        return None


def _clear(out: Path) -> None:
    remove_drafts(out)
    for pattern in (MANIFEST_FILE, SPOOL_FILE, "train-*.bin", "held_out-*.bin"):
        for path in out.glob(pattern):
            path.unlink()
    if (out / TOKENIZER_FOLDER).exists():
        shutil.rmtree(out / TOKENIZER_FOLDER)
