"""The records and sealed states that replays start from, kept for as long as they may be needed.

The log forgets a round soon after its seal, and a branch as soon as it is abandoned. A replay
starts a burn-in before the drawn steps, and its factors go back further still. That is a matter of
steps, not rounds. And the miners that harmed a round must be found on the branch that was undone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, takewhile
from statistics import median_low

import torch
from torch import Tensor

from protocol.messages import Seal, Signed, mark_of
from protocol.messages.parts import read_result
from protocol.state.blobs import BlobStore
from protocol.state.scratch import Scratch
from protocol.sync.log import Entry, Log
from protocol.training.linear_step import BURN_IN
from protocol.update.layout import Span
from protocol.update.outer_state import OuterState
from protocol.update.rule import UpdateRule


class Chain:
    """Records in a row. Place 0 is a sealed state, and place n follows the nth record after it."""

    def __init__(self, entries: Sequence[Entry], states: Mapping[int, Signed[Seal]]) -> None:
        self.entries, self.states = entries, states
        self.marks = [mark_of(states[0]), *(entry.mark for entry in entries)]
        self.places = {mark.digest: place for place, mark in enumerate(self.marks)}
        asked = (n if e.record.message.refresh else 0 for n, e in enumerate(entries, 1))
        self.last_refresh = list(accumulate(asked, max, initial=0))
        """For each place, that of the latest record which asked for new factors; or 0."""

    def entry(self, place: int) -> Entry:
        return self.entries[place - 1]

    def usual_steps(self, first: int, last: int | None = None) -> int:
        """In a send between those places."""
        steps = (each.steps for entry in self.entries[first:last] for each in entry.outcomes)
        return median_low([each for each in steps if each] or [0])

    def state_before(self, place: int) -> int:
        return max(each for each in self.states if each <= place)

    def blobs(self, first: int, last: int) -> list[str]:
        """All that the weights between those places are rebuilt from."""
        start = self.state_before(first)
        states = (seal for place, seal in self.states.items() if start <= place <= last)
        pieces = [digest for seal in states for digest in seal.message.pieces]
        return [*pieces, *(digest for each in self.entries[start:last] for digest in each.blobs)]


class PublicWeights:
    """Those at one place of a chain, rebuilt as every peer built them. They only move forward."""

    def __init__(
        self,
        rule: UpdateRule,
        chain: Chain,
        read: Callable[[str], bytes],
        scratch: Scratch,
        before: int,
    ) -> None:
        self.place = chain.state_before(before)
        self._chain, self._read, self._scratch = chain, read, scratch
        self._state = OuterState(rule, scratch.empty)
        pieces = chain.states[self.place].message.pieces
        self._state.load(lambda index: read(pieces[index]))

    def stretches(self, span: Span) -> Iterator[tuple[Span, Tensor]]:
        return self._state.stretches(span)

    def copy(self, span: Span) -> Tensor:
        values = self._scratch.empty(span.size)
        for each, public in self.stretches(span):
            values[each.within(span).slice] = public
        return values

    def less(self, values: Tensor, span: Span) -> Tensor:
        """In the place of those values."""
        for each, public in self.stretches(span):
            torch.sub(public, own := values[each.within(span).slice], out=own)
        return values

    def step(self) -> None:
        self.place += 1
        for each in self._chain.entry(self.place).outcomes:
            if each.members:
                self._state.step(each.span, read_result(self._read(each.digest)).payload)


class Past:
    def __init__(self, log: Log, store: BlobStore, fragments: int) -> None:
        self._log, self._store = log, store
        self._burn_in = BURN_IN * fragments
        """As records count steps: once for each fragment."""
        self._entries: dict[str, Entry] = {}
        self._states: dict[str, Signed[Seal]] = {}
        """By the digest of the record that they follow."""
        self._branch: Sequence[Entry] = ()
        self._undone: Sequence[Entry] = ()

    async def run(self) -> None:
        while True:
            self.note()
            seen = self._log.entries
            await self._log.changed.wait_for(lambda: self._log.entries is not seen)  # noqa: B023

    def note(self) -> None:
        log = self._log
        if log.base is None:
            return
        first = self._branch[0].record if self._branch else None
        if first and first.message.previous == log.start.digest and not log.entry(first.ref.digest):
            self._undone = self._branch
        self._branch = log.entries
        if log.start.digest not in self._states:
            self._states[log.start.digest] = log.base
            self._store.hold(("state", log.start.digest), log.base.message.pieces)
        for entries in (log.entries, *log.sealed[-1:]):
            for entry in takewhile(
                lambda e: e.record.ref.digest not in self._entries, entries[::-1]
            ):
                self._entries[entry.record.ref.digest] = entry
                self._store.hold(("entry", entry.record.ref.digest), entry.blobs)

    def take_undone(self) -> Sequence[Entry]:
        """The records that the run has gone back on, all the way to its last seal, if it has."""
        self.note()
        undone, self._undone = self._undone, ()
        return undone

    def chain(self, tip: str) -> Chain | None:
        """Up to that record, from the oldest state that leads to it without a gap."""
        self.note()
        digests = [tip]
        while entry := self._entries.get(digests[-1]):
            digests.append(entry.record.message.previous)
        while digests and digests[-1] not in self._states:
            digests.pop()
        digests.reverse()
        states = {n: self._states[each] for n, each in enumerate(digests) if each in self._states}
        return Chain([self._entries[each] for each in digests[1:]], states) if states else None

    def horizon(self, chain: Chain, steps: int) -> int | None:
        """The latest state that is early enough to replay all work after so many of the records'
        steps; None if we have not followed for long enough.

        Factors start afresh at the first refresh after a state. From there on we need a burn-in,
        and as much again for slower miners.
        """
        early = (n for n, mark in enumerate(chain.marks) if mark.steps <= steps - 2 * self._burn_in)
        if refresh := chain.last_refresh[max(early, default=0)]:
            return chain.state_before(refresh - 1)
        return 0 if chain.states[0].message.previous is None else None

    def forget(self, chain: Chain, steps: int) -> None:
        """All but that chain from its `horizon` on, and states within a burn-in of another."""
        start = last = self.horizon(chain, steps) or 0
        kept = {start, max(chain.states)}
        for place in sorted(chain.states):
            if chain.marks[place].steps >= chain.marks[last].steps + self._burn_in:
                kept.add(last := place)
        for digest in [each for each in self._states if chain.places.get(each) not in kept]:
            del self._states[digest]
            self._store.release(("state", digest))
        for digest in [each for each in self._entries if chain.places.get(each, 0) <= start]:
            del self._entries[digest]
            self._store.release(("entry", digest))
