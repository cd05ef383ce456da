"""An event loop on virtual time, on which one process's callbacks can be frozen."""

import asyncio
import contextvars
import heapq
import itertools
import random

PROCESS = contextvars.ContextVar("process", default=None)
"""The simulated process that a task belongs to."""


class _Call:
    """A lighter `asyncio.Handle`. A seed makes about 100,000."""

    __slots__ = ("arguments", "callback", "context")

    def __init__(self, callback, arguments, context):
        self.callback, self.arguments = callback, arguments
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.callback = self.arguments = self.context = None


class VirtualLoop(asyncio.BaseEventLoop):
    """Instead of sleeping, it moves the clock."""

    def __init__(self, seed):
        super().__init__()
        self._now, self._timers, self._order = 0.0, [], itertools.count()
        self._random = random.Random(f"threads {seed}")

    def time(self):
        return self._now

    def get_debug(self):
        return False

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(call := _Call(callback, arguments, context))
        return call

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self._now + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        call = _Call(callback, arguments, context)
        heapq.heappush(self._timers, (when, next(self._order), call))
        return call

    def _run_once(self):
        ready, timers = self._ready, self._timers
        while not ready:
            if not timers:
                raise RuntimeError("the simulation is deadlocked")
            when, _, call = heapq.heappop(timers)
            if call.callback:
                self._now = max(self._now, when)
                ready.append(call)
        while timers and timers[0][0] <= self._now:
            ready.append(heapq.heappop(timers)[2])
        for _ in range(len(ready)):
            if not (call := ready.popleft()).callback:
                continue
            if (process := call.context.get(PROCESS)) and process.frozen:
                process.parked.append(call)
            else:
                call.context.run(call.callback, *call.arguments)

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
