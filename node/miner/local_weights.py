"""A miner's side of a sync: cutting its progress, and moving its weights by the results.

A fragment's progress is the public weights less our own. When a sync moves the public weights, ours
move by as much, and whatever of our progress was merged leaves them. So they always differ from the
public ones by exactly the work that nobody else has yet.

We hold no copy of the public weights. The log moves them under our lock, and we note by how much.
A cut lies on the host, and becomes its fragment's shift once it is merged. So while syncs keep
their pace, two fragments are all that we need.

Three threads meet here. The event loop asks for progress, the log's worker brings results, and only
the training thread touches the trainer, in `tend`, between two steps. None waits for another's
step or transfer.
"""

import asyncio
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from node.miner.inner_loop import InnerLoop, LocalWork
from protocol.base.tasks import Signal
from protocol.messages import trace
from protocol.messages.records import Mark
from protocol.run import Run
from protocol.state.scratch import Scratch
from protocol.sync.log import Entry, Log
from protocol.sync.sync import Progress
from protocol.training.steps import swap_weights
from protocol.update.layout import Layout, Span

log = logging.getLogger(__name__)

LEAST_SYNC_SECONDS = 0.1
"""Between two cuts. However small the model, a sync's calls and signatures take the interpreter
from training for about a tenth of that."""


@dataclass
class _Fragment:
    span: Span
    merged_at: int = 0
    """Our count of steps at its last cut that was merged."""
    ready: Progress | None = None
    """A cut stays good however the public weights move, until some of it is merged."""
    lent: Progress | None = None
    """The cut that an open sync has."""
    copied: Tensor | None = None
    """The values of `ready`, while they are still our weights. Training waits only for that copy,
    and a worker takes it from the public weights before it is sent, or they move."""
    is_wanted: bool = False
    shift: Tensor | None = None
    """How far our weights have yet to move."""
    causes: list[tuple[str, int | None]] = field(default_factory=list)
    """The records in that shift, each with the cut that it merged."""


@dataclass(frozen=True)
class Measurement:
    """A refresh of the linear step's factors that is due."""

    record: Mark
    weights: Tensor
    fresh: bool
    block: int = 0
    rows: Tensor | None = None


class LocalWeights:
    def __init__(
        self,
        run: Run,
        layout: Layout,
        log: Log,
        scratch: Scratch,
        work: LocalWork,
        block_seconds: float,
    ) -> None:
        self.is_detached = False
        """While set, the trainer is left alone."""
        self.merged_in = 0
        """The number of the last record that merged work of ours."""
        self.measurement: Measurement | None = None
        self.changed = Signal()
        self._run, spec = run, run.spec
        self._layout = layout
        self._log, self._scratch = log, scratch
        self._work = work
        self._steps_per_sync = spec.update.steps_per_sync
        self._has_factors = spec.inner.optimizer == "kron" and isinstance(work, InnerLoop)
        self._patience = spec.deadlines.collect * block_seconds / 2
        self._fragments = [_Fragment(span) for span in layout.fragments]
        self._record: Mark | None = None
        self._era: int | None = None
        self._must_reset = self._must_hurry = self._has_closed = False
        self._cut_at, self._cut_time = 0, -math.inf
        self._fresh_at: tuple[int, int] | None = None
        """Our steps and the records', when the factors last began afresh."""
        self._lock = threading.Lock()
        self._longest = max(span.size for span in layout.fragments)
        self._spare: Tensor | None = None
        """The last shift's memory, for the next cut. New pages would double a cut's time."""
        self._loop = asyncio.get_running_loop()

    # On the event loop

    @property
    def has_work(self) -> bool:
        return not self.is_detached and (self._work.is_stepping or self.has_unsent)

    @property
    def has_unsent(self) -> bool:
        return any(fragment.merged_at < self._work.steps for fragment in self._fragments)

    async def progress(self, fragment: int) -> Progress:
        """If our steps are so slow that reducers give up on us, or would, the next turn cuts every
        fragment, and each then goes out at once in its next sync."""
        ours, lent = self._fragments[fragment], None
        while lent is None:
            ours.lent = await self._wait_for_cut(ours)
            lent = await asyncio.to_thread(self._lend, ours)
        return lent

    async def _wait_for_cut(self, ours: _Fragment) -> Progress:
        ours.is_wanted, hurry = True, self._loop.call_later(self._patience, self._hurry)
        try:
            while (ready := ours.ready) is None:
                await self.changed.wait_for(lambda: ours.ready)
        finally:
            ours.is_wanted = False
            hurry.cancel()
            self._must_hurry |= ours.ready is None
        return ready

    def restart(self) -> None:
        """Give up the work that has not been merged, and go on from the public weights."""
        self._must_reset = True

    def give_rows(self, measurement: Measurement, block: int, rows: Tensor) -> None:
        if self.measurement is measurement:
            self.measurement = replace(measurement, block=block, rows=rows)

    def _hurry(self) -> None:
        self._must_hurry = True

    # On the log's worker, and others

    def _lend(self, fragment: _Fragment) -> Progress | None:
        """The latest cut, unless a jump or a reset has taken it since it was asked for."""
        with self._lock:
            self._finish_cut(fragment)
            fragment.lent = fragment.lent and fragment.ready
            return fragment.lent

    def _finish_cut(self, fragment: _Fragment) -> None:
        if fragment.copied is not None:
            self._take_from_public(fragment.copied, fragment.span)
            fragment.copied = None

    def on_load(self, mark: Mark, move: Callable[[], None]) -> None:
        """Unsent work outlives a jump, unless the run is rolled back or a replay must follow us.
        What an open sync had may lie in the new weights, so that is given up."""
        era = self._run.era
        with self._lock:
            self._must_reset |= self._run.spec.is_replayed or self._era != era
            self._record = None  # If the load fails, there are no public weights until the next.
            with ExitStack() as shifts:
                for fragment in self._fragments:
                    self._finish_cut(fragment)
                    if not self._must_reset:
                        lent = fragment.lent
                        shifts.enter_context(self._shifting(fragment, mark, lent, [fragment.span]))
                        self._take_back(fragment, lent, was_merged=True)
                    fragment.ready = fragment.lent = None
                move()
            self._record, self._era, self._has_closed = mark, era, True
            self.merged_in = min(self.merged_in, mark.number)
            self._ask_for_factors()

    def on_entry(
        self, entry: Entry, sent: Progress | None, merged: list[Span], move: Callable[[], None]
    ) -> None:
        fragment, record = self._fragments[entry.fragment], entry.record.message
        with self._lock:
            self._finish_cut(fragment)
            self._record = Mark.of(entry.record)
            self.merged_in = record.number if merged else self.merged_in
            sent = sent if sent is fragment.lent else None
            if any(each.members for each in entry.outcomes):
                with self._shifting(fragment, self._record, sent, merged, may_overwrite=True):
                    move()
            if record.done:
                self._take_back(fragment, sent, bool(merged))
            self._has_closed |= record.closes is not None
            if record.refresh:
                self._ask_for_factors()

    @contextmanager
    def _shifting(
        self,
        fragment: _Fragment,
        mark: Mark,
        sent: Progress | None,
        merged: list[Span],
        *,
        may_overwrite: bool = False,
    ) -> Iterator[None]:
        """Add to the fragment's shift what is merged of that cut, and how far the public weights
        move meanwhile. The cut may be overwritten once it has been rounded."""
        whole, cut = fragment.span, sent.values if sent and merged else None
        if fragment.shift is None and cut is not None and may_overwrite:
            edges = [whole.start, *(edge for span in sorted(merged) for edge in span), whole.stop]
            for unmerged in map(Span, edges[::2], edges[1::2]):
                cut[unmerged.within(whole).slice].zero_()
            shift = cut
        else:
            shift = self._room_for(fragment).zero_() if fragment.shift is None else fragment.shift
            if cut is not None:
                for inside in (span.within(whole).slice for span in merged):
                    shift[inside].add_(cut[inside])
        fragment.shift = shift
        fragment.causes.append((mark.digest, sent.at if sent and merged else None))
        for own, public in self._beside_public(shift, whole):
            own.sub_(public)
        try:
            yield
        finally:
            for own, public in self._beside_public(shift, whole):
                own.add_(public)

    def _take_back(self, fragment: _Fragment, sent: Progress | None, was_merged: bool) -> None:
        fragment.lent = None
        if sent is None:
            return
        if sent.values is None:
            fragment.ready = None
        elif was_merged or not sent.values.any():
            fragment.ready, fragment.merged_at = None, sent.at
        elif not math.isfinite(sent.values.sum()):
            log.warning("our weights have diverged; we go on from the run's")
            self._must_reset = True

    def _ask_for_factors(self) -> None:
        if self._has_factors:
            fresh = self._has_closed or bool(self.measurement and self.measurement.fresh)
            weights = self._scratch.empty(self._layout.size)
            for span, public in self._log.weights.stretches(self._layout.whole):
                weights[span.slice] = public
            self.measurement = Measurement(self._tip, weights, fresh)
            self._has_closed = False
            self._wake()

    # On the training thread

    def tend(self) -> None:
        """Call it between any two steps. It returns at once when nothing is due."""
        if self._record is None or self.is_detached:
            return
        # The log's worker holds the lock for several passes over a fragment. Rather take a step.
        if not self._lock.acquire(blocking=self._must_reset):
            return
        try:
            if self._record is None:
                return
            if self._must_reset:
                self._reset()
            for number, fragment in enumerate(self._fragments):
                self._move(number, fragment)
            self._cut_what_is_due()
        finally:
            self._lock.release()
        if (due := self.measurement) and due.rows is not None:
            self._measure(due, due.rows)

    def unmerged(self) -> Progress | None:
        """One cut of all the weights, for a stop. It leaves out what open syncs have, since they
        may merge that when we have gone."""
        with self._lock:
            if self._record is None or self.is_detached or self._must_reset or not self.has_unsent:
                return None
            work, values = self._work, self._scratch.empty(self._layout.size)
            for number, fragment in enumerate(self._fragments):
                self._move(number, fragment)
            work.trainer.read_weights(values)
            self._take_from_public(values, self._layout.whole)
            for fragment in self._fragments:
                self._finish_cut(fragment)
                if fragment.lent and (lent := fragment.lent.values) is not None:
                    for span in self._trained(fragment.span).stretches():
                        values[span.slice] -= lent[span.within(fragment.span).slice]
            return Progress(values, work.steps - min(e.merged_at for e in self._fragments), 0)

    def resume(self, cut: Progress) -> None:
        """Take up what `unmerged` gave before a stop. Our weights must have no work in them."""
        assert cut.values is not None
        with self._lock:
            for number, fragment in enumerate(self._fragments):
                self._move(number, fragment)
            for span in self._layout.whole.stretches():
                self._take_from_public(values := cut.values[span.slice].clone(), span)
                self._work.trainer.write_weights(values, span.start)
            self._work.steps += cut.steps

    def _reset(self) -> None:
        work, self._must_reset = self._work, False
        for span, public in self._log.weights.stretches(self._layout.whole):
            work.trainer.write_weights(public, span.start)
        work.trainer.reset_optimizer()
        for fragment in self._fragments:
            fragment.ready = fragment.lent = fragment.copied = fragment.shift = None
            fragment.merged_at, fragment.causes = work.steps, []
        work.note(trace.Reset(at=work.steps, record=self._tip.digest))

    def _move(self, number: int, fragment: _Fragment) -> None:
        if fragment.shift is not None:
            self._work.trainer.add_to_weights(fragment.shift, fragment.span.start)
            for record, merged in fragment.causes:
                at = self._work.steps
                self._work.note(trace.Shift(at=at, fragment=number, record=record, merged=merged))
            if not self._scratch.is_on_disk(fragment.shift):
                self._spare = fragment.shift
            fragment.shift, fragment.causes = None, []

    def _cut_what_is_due(self) -> None:
        steps, is_idle = self._work.steps, not self._work.is_stepping
        hurries = self._must_hurry and self.has_unsent
        self._must_hurry &= not hurries
        # The fragment that has waited longest is that of the earliest open sync.
        for number, fragment in sorted(enumerate(self._fragments), key=lambda e: e[1].merged_at):
            ready = fragment.ready
            if steps == fragment.merged_at:
                if fragment.is_wanted and not ready and is_idle and self.has_unsent:
                    fragment.ready = Progress(None, 0, steps)
                    self._wake()
            elif ready:
                if ready.at < steps and fragment.lent is None:
                    self._cut(number, fragment)
            elif hurries or (fragment.is_wanted and (is_idle or self._has_trained_enough())):
                self._cut(number, fragment)
                self._cut_at, self._cut_time = steps, self._loop.time()

    def _has_trained_enough(self) -> bool:
        steps, seconds = self._work.steps - self._cut_at, self._loop.time() - self._cut_time
        return steps >= self._steps_per_sync and seconds >= LEAST_SYNC_SECONDS

    def _cut(self, number: int, fragment: _Fragment) -> None:
        work, fragment.ready = self._work, None
        work.trainer.read_weights(values := self._room_for(fragment), fragment.span.start)
        fragment.copied = values
        fragment.ready = Progress(values, work.steps - fragment.merged_at, work.steps)
        work.note(trace.Cut(at=work.steps, fragment=number))
        work.gather_stats()
        self._wake()

    def _measure(self, due: Measurement, rows: Tensor) -> None:
        work = self._work
        assert isinstance(work, InnerLoop)
        swap_weights(work.trainer, due.weights)
        work.trainer.refresh_factors(rows, due.fresh)
        work.trainer.write_weights(due.weights)
        if forgets := due.fresh and self._is_slow(due.record):
            work.trainer.reset_optimizer()
        at, record = work.steps, due.record.digest
        work.note(
            trace.Refresh(at=at, record=record, block=due.block, fresh=due.fresh, forgets=forgets)
        )
        with self._lock:
            if self.measurement is due:
                self.measurement = None
        self._wake()

    def _is_slow(self, record: Mark) -> bool:
        """Validators keep records for two burn-ins of a usual member. Under half its pace, our
        momentum would be older than that, and no replay could find it."""
        last, self._fresh_at = self._fresh_at, (self._work.steps, record.steps)
        if last is None or not self._run.spec.is_replayed:
            return False
        return 2 * (self._work.steps - last[0]) * len(self._fragments) < record.steps - last[1]

    @property
    def _tip(self) -> Mark:
        assert self._record
        return self._record

    def _room_for(self, fragment: _Fragment) -> Tensor:
        spare, self._spare = self._spare, None
        if spare is None:
            spare = self._scratch.empty(self._longest)
        return spare.resize_(fragment.span.size)

    def _take_from_public(self, values: Tensor, span: Span) -> None:
        """Turns that span's weights into progress, or back. Statistics stay what they are."""
        for own, public in self._beside_public(values, self._trained(span)):
            torch.sub(public, own, out=own)

    def _beside_public(self, values: Tensor, span: Span) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of values that begin with that span, each with the public weights there."""
        for each, public in self._log.weights.stretches(span):
            yield values[each.within(span).slice], public

    def _trained(self, span: Span) -> Span:
        """Without the statistics."""
        return Span(span.start, max(min(self._layout.trained, span.stop), span.start))

    def _wake(self) -> None:
        notify: Callable[[], None] = self.changed.notify
        with suppress(RuntimeError):  # the node has stopped
            self._loop.call_soon_threadsafe(notify)
