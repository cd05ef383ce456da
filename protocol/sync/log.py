"""The global weights between two seals, and the records that led to them.

The state lives in memory. It is hashed and stored only at a record that closes a round, and a seal
then names those pieces. After a crash, or on another branch of records, a peer starts again from
the last seal's.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median_low
from typing import Any, NamedTuple, Protocol

from protocol.base.errors import disk_trouble
from protocol.base.signing import digest_of
from protocol.base.tasks import Signal
from protocol.messages import Seal, Signed, mark_of
from protocol.messages.parts import read_result
from protocol.messages.records import Mark, Plan, Record, Roster
from protocol.run import Run
from protocol.state.global_state import GlobalState
from protocol.sync.sync import Progress, Reduced, Sync
from protocol.update.layout import Span
from protocol.update.outer_state import OuterState

log = logging.getLogger(__name__)

LEAST_KEPT_ROUNDS = 2
"""Sealed rounds whose results stay on disk whatever their size, for those who are catching up."""
CLOSINGS_A_ROUND = 3
"""The states that we store for one coordinator. It needs one, unless it restarts."""


class Outcome(NamedTuple):
    """One part of a sync that has a result."""

    part: int
    span: Span
    reducer: str
    digest: str
    members: frozenset[int]
    steps: int


@dataclass
class Entry:
    """A record that we have applied."""

    record: Signed[Record]
    block: int = 0
    """When we applied it."""
    roster: Roster | None = None
    """That of the sync that it ends."""
    fragment: int = 0
    outcomes: Sequence[Outcome] = ()
    blobs: Sequence[str] = ()
    """All that another peer needs to follow it."""
    pieces: tuple[str, ...] = ()
    """If it closes a round, the digests of the state after it."""

    @cached_property
    def mark(self) -> Mark:
        return Mark.of(self.record)

    def merged(self, hotkey: str) -> list[Span]:
        """Where that member's contribution went in."""
        place = self.roster.places.get(hotkey) if self.roster else None
        return [each.span for each in self.outcomes if place in each.members]

    def members(self) -> list[str]:
        """Those that went into at least half of the results."""
        moved = [each for each in self.outcomes if each.members]
        counts = Counter[int]()
        for members, results in Counter(each.members for each in moved).items():
            counts.update(dict.fromkeys(members, results))
        seats = self.roster.seats if self.roster else ()
        return [seats[place].hotkey for place, count in counts.items() if 2 * count >= len(moved)]


@dataclass
class Tally:
    """What some records say of each member."""

    fragments: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """Those in which it was merged."""
    reducers: set[str] = field(default_factory=set)
    syncs: int = 0
    """Those that moved the weights."""

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "Tally":
        tally = cls()
        for entry in entries:
            for member in (members := entry.members()):
                tally.fragments[member].add(entry.fragment)
            tally.reducers.update(each.reducer for each in entry.outcomes)
            tally.syncs += bool(members)
        return tally


def usual_steps_of(results: Iterable[Reduced]) -> int:
    return median_low([each.result.steps for each in results if each.result.steps] or [0])


class Listener(Protocol):
    """Called on a worker thread, while nothing else changes the log. Each method calls `move` once,
    which changes the weights. So it can see them before and after, and keep others out between."""

    def on_load(self, mark: Mark, move: Callable[[], None]) -> None:
        """The weights jump to that record's."""

    def on_entry(
        self, entry: Entry, sent: Progress | None, merged: list[Span], move: Callable[[], None]
    ) -> None:
        """With what we sent in its sync, and where that went in."""


class Log:
    def __init__(self, run: Run, me: str, state: GlobalState) -> None:
        self.base: Signed[Seal] | None = None
        """None until the first catch-up, or once our disk has failed. Then no record applies."""
        self.era = 0
        self.entries: list[Entry] = []
        """Since the base, oldest first."""
        self.sealed: list[Sequence[Entry]] = []
        """Those of the last sealed rounds, as far back as we followed without a gap."""
        self.weights = OuterState(state.rule)
        """At the tip."""
        self.listener: Listener | None = None
        self.changed = Signal()
        self._run = run
        self._me = me
        self._state, self._store, self._rule = state, state.store, state.rule
        self._places: dict[str, int] = {}
        self._open_at_base: Sequence[Plan] = ()
        self._closings = Counter[str]()
        self._changing = asyncio.Lock()

    @property
    def start(self) -> Mark:
        return mark_of(self.base or self._run.genesis)

    @property
    def tip(self) -> Mark:
        return self.entries[-1].mark if self.entries else self.start

    @property
    def open(self) -> Sequence[Plan]:
        """None if we have loaded a seal, and not yet heard the record that it names."""
        return self.entries[-1].record.message.open if self.entries else self._open_at_base

    def open_after(self, digest: str) -> Sequence[Plan]:
        return entry.record.message.open if (entry := self.entry(digest)) else self._open_at_base

    def entry(self, digest: str) -> Entry | None:
        return self.entries[self._places[digest]] if digest in self._places else None

    def mark(self, digest: str) -> Mark | None:
        """Of a record that we could go on from."""
        if entry := self.entry(digest):
            return entry.mark
        return self.start if self.base and digest == self.start.digest else None

    def result(self, plan: str, part: int) -> str | None:
        """The digest of a result that we have applied."""
        entries = (entry for each in (self.entries, *self.sealed[-1:]) for entry in each)
        ends = (e for e in entries if (done := e.record.message.done) and done.id == plan)
        return next((e.digest for entry in ends for e in entry.outcomes if e.part == part), None)

    def up_to(self, digest: str) -> list[Entry]:
        return self.entries[: self._places.get(digest, -1) + 1]

    def entries_of(self, seal: Signed[Seal]) -> Sequence[Entry]:
        """The records of a sealed round; none unless we followed them."""
        digest = mark_of(seal).digest
        return next((each for each in self.sealed if each[-1].record.ref.digest == digest), ())

    async def append(
        self,
        record: Signed[Record],
        sync: Sync | None,
        results: Mapping[int, Reduced],
        rank: Mark,
        block: int,
    ) -> None:
        """Apply a record whose results have been checked.

        If it does not follow our tip, we go back to the one that it follows, provided that its
        branch, which reaches up to `rank`, is ahead of ours.
        """

        async def append() -> None:
            previous = record.message.previous
            if self.entry(record.ref.digest) or not self.mark(previous):
                return
            if previous != self.tip.digest:
                if rank.rank <= self.tip.rank:
                    return
                log.warning("the coordinator goes on from an earlier record, and so do we")
                await self._load(self.base, self.up_to(previous))
            entry = await asyncio.to_thread(self._apply, Entry(record, block), sync, results)
            self._set_entries([*self.entries, entry])
            self._store.changed.notify()

        await self._change(append)

    async def rebase(self, seal: Signed[Seal]) -> None:
        """On a seal whose pieces are in the store. We keep what we have applied beyond it."""

        async def rebase() -> None:
            closing = self.entry(mark_of(seal).digest)
            if closing and closing.pieces == seal.message.pieces and self.era == self._run.era:
                done = self.up_to(closing.record.ref.digest)
                self.base, self.sealed = seal, [*self.sealed, done]
                self._open_at_base = closing.record.message.open
                self._set_entries(self.entries[len(done) :])
            else:
                self._open_at_base = ()
                await self._load(seal, [])
                self.sealed = []

        await self._change(rebase)

    async def reopen(self, record: Signed[Record]) -> None:
        """Learn which syncs are open after the record that our seal names."""

        async def reopen() -> None:
            if self.base and record.ref.digest == self.start.digest:
                self._open_at_base = record.message.open
                self._set_entries([*self.entries])

        await self._change(reopen)

    async def cut_back(self, digest: str) -> None:
        """Undo the records after that one."""

        async def cut_back() -> None:
            if self.mark(digest):
                await self._load(self.base, self.up_to(digest))

        await self._change(cut_back)

    async def sweep(self) -> None:
        """Remove every blob that neither we nor anybody else holds."""
        async with self._changing:
            limit, kept = self._state.result_bytes, self._run.spec.publish.keep_rounds
            del self.sealed[: -max(kept, LEAST_KEPT_ROUNDS)]
            while len(self.sealed) > LEAST_KEPT_ROUNDS and self._sealed_bytes() > limit:
                del self.sealed[0]
            entries = [entry for each in (*self.sealed, self.entries) for entry in each]
            closings = [entry.pieces for entry in self.entries if entry.pieces][-1:]
            held = [*(entry.blobs for entry in entries), *closings]
            self._store.hold("log", (digest for each in held for digest in each))
            self._store.sweep()
            self._closings.clear()

    def _sealed_bytes(self) -> int:
        digests = (digest for each in self.sealed for entry in each for digest in entry.blobs)
        return sum(self._store.length(digest) or 0 for digest in digests)

    async def _change(self, change: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """One at a time, and to its end: the thread of a cancelled change would work on."""

        async def in_turn() -> None:
            async with self._changing:
                await change()

        await asyncio.shield(in_turn())

    def _set_entries(self, entries: list[Entry]) -> None:
        self.entries = entries
        self._places = {entry.record.ref.digest: place for place, entry in enumerate(entries)}
        self.changed.notify()

    async def _load(self, seal: Signed[Seal] | None, entries: list[Entry]) -> None:
        """If a blob turns out to be rotten, we are left with no base, and must catch up."""
        assert seal

        def move() -> None:
            self.weights.load(lambda index: self._store.get(seal.message.pieces[index]))
            for each in (each for entry in entries for each in entry.outcomes if each.steps):
                self.weights.step(each.span, read_result(self._store.get(each.digest)).payload)

        def load() -> None:
            if self.listener:
                self.listener.on_load(entries[-1].mark if entries else mark_of(seal), move)
            else:
                move()

        era = self._run.era
        try:
            await asyncio.to_thread(load)
        except Exception:
            self.base, self.sealed, self._open_at_base = None, [], ()
            self._set_entries([])
            raise
        self.base, self.era = seal, era
        self._set_entries(entries)

    def _apply(self, entry: Entry, sync: Sync | None, results: Mapping[int, Reduced]) -> Entry:
        record, blobs = entry.record, [entry.record.blob]
        if sync:
            entry.roster, entry.fragment, entry.outcomes = (
                sync.roster,
                sync.fragment,
                [
                    Outcome(index, *sync.parts[index], result.digest, result.members, result.steps)
                    for index, (result, _) in results.items()
                ],
            )
            blobs += [sync.roster.blob, sync.listing(results).blob]
            blobs += [each.result.blob for each in results.values()]

        def move() -> None:
            for each in entry.outcomes:
                if each.members:
                    self.weights.step(each.span, results[each.part].result.payload)

        if self.listener:
            sent = sync.sent if sync else None
            self.listener.on_entry(entry, sent, entry.merged(self._me), move)
        else:
            move()
        entry.blobs = [digest_of(blob) for blob in blobs]
        with suppress(OSError):  # others serve them too, and a full disk is reported below
            for blob, digest in zip(blobs, entry.blobs, strict=True):
                self._store.put(blob, digest)
        if record.message.closes is not None:
            self._closings[record.message.hotkey] += 1
            keeps = self._closings[record.message.hotkey] <= CLOSINGS_A_ROUND
            entry.pieces = tuple(self._piece(span, keeps) for span in self._rule.layout.pieces)
        return entry

    def _piece(self, span: Span, keeps: bool) -> str:
        digest = digest_of(piece := self.weights.piece(span))
        try:
            if keeps:
                self._store.put(piece, digest)
        except OSError as error:
            log.error("could not store the round's state: %s", disk_trouble(error))
        return digest
