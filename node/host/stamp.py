"""Telling a file from a copy of it, by times that no copying tool can set."""

import ctypes
import os
import struct
from pathlib import Path
from typing import Self

from pydantic import BaseModel

_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX = struct.Struct("I76xqI164x")
"""Of Linux's `struct statx`: which fields are filled, and the birth time."""


class Stamp(BaseModel, frozen=True):
    name: str
    changed: int
    born: tuple[int, int] | None
    """Its inode and birth time, if the system tells that."""

    @classmethod
    def of(cls, path: Path) -> Self:
        status, birth = path.stat(), _birth_time(path)
        born = (status.st_ino, birth) if birth else None
        return cls(name=path.name, changed=status.st_ctime_ns, born=born)

    def is_in(self, folder: Path) -> bool:
        """A new owner, mode or label alters the change time, and container runtimes give a volume
        those when they mount it. The birth time stays."""
        if not (path := folder / self.name).exists():
            return False
        found = self.of(path)
        return found.changed == self.changed or found.born == self.born is not None


def _birth_time(path: Path) -> int | None:
    """In nanoseconds. `os.stat` has none on Linux."""
    statx, result = getattr(ctypes.CDLL(None), "statx", None), ctypes.c_buffer(_STATX.size)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, result):
        return None
    filled, seconds, nanoseconds = _STATX.unpack(result.raw)
    return seconds * 10**9 + nanoseconds if filled & _STATX_BTIME else None
