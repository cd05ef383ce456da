"""Hosts for a benchmark's peers, and a forked process on each.

Forking spares every peer the imports. It is safe because the parent never computes or starts a
thread.
"""

import ctypes
import multiprocessing
import os
import signal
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
    """A host in a network namespace, or else the loopback interface."""

    host: netns.Host | None = None

    @property
    def address(self) -> str:
        return self.host.address if self.host else "127.0.0.1"

    def shape(self, megabits: float | None) -> None:
        if self.host and megabits:
            self.host.shape(megabits)

    def enter(self) -> None:
        if self.host:
            with Path("/run/netns", self.host.namespace.name).open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")


@contextmanager
def places(count: int, *, apart: bool) -> Iterator[list[Place]]:
    if not apart:
        yield [Place()] * count
        return
    with netns.Network() as network:
        yield [Place(network.host()) for _ in range(count)]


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
        while waiting := {e: p for e, p in zip(ears, processes, strict=True) if e not in told}:
            if not wait(waiting, seconds):
                raise TimeoutError(f"the benchmark's peers did not finish in {seconds} s")
            for ear in filter(Connection.poll, waiting):
                told[ear] = ear.recv()
                if isinstance(told[ear], _Failed):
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
