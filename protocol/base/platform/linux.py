"""What only Linux can tell or do. Importing this does not import torch."""

import ctypes
import os
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX = struct.Struct("I76xqI164x")
"""Of `struct statx`: which fields are filled, and the birth time."""


def usable_cores() -> int:
    """Those on which this process may run. Elsewhere, all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Our control group and those above it, in versions 1 and 2. Any of them may set a limit."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                own = Path(path.lstrip("/"))
                yield from (mount / each for each in (own, *own.parents))


def reserve_disk(descriptor: int, length: int) -> None:
    """Give a file that length. Elsewhere a full disk shows only once the file is written to."""
    os.ftruncate(descriptor, length)
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, 0, length)


def end_with_parent() -> None:
    """Have this process sent SIGTERM when its parent dies. Elsewhere it outlives a killed one."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def birth_time(path: Path) -> int | None:
    """In nanoseconds, which `os.stat` does not give on Linux. None where `statx` cannot tell."""
    statx, result = getattr(ctypes.CDLL(None), "statx", None), ctypes.c_buffer(_STATX.size)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, result):
        return None
    filled, seconds, nanoseconds = _STATX.unpack(result.raw)
    return seconds * 10**9 + nanoseconds if filled & _STATX_BTIME else None
