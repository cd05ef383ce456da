"""How a host knows that its files are not the newest, as after a restore from a backup.

Such a host would admit those who have since been revoked, take used invitations again, and seal
rounds that its members hold other seals of. So it serves nobody until `node restore` has run. It
has two ways to tell.

The host notes the times of an empty `stamp` file, and so knows a copy of its folder before anybody
has called.

A snapshot of the disk keeps those times. So every answer carries a mark, which says how far the
host had come, and which a member shows with its next request. Only the host can sign a mark, so no
member can stop a host that is current.
"""

import asyncio
import hmac
import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NoReturn

from pydantic import BaseModel

from node.host import storage
from node.host.identity import Identity
from node.host.stamp import Stamp
from node.system.home import Home
from protocol.base.errors import OperatorError, UnavailableError, disk_trouble
from protocol.base.files import write_atomically

log = logging.getLogger(__name__)

KEPT_STARTS = 1024
_RESTORE = "run `node restore`, which goes on safely from what this home holds"


class Position(BaseModel, frozen=True):
    block: int
    changes: int
    """To the list of members."""

    def is_beyond(self, other: "Position") -> bool:
        return self.block > other.block or self.changes > other.changes


class _Record(BaseModel):
    version: Literal[1] = 1
    starts: dict[str, Position] = {}
    """Where each start of the host began, by a random name. The oldest is first."""
    last: Position = Position(block=0, changes=0)
    """At the last start or stop."""
    stamp: Stamp | None = None
    behind: int | None = None
    """Once we know that the run went on without this home: a block that it reached."""


def timeline_path(home: Home) -> Path:
    return home.host / "timeline.json"


class Timeline:
    def __init__(self, home: Home, identity: Identity, position: Callable[[], Position]) -> None:
        self._home = home
        self._path = timeline_path(home)
        self._identity = identity
        self._key = identity.derive("marks")
        self._position = position
        self._record = storage.load(_Record, self._path) or _Record()
        self._start: str | None = None
        self._outdated = asyncio.Event()

    @property
    def known_block(self) -> int:
        """The highest block that the run is known to have reached."""
        return max(self._record.last.block, self._record.behind or 0)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Raises if the home is a copy, or is known to be behind the run."""
        self._check_not_behind()
        if self._is_copy():
            raise OperatorError(
                f"{self._home.host} is a copy, and the run may have gone on since it was made; "
                f"{_RESTORE}. If no host has run since, as after a move, run "
                "`node restore --moved`"
            )
        self._start = self._note_start()
        try:
            yield
        finally:
            self._start = None
            with suppress(OSError):  # the last stamp stays valid
                self._save()

    def mark(self) -> str | None:
        """None until the run is launched, since a launch that fails begins anew."""
        if self._start is None or self._identity.repo is None:
            return None
        now = self._position()
        text = f"{self._start}.{now.block}.{now.changes}"
        return f"{text}.{self._sign(text)}"

    def check(self, mark: str) -> None:
        """Take in the mark that a caller shows, and raise if we must serve nobody."""
        text, _, signature = mark.rpartition(".")
        if self._start and mark.isascii() and hmac.compare_digest(signature, self._sign(text)):
            start, block, changes = text.split(".")
            if self._is_news(start, Position(block=int(block), changes=int(changes))):
                self._outdated.set()
                try:
                    self.note_behind(int(block))
                except OSError as error:
                    log.error("%s", disk_trouble(error))
        if self._outdated.is_set():
            raise UnavailableError("it was restored from a backup, and waits for `node restore`")

    async def watch(self) -> NoReturn:
        await self._outdated.wait()
        raise self._behind_error()

    def note_behind(self, block: int) -> None:
        self._record.behind = max(self.known_block, block)
        storage.save(self._record, self._path)

    def note_moved(self) -> None:
        self._check_not_behind()
        self._save()

    def begin_again(self) -> None:
        """Forgets earlier starts, once a restore has moved the run past all of their marks."""
        self._record = _Record()
        self._note_start()

    def _is_news(self, start: str, shown: Position) -> bool:
        names, positions = [*self._record.starts], [*self._record.starts.values()]
        if start not in names:
            is_forgotten = len(names) == KEPT_STARTS and not shown.is_beyond(positions[0])
            return shown.block >= positions[0].block and not is_forgotten
        ends = [*positions[1:], self._position()]
        return shown.is_beyond(ends[names.index(start)])

    def _check_not_behind(self) -> None:
        if self._record.behind is not None or self._record.last.is_beyond(self._position()):
            raise self._behind_error()

    def _behind_error(self) -> OperatorError:
        return OperatorError(
            f"the run has gone on since the files in {self._home.host} were saved; put back a "
            f"newer copy if you have one, or {_RESTORE}"
        )

    def _is_copy(self) -> bool:
        return self._record.stamp is not None and not self._record.stamp.is_in(self._home.host)

    def _note_start(self) -> str:
        name = secrets.token_hex(8)
        starts = [*self._record.starts.items(), (name, self._position())]
        self._record.starts = dict(starts[-KEPT_STARTS:])
        self._save()
        return name

    def _save(self) -> None:
        """Writes a new stamp file each time, since a restore may skip files that have not
        changed."""
        write_atomically(stamp := self._home.host / f"{secrets.token_hex(8)}.stamp", b"")
        self._record.last = self._position()
        self._record.stamp = Stamp.of(stamp)
        storage.save(self._record, self._path)
        for old in {*self._home.host.glob("*.stamp")} - {stamp}:
            old.unlink()

    def _sign(self, text: str) -> str:
        return hmac.new(self._key, text.encode(), "sha256").hexdigest()
