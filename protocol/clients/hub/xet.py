"""Sends large files to Xet, the storage behind the real Hub.

huggingface_hub's own call blocks in native code until the end, beyond the reach of our timeout and
cancellation, and says nothing. So we drive `hf_xet` ourselves, and watch it.
"""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import hf_xet
from huggingface_hub import CommitOperationAdd, get_session
from huggingface_hub.utils._http import hf_raise_for_status
from huggingface_hub.utils._xet import xet_headers_without_auth

from protocol.base.errors import UnavailableError
from protocol.base.progress import Progress
from protocol.clients.hub.attempts import stop_if_abandoned

_POLL_SECONDS = 0.05


def upload(
    token_url: str,
    headers: Mapping[str, str],
    additions: Sequence[CommitOperationAdd],
    patience: float,
) -> None:
    """Gives up after `patience` seconds without progress. Xet skips the chunks that it has from
    an earlier try, and so resumes."""
    # We ask for the first token ourselves, so that a refusal is one of our errors.
    response = get_session().get(token_url, headers=dict(headers))
    hf_raise_for_status(response)
    grant = response.json()
    session = hf_xet.XetSession(config=hf_xet.XetConfig().with_config("telemetry.enabled", False))
    try:
        transfer = session.new_upload_commit(
            endpoint=grant["casUrl"],
            token=grant["accessToken"],
            token_expiry_unix_secs=grant["exp"],
            token_refresh_url=token_url,
            token_refresh_headers=dict(headers),
            custom_headers=xet_headers_without_auth(dict(headers)),
        )
        done: Future[None] = Future()
        threading.Thread(
            target=_send, args=(transfer, additions, done), name="xet", daemon=True
        ).start()
        _watch(transfer, done, sum(each.upload_info.size for each in additions), patience)
    finally:
        session.sigint_abort()


def _send(transfer: Any, additions: Sequence[CommitOperationAdd], done: Future[None]) -> None:
    try:
        handles = [
            transfer.start_upload_bytes(content, sha256=hf_xet.COMPUTE_SHA256)
            if isinstance(content := each.path_or_fileobj, bytes)
            else transfer.start_upload_file(str(content), sha256=hf_xet.COMPUTE_SHA256)
            for each in additions
        ]
        transfer.wait_to_finish()
        for addition, handle in zip(additions, handles, strict=True):
            addition.upload_info.sha256 = bytes.fromhex(handle.result().xet_info.sha256)
        done.set_result(None)
    except BaseException as error:  # noqa: BLE001 - an abort arrives as KeyboardInterrupt
        done.set_exception(error if isinstance(error, Exception) else UnavailableError("aborted"))


def _watch(transfer: Any, done: Future[None], size: int, patience: float) -> None:
    progress, seen, moved_at = Progress("uploading to the Hub", size), None, time.monotonic()
    while not wait([done], _POLL_SECONDS).done:
        stop_if_abandoned()
        report = transfer.progress()
        progress.reach(report.total_bytes_completed)
        now = report.total_bytes_completed, report.total_transfer_bytes_completed
        if now != seen:
            seen, moved_at = now, time.monotonic()
        elif time.monotonic() > moved_at + patience:
            raise UnavailableError(f"the upload made no progress for {patience:g} s")
    done.result()
    progress.reach(size)
