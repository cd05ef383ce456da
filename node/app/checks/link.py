"""Whether this machine's link can carry a round. It is measured against the Hub, since no peer
takes large transfers from a stranger."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from node.app.checks.findings import Finding, ok, warn
from protocol.base.errors import UnavailableError
from protocol.base.interfaces import Hub
from protocol.run import Run

FIRST_BYTES = 2**19
MOST_BYTES = 2**25
ENOUGH_SECONDS = 2.0
PATIENCE_SECONDS = 30.0


@dataclass(frozen=True)
class Link:
    """In bits a second. Each is a lower bound, as it includes the Hub's own delays."""

    down: float
    up: float | None
    """None without a repo that we may write to."""


async def measure_link(hub: Hub, run: Run, own_repo: str | None, scratch: Path, need: int) -> Link:
    """Reads from the run's largest file, and uploads noise that it never commits."""
    commit = await hub.resolve(run.repo)
    name, size = max((await hub.files(run.repo, commit)).items(), key=lambda file: file[1])

    async def download(count: int) -> None:
        await hub.read_range(run.repo, commit, name, range(count))

    async def upload(count: int) -> None:
        noise = scratch / f"noise-{count}.bin"
        noise.write_bytes(os.urandom(count))
        await hub.upload(str(own_repo), {noise.name: noise})

    down = await _rate(download, min(size, MOST_BYTES), need)
    return Link(down, await _rate(upload, MOST_BYTES, need) if own_repo else None)


def check_link(link: Link, need: int) -> Finding:
    up = "up not measured, for want of a Hub token" if link.up is None else f"{_mbit(link.up)} up"
    text = (
        f"at least {_mbit(link.down)} down and {up}, to the run's repo; a round needs "
        f"{_mbit(need)} each way, and keeping up with faster peers takes more"
    )
    if min(link.down, link.down if link.up is None else link.up) < need:
        return warn("link", f"{text}. If a speed test agrees, rent another host, or miss syncs")
    return ok("link", text)


async def _rate(move: Callable[[int], Awaitable[None]], most: int, need: int) -> float:
    """Larger and larger transfers, until one is fast enough, or long enough to trust."""
    now, count = asyncio.get_running_loop().time, min(FIRST_BYTES, most)
    while True:
        began = now()
        try:
            await asyncio.wait_for(move(count), PATIENCE_SECONDS)
        except TimeoutError:
            raise UnavailableError(f"{count:,} bytes took over {PATIENCE_SECONDS:.0f} s") from None
        seconds = max(now() - began, 1e-6)
        rate = 8 * count / seconds
        if rate >= 2 * need or seconds >= ENOUGH_SECONDS or count == most:
            return rate
        count = min(4 * count, most)


def _mbit(bits_per_second: float) -> str:
    return f"{max(bits_per_second / 1e6, 0.1):,.1f} Mbit/s"
