"""The demo's node processes, and longer blocks when they get too little of the CPU."""

import asyncio
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import fmean

import psutil

from node.devnet.demo.peers import ABSENT, CRASH, HONEST, VALIDATOR, Player
from node.system.home import Home
from protocol.base.errors import OperatorError
from protocol.base.platform import linux

STOP_SECONDS = 5.0

LEAST_CORE_SHARE = 0.3
LONGEST_STRETCH = 8
MINERS_NICENESS = 10
"""Miners take all the CPU that there is, and a validator would have too little for its checks."""


class Processes:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._running: dict[Player, subprocess.Popen[bytes]] = {}

    def log_of(self, player: Player) -> Path:
        return self._home.root / "logs" / f"{player.name}.log"

    def start(self, player: Player) -> None:
        self.log_of(player).parent.mkdir(exist_ok=True)
        with self.log_of(player).open("wb") as log:
            self._running[player] = subprocess.Popen(
                [sys.executable, "-P", "-m", *self._command(player)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_environment(),
                preexec_fn=linux.end_with_parent,
            )
        if not player.validates:
            psutil.Process(self._running[player].pid).nice(os.nice(0) + MINERS_NICENESS)

    def is_running(self, player: Player) -> bool:
        return player in self._running and self._running[player].poll() is None

    def training_seconds(self) -> float:
        """The CPU time that an honest miner has had, on average."""
        pids = [process.pid for player, process in self._running.items() if player.kind == HONEST]
        try:
            return fmean(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids) if pids else 0.0
        except psutil.Error:
            return 0.0  # one has ended, as `check` will report

    def check(self) -> None:
        for player, process in self._running.items():
            if process.poll() is not None and player.kind != CRASH:
                last = self.log_of(player).read_text(errors="replace").strip().splitlines()[-1:]
                raise OperatorError(
                    f"{player.name} ended with code {process.returncode} ({''.join(last)[:300]}); "
                    f"its log is {self.log_of(player)}"
                )

    async def stop(self) -> None:
        processes = list(self._running.values())
        for process in processes:
            process.terminate()
        try:
            async with asyncio.timeout(STOP_SECONDS):
                while any(process.poll() is None for process in processes):
                    await asyncio.sleep(0.05)
        except TimeoutError:
            pass
        finally:
            for process in processes:
                process.kill()
                process.wait()
            self._running.clear()

    def _command(self, player: Player) -> list[str]:
        home = str(self._home.root)
        if not player.is_sound:
            return ["node.devnet.misbehaving.miners", player.kind, home, player.name]
        role = "validator" if player.kind == VALIDATOR else "miner"
        return ["node", "run", "--role", role, "--home", home, "--wallet-hotkey", player.name]


@asynccontextmanager
async def running(home: Home, players: Sequence[Player]) -> AsyncIterator[Processes]:
    processes = Processes(home)
    try:
        for player in players:
            if player.kind != ABSENT:
                processes.start(player)
        yield processes
    finally:
        await processes.stop()


def _environment() -> dict[str, str]:
    """An operator's own settings must not send the demo's nodes to a real network."""
    kept = {
        key: value for key, value in os.environ.items() if not key.startswith(("SWARM_", "BT_"))
    }
    package_root = str(Path(__file__).parents[3])
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_root]))
    deaf = {"SWARM_CONFIG": "none", "SWARM_PROVIDER": "none"}
    kept["SWARM_COMPILE"] = "false"  # Compiling takes longer than the demo's rounds.
    return kept | deaf | {"OMP_NUM_THREADS": "1", "SWARM_THREADS": "1", "PYTHONPATH": path}


class Pace:
    """Holds each block until the miners have had their share of a core for the length of one."""

    def __init__(self, cpu_seconds: Callable[[], float], block_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds
        self._block_seconds = block_seconds
        self._last = cpu_seconds()

    async def __call__(self) -> None:
        due = self._last + LEAST_CORE_SHARE * self._block_seconds
        for _ in range(8 * (LONGEST_STRETCH - 1)):
            if self._cpu_seconds() >= due:
                break
            await asyncio.sleep(self._block_seconds / 8)
        self._last = self._cpu_seconds()
