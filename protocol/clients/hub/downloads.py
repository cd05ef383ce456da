"""Reads one file of one commit. The library's own download has no size limit, and keeps a cache."""

import io
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import httpx2
from blake3 import blake3
from huggingface_hub import get_session
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils._http import hf_raise_for_status

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.progress import Progress
from protocol.clients.hub.attempts import stop_if_abandoned

SEGMENT_BYTES = 2**33
"""The Hub gives no more than 50 GB in answer to one request."""
_PARTIAL_SUFFIX = ".partial"


def read(url: str, headers: Mapping[str, str], limit: int) -> bytes:
    content = io.BytesIO()
    _fetch(url, headers, content, 0, limit)
    return content.getvalue()


def read_range(url: str, headers: Mapping[str, str], span: range) -> bytes:
    content = io.BytesIO()
    with _get(url, headers, f"{span.start}-{span.stop - 1}") as response:
        hf_raise_for_status(response)
        if _span_start(response) != span.start:
            raise UnavailableError("it did not give the range that was asked for")
        for piece in response.iter_raw():
            _check_size(content.tell() + len(piece), len(span))
            content.write(piece)
    if content.tell() < len(span):
        raise InvalidError("a file on the Hub ends too soon")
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
    """The partial file on disk does not match the start of this file."""


def _fetch(url: str, headers: Mapping[str, str], out: BinaryIO, start: int, limit: int) -> None:
    progress, size = None, start + 1
    while start < size:
        last = start + SEGMENT_BYTES - 1 if limit > SEGMENT_BYTES else ""
        with _get(url, headers, f"{start}-{last}" if start or last else None) as response:
            is_partial = response.status_code in (206, 416)
            if is_partial and _span_start(response) != start:
                raise _MisfitError("the partial download did not fit, and was dropped")
            hf_raise_for_status(response)
            if not response.is_success:
                raise UnavailableError(f"it answered {response.status_code}")
            if is_partial:
                size = int(response.headers["Content-Range"].rpartition("/")[2])
            else:
                start, size = 0, int(response.headers.get("Content-Length", 0))
            _check_size(size, limit)
            name = url.rpartition("/")[2]
            progress = progress or Progress(f"downloading {name}", size or limit, done=start)
            out.seek(start)
            for piece in response.iter_raw():
                stop_if_abandoned()
                _check_size(out.tell() + len(piece), limit)
                progress.add(out.write(piece))
        if out.tell() == start < size:
            raise UnavailableError("it gave no bytes")
        start = out.tell()
    out.flush()


def _get(
    url: str, headers: Mapping[str, str], span: str | None
) -> AbstractContextManager[httpx2.Response]:
    wanted = {**headers, "Accept-Encoding": "identity"}
    if span:
        wanted["Range"] = f"bytes={span}"
    return get_session().stream("GET", url, headers=wanted)


def _span_start(response: httpx2.Response) -> int | None:
    match = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
    return int(match[1]) if match else None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InvalidError(f"a file on the Hub is over its limit of {limit:,} bytes")
