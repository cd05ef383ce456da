"""Telling a file from a copy of it, by times that no copying tool can set."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from protocol.base.platform import linux


class Stamp(BaseModel, frozen=True):
    name: str
    changed: int
    born: tuple[int, int] | None
    """Its inode and birth time, if the system tells that."""

    @classmethod
    def of(cls, path: Path) -> Self:
        status, birth = path.stat(), linux.birth_time(path)
        born = (status.st_ino, birth) if birth else None
        return cls(name=path.name, changed=status.st_ctime_ns, born=born)

    def is_in(self, folder: Path) -> bool:
        """A new owner, mode or label alters the change time, and container runtimes give a volume
        those when they mount it. The birth time stays."""
        if not (path := folder / self.name).exists():
            return False
        found = self.of(path)
        return found.changed == self.changed or found.born == self.born is not None
