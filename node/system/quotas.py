"""What this process may use of its machine. A container sees all of the host's cores and memory,
and is throttled or killed at its own quota, which only its control groups tell."""

import math
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path

import psutil

from protocol.base.platform import linux

_ROOT = Path("/")


def memory_bytes(root: Path = _ROOT) -> int:
    limits = [psutil.virtual_memory().total]
    for group in linux.control_groups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # No such file, or "max".
                limits.append(int((group / name).read_text()))
    return min(limits)


def cpu_quota(root: Path = _ROOT) -> float:
    """In cores; infinite if there is none."""
    limits = [math.inf]
    for group in linux.control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                limits.append(quota / period if quota > 0 else math.inf)
    return min(limits)


def fit_threads(environment: MutableMapping[str, str], root: Path = _ROOT) -> None:
    """Call it before torch and numpy are imported: they start a thread for each core of the host,
    and threads beyond the quota spend it on waiting for each other."""
    if (quota := cpu_quota(root)) < linux.usable_cores():
        environment.setdefault("OMP_NUM_THREADS", str(max(int(quota), 1)))
