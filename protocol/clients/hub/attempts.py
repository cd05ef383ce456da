"""Makes a call to huggingface_hub one bounded attempt that can be awaited and abandoned.

Left alone the library blocks, has no timeouts, and sleeps through retries of its own.
"""

import asyncio
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import httpx2
from huggingface_hub import set_client_factory
from huggingface_hub.utils._http import hf_request_event_hook
from huggingface_hub.utils.tqdm import disable_progress_bars

from protocol.base.errors import UnavailableError
from protocol.clients.hub.failures import status_failure

T = TypeVar("T")

MAX_THREADS = 16
SLOW_PATIENCES = 4
"""Multiplies the timeout for requests on which the Hub works in silence. It allows itself 60 s for
a commit."""

_DEFAULT_PATIENCE = 30.0
_POLL_SECONDS = 0.05
_SLOW_ROUTES = re.compile(r"/(commit|super-squash)/[^/]+$")


@dataclass(frozen=True)
class _Attempt:
    patience: float
    abandoned: threading.Event


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


class Attempts:
    def __init__(self, patience: float) -> None:
        prepare_library()
        self._patience = patience
        self._threads = threading.BoundedSemaphore(MAX_THREADS)

    async def run(self, work: Callable[[], T], seconds: float | None) -> T:
        """Run in a daemon thread: an executor's threads would hold up the process's exit."""
        attempt = _Attempt(self._patience, threading.Event())
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()
        try:
            async with asyncio.timeout(self._patience):
                while not self._threads.acquire(blocking=False):
                    await asyncio.sleep(_POLL_SECONDS)
            threading.Thread(
                target=self._work, args=(work, attempt, outcome), name="hub", daemon=True
            ).start()
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(outcome)
        except TimeoutError:
            raise UnavailableError("it took too long") from None
        finally:
            attempt.abandoned.set()

    def _work(self, work: Callable[[], T], attempt: _Attempt, outcome: Future[T]) -> None:
        _attempt.set(attempt)
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001 - raised again in the awaiting task
            outcome.set_exception(error)
        finally:
            self._threads.release()


def stop_if_abandoned() -> None:
    """Call this before each write, so that a call whose caller has given up changes nothing
    more."""
    attempt = _attempt.get()
    if attempt is not None and attempt.abandoned.is_set():
        raise UnavailableError("it was cancelled")


@cache
def prepare_library() -> None:
    set_client_factory(
        lambda: _Client(
            event_hooks={"request": [hf_request_event_hook]}, follow_redirects=True, timeout=None
        )
    )
    disable_progress_bars()
    for name in ("huggingface_hub", "httpx2"):
        logging.getLogger(name).setLevel(logging.ERROR)


class _Client(httpx2.Client):
    """Within an attempt, raises our errors where the library would catch its own and retry."""

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        attempt = _attempt.get()
        if attempt is None:
            if not any(request.extensions.get("timeout", {}).values()):
                request.extensions["timeout"] = httpx2.Timeout(_DEFAULT_PATIENCE).as_dict()
            return super().send(request, **options)
        stop_if_abandoned()
        is_slow = request.method == "POST" and _SLOW_ROUTES.search(request.url.path)
        patience = attempt.patience * (SLOW_PATIENCES if is_slow else 1)
        request.extensions["timeout"] = httpx2.Timeout(patience).as_dict()
        try:
            response = super().send(request, **options)
        except httpx2.TransportError as error:
            raise UnavailableError(f"no answer came ({type(error).__name__})") from None
        if response.is_server_error or response.status_code in (408, 429):
            response.close()
            raise status_failure(response)
        return response
