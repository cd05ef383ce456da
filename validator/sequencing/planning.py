"""Who is seated, who reduces and whom reducers wait for, as one coordinator sees it.

Miners ask every coordinator for its next record, and so tell each where they are and whether they
have work. A member is waited for while it keeps up. One that was waited for in vain sits out, for
four times as long each time, so that a slow link or a liar costs the others ever less. Sitting
out costs it nothing: what it sends in time is still merged.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from protocol.base.signing import digest_of
from protocol.base.tasks import Signal
from protocol.messages.records import MAX_SHARE, OPEN_SYNCS, Mark, Plan, Roster, Seat, bitmap
from protocol.run import Run
from protocol.state.chain_view import ChainView
from protocol.sync.log import Entry
from protocol.sync.sync import Sync
from protocol.update.layout import Layout
from protocol.update.sizes import MIN_PART_VALUES
from validator.history import History
from validator.seats import choose_seats

BANDWIDTH_CAP = 4
"""Times the median: a boast must not draw a whole fragment to one reducer."""
LAG = OPEN_SYNCS + 1
"""A member that is more records behind has not seen the open syncs."""
LONGEST_REST = 256
"""In syncs."""
_MOST_MISSES = 4


class Heard(NamedTuple):
    number: int
    """Of its last record."""
    has_work: bool
    time: float


@dataclass
class _Rest:
    misses: int = 0
    until: int = 0

    def miss(self, sync: int) -> None:
        if sync >= self.until:  # the open syncs were planned before its last miss
            self.misses = min(self.misses + 1, _MOST_MISSES)
            self.until = sync + OPEN_SYNCS + min(4**self.misses, LONGEST_REST)

    def hit(self) -> None:
        self.misses = max(self.misses - 1, 0)


class Planner:
    def __init__(
        self,
        run: Run,
        me: str,
        layout: Layout,
        view: ChainView,
        bandwidth_of: Callable[[str], float],
        history: Callable[[], History],
        distrusted: Container[str],
    ) -> None:
        self.roster = Roster(seats=(), standby=me)
        self.heard: dict[str, Heard] = {}
        """By miner that has had work."""
        self.changed = Signal()
        self._run, self._me = run, me
        self._layout = layout
        self._view = view
        self._bandwidth_of = bandwidth_of
        self._history = history
        self._distrusted = distrusted
        self._as_member: defaultdict[str, _Rest] = defaultdict(_Rest)
        self._as_reducer: defaultdict[str, _Rest] = defaultdict(_Rest)
        self._as_withholder: defaultdict[str, _Rest] = defaultdict(_Rest)
        self._was_empty = False
        self._now = asyncio.get_running_loop().time

    def hear(self, hotkey: str, number: int, has_work: bool) -> None:
        if has_work or hotkey in self.heard:
            self.heard[hotkey] = Heard(number, has_work, self._now())
            self.changed.notify()

    def assume_caught_up(self, tip: Mark, since: float) -> None:
        """While another writes the records, members tell us where they are only once a block."""
        for hotkey, each in self.heard.items():
            if each.time >= since:
                self.heard[hotkey] = each._replace(number=tip.number % 2**32)

    def is_barred(self, hotkey: str) -> bool:
        neuron, history = self._view.neurons.get(hotkey), self._history()
        return neuron is None or history.is_barred(neuron)

    @property
    def is_full(self) -> bool:
        return len(self.roster.seats) >= self._seats

    def seat_newcomers(self) -> None:
        """Free seats go to whoever asks first."""
        seated = self.roster.places
        asking = (key for key, each in self.heard.items() if each.has_work and key not in seated)
        if not self.is_full and (new := [key for key in asking if not self.is_barred(key)]):
            self._seat([*seated, *new][: self._seats])

    def choose_standby(self) -> None:
        """Where coordinators vote, it is another than we: the one that has failed longest ago."""
        spec = self._run.spec_for(self._run.round_at(self._view.block))
        others = [key for key in spec.coordinators if key != self._me and spec.votes_needed > 1]
        others.sort(key=lambda key: (key in self._distrusted, self._as_reducer[key].until))
        if (standby := next(iter(others), self._me)) != self.roster.standby:
            self.roster = Roster(seats=self.roster.seats, standby=standby)

    def unseat(self, hotkey: str) -> None:
        self._seat([key for key in self.roster.places if key != hotkey])

    def reseat(self, since: float, entropy: str) -> None:
        """Once a round, among all who have asked since that time."""
        self.heard = {key: each for key, each in self.heard.items() if each.time >= since}
        for rests in (self._as_member, self._as_reducer, self._as_withholder):
            for key in rests.keys() - self._view.neurons.keys():
                del rests[key]
        asking = [self._view.neurons[key] for key in sorted(self.heard) if not self.is_barred(key)]
        spec = self._run.spec_for(self._run.round_at(self._view.block) + 1)
        self._seat(choose_seats(spec, asking, self._history(), entropy))

    def wait_again_for(self, hotkeys: Collection[str]) -> None:
        for hotkey in hotkeys:
            self._as_member[hotkey].until = 0

    def has_missed(self, hotkey: str) -> bool:
        return self._as_member[hotkey].misses > 0

    def with_work(self, tip: Mark) -> list[str]:
        """The members that have work and keep up."""
        heard = ((key, self.heard.get(key)) for key in self.roster.places)
        return [
            key for key, e in heard if e and e.has_work and e.number + LAG >= tip.number % 2**32
        ]

    def most_keep_up(self, tip: Mark, since: float) -> bool:
        """Of the members that have work, and that we have heard from since that time."""
        heard = (self.heard.get(key) for key in self.roster.places)
        lags = [
            tip.number % 2**32 - e.number for e in heard if e and e.has_work and e.time >= since
        ]
        return not lags or 2 * sum(lag < OPEN_SYNCS for lag in lags) > len(lags)

    def plan(self, sync: int, tip: Mark, roster: str) -> Plan:
        """`roster` is the digest of ours."""
        present, places = self.with_work(tip), self.roster.places
        expected = [key for key in present if self._is_awaited(key, sync, tip)] or present
        able = [
            places[key]
            for key in expected
            if self.roster.seats[places[key]].share
            and max(self._as_reducer[key].until, self._as_withholder[key].until) <= sync
            and key not in self._distrusted
            # Whoever is too slow to send would be far too slow to reduce.
            and not self.has_missed(key)
        ]
        fragment = self._layout.fragments[sync % len(self._layout.fragments)]
        count = min(max(fragment.size // MIN_PART_VALUES, 1), len(able))
        return Plan(
            sync=sync,
            roster=roster,
            reducers=bitmap(able[(sync * count + each) % len(able)] for each in range(count)),
            expected=bitmap(places[key] for key in expected),
            salt=digest_of(f"{tip.digest} {self._me} {self._now()}".encode())[:16],
        )

    def note(self, sync: Sync, entry: Entry) -> None:
        """How a sync went. A result that leaves most of its members out is as bad as none."""
        merged, expected = set(entry.members()), sync.roster.hotkeys(sync.plan.expected)
        if len(entry.outcomes) == 1 and 0 < 2 * len(merged) < len(expected):
            # On one member's word that most were late, it would stay the only reducer for good.
            reducer = sync.parts[entry.outcomes[0].part].reducer
            if reducer in sync.roster.places:
                self._as_reducer[reducer].miss(sync.plan.sync)
                return
        delivered = {each.part for each in entry.outcomes if 2 * len(each.members) >= len(merged)}
        # With no result at all, it is likelier that the members' steps are slow.
        is_excused, self._was_empty = not (entry.outcomes or self._was_empty), not entry.outcomes
        for index, (_, reducer) in enumerate(sync.parts):
            if index in delivered:
                self._as_reducer[reducer].hit()
            elif index in sync.failed or not is_excused:
                self._as_reducer[reducer].miss(sync.plan.sync)
        for hotkey in expected if merged else ():
            if hotkey in merged:
                self._as_member[hotkey].hit()
            else:
                self._as_member[hotkey].miss(sync.plan.sync)

    def note_withheld(self, reducer: str, sync: int) -> None:
        """It served us and not the members, so what we see of it later cannot clear it."""
        self._as_withholder[reducer].miss(sync)

    def _is_awaited(self, hotkey: str, sync: int, tip: Mark) -> bool:
        """One that sat out is tried again once it has caught up, or it would only miss again."""
        rest = self._as_member[hotkey]
        is_behind = self.heard[hotkey].number + OPEN_SYNCS <= tip.number % 2**32
        return rest.until <= sync and not (rest.until and rest.misses and is_behind)

    @property
    def _seats(self) -> int:
        return self._run.spec_for(self._run.round_at(self._view.block) + 1).roster.seats

    def _seat(self, hotkeys: Sequence[str]) -> None:
        offers = [self._bandwidth_of(hotkey) for hotkey in hotkeys]
        most = BANDWIDTH_CAP * median_low([offer for offer in offers if offer] or [1])
        shares = (max(round(MAX_SHARE * min(e / most, 1)), 1) if e else 0 for e in offers)
        seats = tuple(Seat(hotkey=h, share=s) for h, s in zip(hotkeys, shares, strict=True))
        self.roster = Roster(seats=seats, standby=self.roster.standby)
