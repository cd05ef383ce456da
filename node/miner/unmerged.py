"""The work that a miner could not hand in as it stopped, kept on disk for its next start.

The file is removed before that work is taken up again, so nothing in it is ever merged twice.
"""

import logging
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from protocol.base import stored
from protocol.base.errors import disk_trouble
from protocol.base.files import replacing
from protocol.base.signing import digest_of
from protocol.sync.sync import Progress

log = logging.getLogger(__name__)

FILE = "unmerged.safetensors"
VERSION = 1


def put(path: Path, work: Progress, era: int) -> None:
    """`era` counts the owner's rollbacks, each of which voids all earlier work."""
    assert work.values is not None
    notes = {"version": VERSION, "era": era, "steps": work.steps, "digest": _digest(work)}
    try:
        with replacing(path) as draft:
            save_file({"values": work.values}, draft, {k: str(v) for k, v in notes.items()})
    except (OSError, SafetensorError) as error:
        cause = disk_trouble(error) if isinstance(error, OSError) else error
        log.error("%d step(s) are neither merged nor saved: %s", work.steps, cause)
    else:
        log.info("saved %d step(s) that are not merged yet", work.steps)


def take(path: Path, era: int) -> Progress | None:
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            notes = file.metadata() or {}
            stored.check_version(path, int(notes["version"]), VERSION)
            work = Progress(file.get_tensor("values"), int(notes["steps"]), 0)
        if _digest(work) != notes["digest"]:
            raise ValueError("it does not match its digest")
        is_void = int(notes["era"]) != era
    except (SafetensorError, KeyError, ValueError) as error:
        stored.set_aside(path, error)
        return None
    path.unlink()
    return None if is_void else work


def _digest(work: Progress) -> str:
    assert work.values is not None
    return digest_of(work.values.numpy().data.cast("B"))
