"""A miner's trace, laid along the records: what it sent when, and where a replay of that starts.

A trace is only the miner's word. It need not be believed, because a replay does just what it says,
and a false one then gives other values than those that were sent. What is checked here is that it
can be followed at all, and at a bounded cost. Where it names records that we lack, it is unknown.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import ValidationError

from protocol.base.errors import InvalidError
from protocol.base.schema import first_problem
from protocol.messages.trace import Cut, Event, Refresh, Reset, Restart, Shift, Steps, Trace
from protocol.training.data.stretches import joined, without
from protocol.update.layout import Layout, Span
from validator.auditing.past import Chain

Merged = list[tuple[Span, int]]
"""Stretches of weights, each with the step up to which the miner's progress there was merged."""


@dataclass(frozen=True)
class Moment:
    """Where the miner stood before one event."""

    at: int
    oldest: int
    """All of its progress up to this step had been merged."""
    place: int | None = None
    factors: tuple[Refresh, ...] | None = None
    """The measurements that its factors were made of."""
    floor: int = 0
    """The earliest event from which every step can be repeated."""
    is_exact: bool = False
    """It had no momentum there, so a replay from there needs no burn-in."""
    forgot: int = -1
    """The last step at which it dropped its momentum."""


@dataclass(frozen=True)
class Send:
    """A cut that a record merged."""

    place: int
    cut: int
    shift: int
    """Both are indices of events."""
    steps: int
    """The most that its header may name."""
    since: Merged
    """Where it went in, and after which step its progress there began."""


@dataclass(frozen=True)
class Script:
    """The events from `start` up to the cut `end`, whose values on `span` are wanted."""

    start: int
    end: int
    span: Span
    since: int
    burn_in: int | None
    """How many steps it has to forget the momentum that it lacks, if fewer than were asked for."""


def open_trace(blob: bytes) -> Trace:
    try:
        return Trace.model_validate_json(blob, strict=True)
    except ValidationError as error:
        raise InvalidError(f"its trace is malformed ({first_problem(error)})") from None


class Path:
    """Raises `InvalidError` for a trace that contradicts itself."""

    def __init__(self, hotkey: str, events: Sequence[Event], chain: Chain, layout: Layout) -> None:
        self.hotkey, self.events, self.chain = hotkey, events, chain
        self.moments: list[Moment] = []
        self.sends: list[Send] = []
        self._fragments = layout.fragments
        self._now = Moment(events[0].at, events[0].at - 1)
        self._merged = [[(span, self._now.oldest)] for span in self._fragments]
        self._oldest = [self._now.oldest for _ in self._fragments]
        self._cuts: list[dict[int, int]] = [{} for _ in self._fragments]
        self._may_start_afresh = True
        for index, event in enumerate(events):
            if event.at != self._now.at or getattr(event, "fragment", 0) >= len(self._fragments):
                raise InvalidError(f"its trace miscounts steps or fragments at event {index}")
            self.moments.append(self._now)
            self._now = self._after(index, event)

    def script(self, send: Send, span: Span, burn_in: int) -> Script | None:
        """None if the miner's progress on that span began before anything that we can repeat.

        A replay starts with no unmerged progress and no momentum. The first is put right once every
        weight has been merged, and from then on the second fades.
        """
        since = min(at for each, at in send.since if each.overlap(span))
        end = self.moments[send.cut]
        start = self._event_at(self.moments[self._event_at(since - burn_in)].oldest)
        floor = self._event_at(self.moments[end.floor].at)
        if since < self.moments[floor].at:
            return None
        if start > floor or end.is_exact:
            return Script(max(start, floor), send.cut, span, since, None)
        began, first = self.moments[self._event_at(since)], self.moments[floor].at
        # Progress from before it dropped its momentum still rests on one that we lack.
        had = None if first <= began.forgot <= began.oldest else began.oldest - first
        return Script(floor, send.cut, span, since, had) if began.oldest >= first else None

    def spans_merged(self, place: int) -> list[Span]:
        return [Span(*each) for each in joined(self.chain.entry(place).merged(self.hotkey))]

    def _event_at(self, step: int) -> int:
        """The last event that happened by that step."""
        return max(bisect_right(self.moments, step, key=lambda moment: moment.at) - 1, 0)

    def _after(self, index: int, event: Event) -> Moment:
        now = self._now
        match event:
            case Steps():
                if now.place is None or now.factors is None:
                    now = replace(now, floor=index + 1, is_exact=False)
                return replace(now, at=now.at + event.count)
            case Cut():
                self._cuts[event.fragment][event.at] = index
                return now
            case Shift():
                return self._shift(index, event)
            case Refresh():
                now = self._refresh(index, event)
                return replace(now, forgot=event.at) if event.forgets else now
            case Reset():
                return self._reset(index, event)
            case Restart():
                return replace(now, place=None, factors=(), floor=index + 1, is_exact=False)

    def _reset(self, index: int, event: Reset) -> Moment:
        place, factors = self.chain.places.get(event.record), self._now.factors if event.at else ()
        if factors and (place is None or self.chain.places[factors[-1].record] > place):
            factors = None
        self._merged = [[(span, event.at)] for span in self._fragments]
        self._oldest = [event.at for _ in self._fragments]
        self._cuts, self._may_start_afresh = [{} for _ in self._fragments], True
        return Moment(event.at, event.at, place, factors, index + 1, is_exact=True)

    def _moved_to(self, index: int, place: int | None) -> Moment:
        now = self._now
        if place is None or now.place is None:
            return replace(now, place=place, floor=index + 1, is_exact=False)
        return replace(now, place=max(now.place, place))

    def _refresh(self, index: int, event: Refresh) -> Moment:
        """Only at records that ask for it, in order and not long after; and once after a reset."""
        place, asked = self.chain.places.get(event.record), self.chain.last_refresh
        if place is None:
            return replace(self._now, factors=None)
        now = self._moved_to(index, place)
        is_asked = place > 0 and asked[place] == place
        is_in_time = place >= asked[max(asked[now.place or 0] - 1, 0)]
        is_next = not now.factors or self.chain.places[now.factors[-1].record] < place
        is_allowed = is_in_time and is_asked and is_next
        if not is_allowed and event.fresh and is_in_time and self._may_start_afresh:
            is_allowed, self._may_start_afresh = True, False
        earlier = () if event.fresh else now.factors
        is_known = is_allowed and earlier is not None
        return replace(now, factors=(*(earlier or ()), event) if is_known else None)

    def _shift(self, index: int, event: Shift) -> Moment:
        place, at, number = self.chain.places.get(event.record), event.merged, event.fragment
        now = self._moved_to(index, place)
        if at is None:
            return now
        before, cut = self._merged[number], self._cuts[number].get(at)
        last = max(each for _, each in before)
        is_older_than_trace = last < self.events[0].at and at <= self.events[0].at
        if not is_older_than_trace and (cut is None or at <= last):
            raise InvalidError(f"its trace merges a cut that it did not make, at event {index}")
        if place and self.chain.entry(place).fragment != number:
            raise InvalidError(f"its trace names another fragment's record, at event {index}")
        spans = self.spans_merged(place) if place else [self._fragments[number]]
        since = [(both, old) for a in spans for b, old in before if (both := a.overlap(b))]
        if place and since and cut is not None:
            self.sends.append(Send(place, cut, index, at - last, since))
        self._merged[number], self._cuts[number] = _overwritten(before, spans, at), {}
        # A part that nobody has moved, as of tokens that the text lacks, is never merged.
        outcomes = self.chain.entry(place).outcomes if place else ()
        still = [each.span for each in outcomes if not each.members]
        self._oldest[number] = min(old for _, old in _overwritten(self._merged[number], still, at))
        return replace(now, oldest=min(self._oldest))


def _overwritten(merged: Merged, spans: Sequence[Span], at: int) -> Merged:
    left = ((Span(*rest), old) for span, old in merged for rest in without([span], spans))
    return [*left, *((span, at) for span in spans)]
