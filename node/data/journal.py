"""How far a preparation has come, written at each finished shard so that it can resume."""

import shutil
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from node.data.folder import TOKENIZER_FOLDER
from protocol.errors import InvalidError, OperatorError
from protocol.files import remove_drafts, write_atomically
from protocol.training.shards import MANIFEST_FILE, Shard

JOURNAL_FILE = ".journal.json"
SPOOL_FILE = ".held_out.jsonl"
"""Held-out pieces wait here, to end in one shard however many train shards there are."""


class Journal(BaseModel):
    version: Literal[1] = 1
    job: str
    """A digest of the files and the settings."""
    file: int = 0
    pieces: int = 0
    """How many pieces of that file are done."""
    seen_bytes: int = 0
    held_bytes: int = 0
    spool_bytes: int = 0
    train: tuple[Shard, ...] = ()

    def save(self, out: Path) -> None:
        write_atomically(out / JOURNAL_FILE, self.model_dump_json().encode())


def open_journal(out: Path, job: str, *, overwrite: bool) -> Journal:
    """This job's journal, or a new one in a cleared folder. Others' files are never removed."""
    if not (out / JOURNAL_FILE).exists():
        if any(not path.name.startswith(".") for path in out.iterdir()):
            raise OperatorError(f"{out} has other files in it; choose a new or empty folder")
    elif not overwrite:
        remove_drafts(out)
        journal = _read(out)
        if journal and journal.job == job:
            return journal
        if journal is None or journal.train:
            raise OperatorError(
                f"{out} holds shards of other text or other settings; "
                "choose another folder, or pass --overwrite"
            )
    _clear(out)
    journal = Journal(job=job)
    journal.save(out)
    return journal


def _read(out: Path) -> Journal | None:
    try:
        return Journal.model_validate_json((out / JOURNAL_FILE).read_bytes())
    except (ValidationError, InvalidError):
        return None


def _clear(out: Path) -> None:
    remove_drafts(out)
    for pattern in (MANIFEST_FILE, SPOOL_FILE, "train-*.bin", "held_out-*.bin"):
        for path in out.glob(pattern):
            path.unlink()
    if (out / TOKENIZER_FOLDER).exists():
        shutil.rmtree(out / TOKENIZER_FOLDER)
