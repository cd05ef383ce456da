"""An event loop on virtual time, on which one process's callbacks can be frozen."""

import asyncio
import contextvars
import random
from collections import deque

PROCESS = contextvars.ContextVar("process", default=None)
"""The simulated process that a task belongs to."""


class _Ready(deque):
    def append(self, handle):
        process = handle._context.get(PROCESS)
        if process is not None and process.frozen:
            process.parked.append(handle)
        else:
            super().append(handle)


class _Selector:
    """Instead of sleeping, it moves the clock."""

    def __init__(self):
        self.now = 0.0

    def select(self, timeout):
        if timeout is None:
            raise RuntimeError("the simulation is deadlocked")
        self.now += timeout
        return []


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self, seed):
        super().__init__()
        self._selector = _Selector()
        self._ready = _Ready()
        self._clock_resolution = 1e-6
        self._random = random.Random(f"threads {seed}")

    def time(self):
        return self._selector.now

    def create_task(self, coroutine, *, name=None, context=None):
        task = asyncio.Task(coroutine, loop=self, name=name, context=context)
        if process := context.get(PROCESS) if context else PROCESS.get():
            process.adopt(task)
        return task

    def thaw(self, process):
        process.frozen = False
        self._ready.extend(process.parked)
        process.parked.clear()

    def run_in_executor(self, executor, function, *args):
        """The work is done at once, and its result arrives a little later."""
        future = self.create_future()
        try:
            settle, outcome = future.set_result, function(*args)
        except Exception as error:  # noqa: BLE001  (whoever awaits the future gets it)
            settle, outcome = future.set_exception, error
        self.call_later(self._random.uniform(0, 0.3), lambda: future.done() or settle(outcome))
        return future

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass
