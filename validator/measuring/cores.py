"""Working on several parts at once, one on each core."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
U = TypeVar("U")


class Cores:
    """As many threads as torch may use. They spend their time in numpy, torch and BLAKE3, which
    release the interpreter's lock."""

    def __init__(self) -> None:
        self.count = count = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(count, "core") if count > 1 else None
        # Each thread must keep torch to itself, or every one of them would start `count` more.
        started = threading.Barrier(count)

        def confine(_: int) -> None:
            torch.get_num_threads()  # a thread's first call takes over the process's setting
            started.wait()
            torch.set_num_threads(1)

        self.map(confine, range(count))
        torch.set_num_threads(count)

    def map(self, work: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Only the items being worked on take memory, so `work` should do its own reading."""
        return list(self._pool.map(work, items) if self._pool else map(work, items))
