"""How far a preparation has come, written at each finished shard so that it can resume."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from node.data.folder import TOKENIZER_FOLDER, is_prepared
from node.data.pieces import Split
from node.data.sources import SourceFile
from protocol.errors import InvalidError, OperatorError
from protocol.files import remove_drafts, write_atomically
from protocol.training.shards import MANIFEST_FILE, Shard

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


class Journal(BaseModel):
    version: Literal[1] = 1
    split: Split
    digest: str = ""
    file: int = 0
    pieces: int = 0
    """How many pieces of that file are done."""
    seen_bytes: int = 0
    held_bytes: int = 0
    spool_bytes: int = 0
    train: tuple[Shard, ...] = ()

    def save(self, out: Path, job: Job) -> None:
        self.digest = job.digest(self.file)
        write_atomically(out / JOURNAL_FILE, self.model_dump_json().encode())


def open_journal(out: Path, job: Job, split: Split, *, overwrite: bool) -> Journal:
    """This job's journal, or a new one in a cleared folder. Others' files are never removed."""
    is_ours = (out / JOURNAL_FILE).exists() or is_prepared(out)
    if not is_ours and any(not path.name.startswith(".") for path in out.iterdir()):
        raise OperatorError(f"{out} has other files in it; choose a new or empty folder")
    journal = _read(out)
    has_work = is_ours and (journal is None or bool(journal.train))
    if has_work and not overwrite:
        if journal is None or journal.digest != job.digest(journal.file):
            raise OperatorError(
                f"{out} holds shards of other text or other settings; "
                "choose another folder, or pass --overwrite"
            )
        remove_drafts(out)
        return journal
    _clear(out)
    journal = Journal(split=split)
    journal.save(out, job)
    return journal


def _read(out: Path) -> Journal | None:
    try:
        return Journal.model_validate_json((out / JOURNAL_FILE).read_bytes())
    except (FileNotFoundError, ValidationError, InvalidError):
        return None


def _clear(out: Path) -> None:
    remove_drafts(out)
    for pattern in (MANIFEST_FILE, SPOOL_FILE, "train-*.bin", "held_out-*.bin"):
        for path in out.glob(pattern):
            path.unlink()
    if (out / TOKENIZER_FOLDER).exists():
        shutil.rmtree(out / TOKENIZER_FOLDER)
