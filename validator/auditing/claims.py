"""What a manifest has earned: its steps, as far as they were merged and can be drawn.

Each step counts once for each weight, when a record merges the miner's progress there. So a step
that is never sent earns nothing, and one that a reducer left out earns with the next send. Every
member's trace is read in every round, so none of this says anything about who is drawn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from protocol.base.errors import InvalidError
from protocol.messages import Manifest, Seal
from protocol.messages.trace import Event, Refresh, Steps
from protocol.run import Run
from protocol.training.data.stretches import joined, taken
from protocol.training.factors import REFRESH_SHARE
from protocol.training.linear_step import BURN_IN
from protocol.update.layout import Layout, Span
from protocol.update.mean import MOST_STEPS
from validator.auditing.past import Chain
from validator.auditing.path import Path, Send

LONGEST_SEND = MOST_STEPS**2
"""Times a usual member's steps. Longer ones would be dear to replay, and the mean gives them under
a quarter of their say."""


@dataclass(frozen=True)
class Settled:
    """What we remember of a member's last trace, so that nothing is paid twice."""

    events: Sequence[int] = ()
    """Their hashes."""
    claimed: frozenset[int] = frozenset()
    """The `at` of the steps that its manifests have claimed."""
    record: int = 0
    """The number of the last record that was paid for."""

    def overlap(self, events: Sequence[int]) -> int:
        """How many of these events are the last ones of that trace."""
        if not self.events or events[0] not in self.events:
            return 0
        known = self.events[self.events.index(events[0]) :]
        return len(known) if events[: len(known)] == known else 0


@dataclass(frozen=True)
class Terms:
    """What all claims of one round are held against."""

    run: Run
    layout: Layout
    base: Seal
    round: int
    longest: int
    """The most steps in one send."""
    is_complete: bool
    """Whether we hold all the records that honest work of this round goes back to."""

    @staticmethod
    def longest_send(chain: Chain, first: int) -> int:
        return max(LONGEST_SEND * chain.usual_steps(first), BURN_IN)

    def rates(self) -> tuple[float, float, float]:
        """The lowest and highest factor of a claimed step, and the highest of any. A miner begins a
        round before it knows whether the last one is sealed."""
        run, base, launched = self.run, self.base, self.run.spec.inner.learning_rate
        rates = [
            run.spec_for(number).schedule.share(turn) * (run.peak_rate(number) / launched)
            for number in {base.round, base.round + 1, self.round, self.round + 1}
            for turn in range(base.turn, base.turn + 3)
        ]
        amended = (each.learning_rate or 0 for each in run.amendments)
        return min(rates), max(rates), max([launched, *amended]) / launched


@dataclass
class Claim:
    """Raises `InvalidError` for a trace that no honest miner writes."""

    terms: Terms
    manifest: Manifest
    path: Path
    before: Settled
    sends: list[Send] = field(init=False)
    """Those that this manifest is paid for."""

    def __post_init__(self) -> None:
        path, before = self.path, self.before
        hashes = [hash(event) for event in path.events]
        known = before.overlap(hashes)
        self._goes_on = bool(known) or not before.events
        old = before.claimed.intersection(event.at for event in path.events[:known])
        claimed = old | self._claimed(path.events[known:])
        self._worth = self._cumulative(claimed)
        self.sends, last = [], before.record
        for send in sorted(path.sends, key=lambda send: send.place):
            if send.shift >= known and (number := path.chain.marks[send.place].number) > last:
                self.sends.append(send)
                last = number
        self.settled = Settled(hashes, claimed, last)
        work = [sum(self.steps_in(e, span) * span.size for span, _ in e.since) for e in self.sends]
        self.paid_sends = sum(map(bool, work))
        most = max(work, default=0) * len(self.terms.layout.fragments)
        self.lump = min(most / (sum(work) or 1), 1)
        """The share of its steps that its longest send holds."""
        self.tokens = round(
            sum(work) / self.terms.layout.size * self.terms.run.spec.inner.page_tokens
        )

    def steps_in(self, send: Send, span: Span) -> float:
        """The steps that it is paid for, on average over that span. 0 unless we can replay them."""
        inside = [(both.size, at) for each, at in send.since if (both := each.overlap(span))]
        if not inside or not self._can_replay(send, span):
            return 0.0
        until = self._worth[self.path.events[send.cut].at]
        return sum(size * (until - self._worth[at]) for size, at in inside) / span.size

    def _can_replay(self, send: Send, span: Span) -> bool:
        """A short burn-in lowers the bar. So it must come from a slow pace, and not from a trace
        that was cut short."""
        path, terms = self.path, self.terms
        if (script := path.script(send, span, BURN_IN)) is None:
            return False
        start, at = path.moments[script.start], path.events[send.cut].at
        if (
            at - script.since > terms.longest
            or script.since - start.at > BURN_IN + 2 * terms.longest
        ):
            return False
        passed = path.chain.marks[send.place].steps - path.chain.marks[start.place or 0].steps
        is_slow = self._goes_on and passed >= BURN_IN * len(terms.layout.fragments)
        return script.burn_in is None or is_slow or not terms.is_complete

    def _claimed(self, events: Sequence[Event]) -> frozenset[int]:
        """The steps on the manifest's pages and rows, at the schedule's rate; each page once."""
        manifest, run = self.manifest, self.terms.run
        (least, most, peak), batch = self.terms.rates(), run.spec.inner.batch_size
        left = dict(zip(manifest.block_list, manifest.page_counts, strict=True))
        rows = dict(zip(manifest.block_list, manifest.rows or (), strict=False))
        close = run.round(self.terms.round).close
        for each in (event for event in self.path.events if isinstance(event, Steps)):
            if each.rate_factor > peak * (1 + 1e-9) or not run.start_block <= each.block <= close:
                raise InvalidError(
                    f"its trace has a rate or a block of no round, at step {each.at}"
                )
        ends = {e.block: e.first + e.count for e in self.path.events if isinstance(e, Steps)}
        if any(count > ends.get(block, count) for block, count in left.items()):
            raise InvalidError("its trace ends before the steps that its manifest claims")
        claimed = set()
        for each in (event for event in reversed(events) if isinstance(event, Steps)):
            due = taken(rows.get(each.block, ()), each.count * batch, after=each.first * batch)
            if (
                each.first + each.count <= left.get(each.block, 0)
                and joined(each.rows) == joined(due)
                and least * (1 - 1e-9) <= each.rate_factor <= most * (1 + 1e-9)
            ):
                left[each.block] = each.first
                claimed.add(each.at)
        return frozenset(claimed)

    def _cumulative(self, claimed: frozenset[int]) -> dict[int, float]:
        """By step, the worth of those up to it. Steps under factors that the miner never renewed
        are worth less by what renewing them may cost."""
        path, asked = self.path, self.path.chain.last_refresh
        places = (path.chain.places.get(e.record) for e in path.events if isinstance(e, Refresh))
        measured = {asked[place] for place in places if place is not None}
        measured.add(asked[path.moments[-1].place or 0])  # its rows may be on their way
        total, worth = 0.0, {path.events[0].at: 0.0}
        for event, moment in zip(path.events, path.moments, strict=True):
            if isinstance(event, Steps):
                is_stale = not moment.factors or asked[moment.place or 0] not in measured
                total += event.count * (event.at in claimed) * (1 - REFRESH_SHARE * is_stale)
                worth[event.at + event.count] = total
        return worth
