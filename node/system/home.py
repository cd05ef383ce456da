"""The home folder. docs/formats.md lists what is in it."""

import logging
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from protocol.base.errors import OperatorError
from protocol.base.files import replacing

log = logging.getLogger(__name__)

_PRIVATE = ("host", "memberships", "nodes", "throwaway-wallets", "running", "cache")
"""The folders with keys, or with a private run's data and weights."""
_FOLDERS = (*_PRIVATE, "devnet", "logs", "model", "lost+found")
_FILES = ("private.json", "devnet.json", "host.lock", "devnet.lock")


class TakenError(OperatorError):
    """Another process holds the lock."""


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def open(cls, path: Path) -> "Home":
        """Only this user can read what we keep in it, even if the folder was there before."""
        root = path.expanduser().absolute()
        try:
            root.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise OperatorError(
                f"cannot use {root} as the home folder ({error.strerror}); choose another --home"
            ) from None
        try:
            _keep_private(root)
        except OSError as error:  # a read-only mount, or a file system without permissions
            log.warning("cannot close %s to other users: %s", error.filename, error.strerror)
        return cls(root)

    @property
    def devnet(self) -> Path:
        return self.root / "devnet"

    @property
    def devnet_file(self) -> Path:
        return self.root / "devnet.json"

    @property
    def host(self) -> Path:
        return self.root / "host"

    @property
    def memberships(self) -> Path:
        return self.root / "memberships"

    @property
    def private_file(self) -> Path:
        """Names the membership that a command uses if it is given no run."""
        return self.root / "private.json"

    @property
    def throwaways(self) -> Path:
        return self.root / "throwaway-wallets"

    @property
    def running(self) -> Path:
        return self.root / "running"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    def node(self, hotkey: str) -> Path:
        return self.root / "nodes" / hotkey

    def state(self, hotkey: str, run: str) -> Path:
        return self.node(hotkey) / run[:16]

    def states(self, run: str) -> list[Path]:
        """The state folders of every hotkey in this home for that run."""
        return sorted(self.root.glob(f"nodes/*/{run[:16]}"))


def _keep_private(root: Path) -> None:
    """Makes the home readable by its user alone.

    A shared folder, such as /tmp or /workspace, keeps its mode. There only our own files and
    folders are restricted, and the folders before anything is written to them.
    """
    mode = root.stat().st_mode
    if not mode & 0o077:
        return
    folders = {each.name for each in root.iterdir() if each.is_dir()}
    if not mode & stat.S_ISVTX and folders.issubset(_FOLDERS):
        with suppress(PermissionError):  # it is another user's, as a mounted volume may be
            _close(root)
            return
    for name in _PRIVATE:
        (root / name).mkdir(exist_ok=True, mode=0o700)
    for name in (*_PRIVATE, "devnet", *_FILES):
        with suppress(FileNotFoundError):
            _close(root / name)


def _close(path: Path) -> None:
    path.chmod(stat.S_IMODE(path.stat().st_mode) & ~0o077)


def write_secret(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.touch(mode=0o600)
        draft.write_bytes(data)


@contextmanager
def exclusive(path: Path, if_taken: str) -> Iterator[None]:
    """Hold a lock that the system releases however the process ends."""
    from filelock import FileLock, Timeout  # too slow to import for `--help`

    try:
        held = FileLock(path, blocking=False, mode=0o600).acquire()
    except Timeout:
        raise TakenError(if_taken) from None
    with held:
        yield
