"""The host signs a mark of its progress into each answer, and a member sends the last one back.
That is how a restored host learns that it is behind: see `timeline`. Members do not parse it."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, StringConstraints, ValidationError

from protocol.base import stored

SAVE_SECONDS = 5.0
"""Half of the shortest round, so a member that is killed still knows of all rounds but the last."""
_PATTERN = r"^[0-9a-z.]{1,200}$"


class _Saved(BaseModel):
    version: Literal[1] = 1
    mark: Annotated[str, StringConstraints(pattern=_PATTERN)]


class Mark:
    def __init__(self, path: Path | None) -> None:
        """With no path it lasts as long as the process."""
        self._path = path
        self._due = 0.0
        self.text = self._saved = ""
        if path:
            with suppress(OSError, ValidationError):
                self.text = self._saved = _Saved.model_validate_json(path.read_bytes()).mark

    def take(self, text: str) -> None:
        if re.fullmatch(_PATTERN, text):
            self.text = text
            if time.monotonic() >= self._due:
                self.save()

    def save(self) -> None:
        if self._path and self.text != self._saved:
            with suppress(OSError):  # a full disk is reported by what needs it more
                stored.save(_Saved(mark=self.text), self._path, durable=False)
            self._saved, self._due = self.text, time.monotonic() + SAVE_SECONDS
