"""A program as a new process, with its wall time and its peak memory."""

import asyncio
import os
import re
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from protocol.base.tasks import cancel
from tests.rig.forks import ROOT

Row = dict[str, Any]

PATIENCE_SECONDS = 300
_LOOK_SECONDS = 0.05


class Program:
    def __init__(self, process: asyncio.subprocess.Process, log: Path) -> None:
        self.process, self.began = process, time.monotonic()
        self._log, self._peak = log, 0

    def row(self, call: str, given: str) -> Row:
        seconds = time.monotonic() - self.began
        return {"call": call, "input": given, "seconds": seconds, "MB": round(self._peak / 1e6)}

    def failure(self) -> RuntimeError:
        return RuntimeError(f"it exited with {self.process.returncode}:\n{self._log.read_text()}")

    async def line(self, pattern: str) -> str:
        """Waits for the pattern on its standard output."""
        assert self.process.stdout
        async for line in self.process.stdout:
            if found := re.search(pattern, line.decode()):
                return found[0]
        raise self.failure()

    async def until(self, holds: Callable[[], Awaitable[bool]]) -> None:
        while not await holds():
            if self.process.returncode is not None:
                raise self.failure()
            await asyncio.sleep(4 * _LOOK_SECONDS)

    async def watch_memory(self) -> None:
        """By sampling, since the kernel's figure for a child starts at its parent's."""
        with suppress(psutil.Error):
            process = psutil.Process(self.process.pid)
            while True:
                self._peak = max(self._peak, process.memory_info().rss)
                await asyncio.sleep(_LOOK_SECONDS)


@asynccontextmanager
async def started(name: str, *arguments: object, **variables: str) -> AsyncIterator[Program]:
    """`name` is "node", or a function of `commands_programs`."""
    call = f"import sys, benchmarks.commands_programs as own; own.{name}(*sys.argv[1:])"
    entry = ("-m", name) if name == "node" else ("-c", call)
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SWARM_")}
    with tempfile.NamedTemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-u", *entry, *map(str, arguments)),
            cwd=ROOT,
            env=kept | {"SWARM_CONFIG": "none"} | variables,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
        )
        program = Program(process, Path(log.name))
        watching = asyncio.create_task(program.watch_memory())
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                yield program
        finally:
            await cancel(watching)
            with suppress(ProcessLookupError):
                process.terminate()
            await process.communicate()


async def run(call: str, given: str, name: str, *arguments: object, **variables: str) -> Row:
    """To its end."""
    async with started(name, *arguments, **variables) as program:
        await program.process.communicate()
        if program.process.returncode:
            raise program.failure()
        return program.row(call, given)
