"""Reads one file of one commit. The library's own download has no size limit, and keeps a cache."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3
from huggingface_hub import get_session
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils._http import hf_raise_for_status

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.progress import Progress
from protocol.clients.hub.attempts import stop_if_abandoned

_PARTIAL_SUFFIX = ".partial"


def read(url: str, headers: Mapping[str, str], limit: int) -> bytes:
    content = io.BytesIO()
    _fetch(url, headers, content, 0, limit)
    return content.getvalue()


def download(url: str, headers: Mapping[str, str], to: Path, limit: int) -> None:
    """Keeps one partial file beside `to`, from which the same URL resumes."""
    to.parent.mkdir(parents=True, exist_ok=True)
    partial = to.with_name(f".{to.name}.{blake3(url.encode()).hexdigest(8)}{_PARTIAL_SUFFIX}")
    for other in to.parent.glob(f".*{_PARTIAL_SUFFIX}"):
        if other != partial and other.name.rsplit(".", 2)[0] == f".{to.name}":
            other.unlink(missing_ok=True)
    partial.touch()
    try:
        # Never appended to: an abandoned attempt that is still writing puts the same bytes in the
        # same places. One byte is asked for again, so that a finished partial has a valid range.
        with partial.open("r+b") as file:
            _fetch(url, headers, file, max(partial.stat().st_size - 1, 0), limit)
            file.truncate()
            os.fsync(file.fileno())
    except (InvalidError, _MisfitError, RemoteEntryNotFoundError):
        partial.unlink(missing_ok=True)
        raise
    stop_if_abandoned()
    partial.replace(to)


class _MisfitError(UnavailableError):
    """What we hold is not the start of this file."""


def _fetch(url: str, headers: Mapping[str, str], out: BinaryIO, start: int, limit: int) -> None:
    wanted = {**headers, "Accept-Encoding": "identity"}
    if start:
        wanted["Range"] = f"bytes={start}-"
    with get_session().stream("GET", url, headers=wanted) as response:
        resumed = response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
        if response.status_code in (206, 416) and not resumed:
            raise _MisfitError("the partial download did not fit, and was dropped")
        hf_raise_for_status(response)
        if not response.is_success:
            raise UnavailableError(f"it answered {response.status_code}")
        position = start if resumed else 0
        size = position + int(response.headers.get("Content-Length", 0))
        _check_size(size, limit)
        progress = Progress(f"downloading {url.rpartition('/')[2]}", size or limit, done=position)
        out.seek(position)
        for piece in response.iter_raw():
            stop_if_abandoned()
            _check_size(out.tell() + len(piece), limit)
            progress.add(out.write(piece))
    out.flush()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InvalidError(f"a file on the Hub is over its limit of {limit:,} bytes")
