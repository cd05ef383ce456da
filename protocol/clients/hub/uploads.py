"""Sending large files' contents, ahead of the commit that names them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, constants
from huggingface_hub._commit_api import _fetch_upload_modes
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils._headers import build_hf_headers

from protocol.clients.hub import xet

_LARGE_BYTES = 128 << 10
_REMEMBERED_FILES = 1024

_Version = tuple[str, str, Path, int, int]
"""A repo, a path in it, and a file on our disk with its time and size."""


class Uploads:
    """Remembers what has been sent, so that a commit that lost a race is repeated at once."""

    def __init__(self, api: HfApi, patience: float, *, with_xet: bool) -> None:
        self._api = api
        self._patience = patience
        self._with_xet = with_xet
        self._sent: dict[_Version, CommitOperationAdd] = {}

    def send(self, repo: str, files: Mapping[str, bytes | Path]) -> list[CommitOperationAdd]:
        # The library does not fall back from Xet, and this is its one switch.
        constants.HF_HUB_DISABLE_XET = not self._with_xet
        versions = _versions(repo, files)
        additions = {
            path: (path in versions and self._sent.get(versions[path]))
            or CommitOperationAdd(path, content)
            for path, content in files.items()
        }
        unsent = [each for each in additions.values() if not each._is_uploaded]
        if self._with_xet:
            self._send_to_xet(repo, unsent)
        else:
            # One at a time: for several it starts a pool, whose threads hold up the process's exit.
            for addition in unsent:
                if addition.upload_info.size >= _LARGE_BYTES:
                    self._api.preupload_lfs_files(repo, [addition], free_memory=False)
        sent = {
            versions[path]: additions[path] for path in versions if additions[path]._is_uploaded
        }
        self._sent = dict([*self._sent.items(), *sent.items()][-_REMEMBERED_FILES:])
        return list(additions.values())

    @contextmanager
    def for_commit(
        self, repo: str, files: Mapping[str, bytes | Path]
    ) -> Iterator[list[CommitOperationAdd]]:
        """After any outcome but a conflict the files are forgotten: the Hub may have lost them."""
        additions, versions, is_conflict = self.send(repo, files), _versions(repo, files), False
        try:
            yield additions
        except HfHubHTTPError as error:
            is_conflict = error.response.status_code == 412
            raise
        finally:
            for version in () if is_conflict else versions.values():
                self._sent.pop(version, None)

    def _send_to_xet(self, repo: str, additions: list[CommitOperationAdd]) -> None:
        endpoint, headers = self._api.endpoint, build_hf_headers(token=self._api.token)
        _fetch_upload_modes(additions, "model", repo, headers, "main", endpoint)
        if large := [each for each in additions if each._upload_mode == "lfs"]:
            token_url = f"{endpoint}/api/models/{repo}/xet-write-token/main"
            xet.upload(token_url, headers, large, self._patience)
        for addition in large:
            addition._is_uploaded = True


def _versions(repo: str, files: Mapping[str, bytes | Path]) -> dict[str, _Version]:
    return {
        path: (repo, path, file, file.stat().st_mtime_ns, file.stat().st_size)
        for path, file in files.items()
        if isinstance(file, Path)
    }
