"""The home folder. docs/formats.md lists what is in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from protocol.base.errors import OperatorError


class TakenError(OperatorError):
    """Another process holds the lock."""


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def open(cls, path: Path) -> "Home":
        root = path.expanduser().absolute()
        try:
            root.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise OperatorError(
                f"cannot use {root} as the home folder ({error.strerror}); choose another --home"
            ) from None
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


@contextmanager
def exclusive(path: Path, if_taken: str) -> Iterator[None]:
    """Hold a lock that the system releases however the process ends."""
    from filelock import FileLock, Timeout  # too slow to import for `--help`

    try:
        held = FileLock(path, blocking=False).acquire()
    except Timeout:
        raise TakenError(if_taken) from None
    with held:
        yield
