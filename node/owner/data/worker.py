"""A child process in which a tokenizer and its chat template run, within limits.

Both come from a model's repo. The sandbox keeps a template from the machine, but not from looping
or filling memory, and a tokenizer's pattern can backtrack in native code, which no thread can
interrupt. So they run in a fork, which costs no imports, and whose limits the kernel enforces.
The limit is on CPU time, so a busy or suspended machine does not reach it.
"""

import gc
import os
import pickle
import resource
import signal
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Concatenate, Generic, NoReturn, ParamSpec, TypeVar, cast

import psutil

from protocol.base.errors import OperatorError

S = TypeVar("S")
R = TypeVar("R")
P = ParamSpec("P")

SECONDS = 5.0
MEMORY = 2**30
"""For each call. A chat of 4,096 tokens takes some milliseconds and megabytes."""
SECONDS_A_CHARACTER = 10 / 2**20
MEMORY_A_CHARACTER = 2**10
"""On top. A tokenizer takes about 1 s a million characters, and 200 bytes for each token."""

_inherited_memory = 0


class LimitError(OperatorError):
    """The tokenizer or its template is at fault, so the next record would fare no better."""

    def at(self, place: str) -> OperatorError:
        return OperatorError(f"{place}: {self}")


def seconds_for(characters: int) -> float:
    return SECONDS + SECONDS_A_CHARACTER * characters


def allow(characters: int, more_seconds: float = 0) -> None:
    """From within a call: starts its limits anew, for work on so long a text."""
    signal.setitimer(signal.ITIMER_PROF, seconds_for(characters) + more_seconds)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    soft = _inherited_memory + MEMORY + MEMORY_A_CHARACTER * characters
    with suppress(ValueError):  # The user's own limit is lower, or macOS takes none.
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


class Worker(Generic[S]):
    def __init__(self, subject: S, name: str, cure: str) -> None:
        """The child gets `subject` as it is at the first call. `name` is for errors."""
        self._subject, self._name, self._cure = subject, name, cure
        self._pipe: Connection | None = None

    def call(
        self, function: Callable[Concatenate[S, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """What `function(subject, ...)` returns or raises there. All but the subject is pickled."""
        return self.begin(function, *args, **kwargs)()

    def begin(
        self, function: Callable[Concatenate[S, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], R]:
        """A `call` that goes on meanwhile. Call what it returns for the answer, before the next."""
        request = pickle.dumps((function, args, kwargs))
        pipe = self._pipe or self._start()
        try:
            pipe.send_bytes(request)
        except ConnectionError:
            pass  # Waiting for the answer tells why it has gone.
        except BaseException:
            self._stop()
            raise
        return lambda: cast(R, self._wait(pipe))

    def _wait(self, pipe: Connection) -> object:
        try:
            result = pipe.recv()
        except (EOFError, ConnectionError):
            is_slow = self._stop() == -signal.SIGPROF
            result = TimeoutError() if is_slow else MemoryError()
        except BaseException:  # An interrupt, after which the answer would go to the next call.
            self._stop()
            raise
        if isinstance(result, TimeoutError):
            cause = f"ran past its limit of time ({SECONDS:g} s, and more for a long text)"
        elif isinstance(result, MemoryError):
            cause = f"ran out of memory (its limit is {MEMORY >> 30} GiB, and more for a long text)"
        elif isinstance(result, LimitError):
            cause = str(result)
        elif isinstance(result, BaseException):
            try:
                raise result
            finally:
                del result  # Its traceback would hold this frame, and so keep the child alive.
        else:
            return result
        raise LimitError(f"{self._name} {cause}; {self._cure}")

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        if not (child := os.fork()):
            _serve(theirs, self._subject)
        theirs.close()
        self._pipe, self._end = ours, weakref.finalize(self, _end, child, os.getpid())
        return ours

    def _stop(self) -> int | None:
        self._pipe = None
        return self._end()


def _end(child: int, parent: int) -> int | None:
    if os.getpid() != parent:
        return None
    os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _serve(pipe: Connection, subject: object) -> NoReturn:
    """Answers calls in the child process until the parent is gone."""
    try:
        _detach(pipe.fileno())
        while True:
            request = pipe.recv_bytes()
            allow(0)
            pipe.send_bytes(pickle.dumps(_answer(request, subject)))
            signal.setitimer(signal.ITIMER_PROF, 0)
    finally:
        os._exit(0)


def _detach(pipe: int) -> None:
    """Lets go of the parent's locks, sockets, terminal and signal handlers."""
    global _inherited_memory
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1, 2} - {pipe}:
        os.dup2(nowhere, descriptor)
    os.closerange(3, pipe)
    os.closerange(max(pipe + 1, 3), os.sysconf("SC_OPEN_MAX"))
    memory = psutil.Process().memory_info()
    _inherited_memory = getattr(memory, "data", memory.vms)


def _answer(request: bytes, subject: object) -> object:
    try:
        function, args, kwargs = pickle.loads(request)
        return function(subject, *args, **kwargs)
    except BaseException as error:  # noqa: BLE001 - The parent raises it.
        # `tokenizers` raises a bare Exception, and panics when a pattern has backtracked too far.
        if type(error) is Exception or not isinstance(error, Exception):
            return LimitError(f"gave up ({' '.join(str(error).split())[:200]})")
        error.add_note(traceback.format_exc())
        return error
