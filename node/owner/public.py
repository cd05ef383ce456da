"""Names that mean a local folder or a public model on the Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from protocol.base.errors import OperatorError

_REPO_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,95}(/[A-Za-z0-9][\w.-]{0,95})?")
_FILE_SUFFIXES = (".json", ".yaml", ".yml")


def locate_model(name: str, patterns: Sequence[str]) -> Path:
    """The folder of that name, or else the matching files of the Hub model of that name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise OperatorError(f"{name} is a file; give the checkpoint's folder")
    if not _REPO_NAME.fullmatch(name) or name.endswith(_FILE_SUFFIXES):
        raise OperatorError(f"{name} does not exist, and is no Hub model's name; check the path")
    from protocol.clients.hub import fetch_public

    return fetch_public(name, list(patterns), repo_type="model")
