"""A node's files for an old run: what the upgrade reads of them, and what the node takes along."""

import logging
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from protocol.base.files import write_atomically
from protocol.messages import Anchor
from protocol.spec import RunSpec
from protocol.upgrade.history import upgrade_history

log = logging.getLogger(__name__)

_KEPT = (
    *("blobs", "data", "base.safetensors"),
    *("history.json", "journal.json", "node.json", "round-0.json", "signed.json"),
)
_RENAMED = {"reports": "reports-before-upgrade"}


class _Applied(BaseModel):
    head: Anchor


def last_applied(folders: Iterable[Path]) -> Anchor | None:
    """The newest seal that one of these nodes applied. A local chain may have lost its anchor."""
    anchors = []
    for folder in folders:
        with suppress(OSError, ValidationError):
            anchors.append(_Applied.model_validate_json((folder / "head.json").read_bytes()).head)
    return max(anchors, key=lambda anchor: anchor.round, default=None)


def move_state(old: Path, new: Path, spec: RunSpec) -> None:
    """Take along the weights, data, journal and history of pay, and delete the rest, such as a
    miner's error buffer. If it is cut off, the next call finishes it."""
    if not old.is_dir():
        return
    new.mkdir(parents=True, exist_ok=True)
    if not (new / "history.json").exists():
        with suppress(FileNotFoundError, ValidationError):  # a validator reports a corrupt one
            write_atomically(new / "history.json", upgrade_history(old, spec))
    for name, new_name in ({name: name for name in _KEPT} | _RENAMED).items():
        if (old / name).exists() and not (new / new_name).exists():
            (old / name).rename(new / new_name)
    shutil.rmtree(old)
    log.info("the run has been upgraded, and we have taken our files along")
