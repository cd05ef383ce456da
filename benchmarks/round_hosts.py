"""Hosts for a benchmark's peers, and a forked process on each.

Forking spares every peer the imports. It is safe because the parent never computes or starts a
thread.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from tests.rig import netns

FORK = multiprocessing.get_context("fork")
STOP_SECONDS = 10
_CLONE_NEWNET = 0x40000000

Tell = Callable[[Any], None]
Job = Callable[[Tell], None]
"""Tells its one result, and may run on until the others have told theirs."""


@dataclass(frozen=True)
class Place:
    """A host in a network namespace, or else this machine as it is."""

    host: netns.Host | None = None
    network: netns.Network | None = None

    @property
    def address(self) -> str:
        return self.host.address if self.host else "127.0.0.1"

    def shape(self, megabits: float) -> None:
        if self.host:
            self.host.shape(megabits)

    def impair(self, milliseconds: int, loss_percent: int) -> None:
        """Delay this link by so long each way, and drop that share of what reaches the host."""
        if self.host and self.network and milliseconds:
            self.network.delay(self.host, milliseconds)
        if self.host and loss_percent:
            self.host.lose(loss_percent)

    def carried(self) -> tuple[int, int]:
        """The bytes that a shaped link has carried, up and down, with every packet's headers."""
        if not self.host:
            return 0, 0
        return _shaped_bytes(self.host.edge, "eth0"), _shaped_bytes(
            self.host.switch, self.host.port
        )

    def enter(self) -> None:
        if self.host:
            with Path("/run/netns", self.host.namespace.name).open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")


def _shaped_bytes(namespace: netns.Namespace, device: str) -> int:
    command = ["tc", "-n", namespace.name, "-s", "-j", "qdisc", "show", "dev", device]
    return int(json.loads(subprocess.check_output(command))[0]["bytes"])


@contextmanager
def places(count: int) -> Iterator[list[Place]]:
    with netns.Network() as network:
        yield [Place(network.host(), network) for _ in range(count)]


def run_together(jobs: Sequence[tuple[Place, Job]], seconds: float) -> list[Any]:
    """What each job told. No process outlives the call, nor does any that a job started."""
    processes: list[BaseProcess] = []
    with ExitStack() as stack:
        stack.callback(_stop, processes)
        ears = []
        for place, job in jobs:
            ear, mouth = FORK.Pipe(duplex=False)
            with mouth:
                process = FORK.Process(target=_work, args=(place, job, mouth))
                process.start()
            processes.append(process)
            ears.append(stack.enter_context(ear))
        told: dict[Connection, Any] = {}
        listening = set(ears)
        while len(told) < len(ears):
            if not wait(listening, seconds):
                raise TimeoutError(f"the benchmark's peers did not finish in {seconds} s")
            for ear in list(filter(Connection.poll, listening)):
                try:
                    told[ear] = ear.recv()
                except EOFError:
                    listening.remove(ear)
                if isinstance(told.get(ear, _Failed()), _Failed):
                    raise RuntimeError("one of the benchmark's peers failed; its error is above")
        return [told[ear] for ear in ears]


class _Failed:
    pass


def _work(place: Place, job: Job, mouth: Connection) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        place.enter()
        job(mouth.send)
    except Exception:
        mouth.send(_Failed())
        raise


def _end_with_parent() -> None:
    """The whole group, because hivemind's averager leaves orphans."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _stop(processes: Sequence[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(STOP_SECONDS)
        if process.pid:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.join()
