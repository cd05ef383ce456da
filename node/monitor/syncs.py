"""How the syncs that this node follows have gone of late: their pace, the load on its link, and who
holds them up.

A sync waits twice: reducers for the members' parts, and everybody for the reducers' results. Each
result says whom its reducer waited for, and we time the results ourselves. The longest of those
waits is put down to one member.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from node.monitor.status import Straggler, Syncs
from protocol.peer import Peer
from protocol.sync.sync import Sync
from protocol.sync.waiting import last_to_come

LEAST_WINDOW_SECONDS = 30.0
SHOWN_STRAGGLERS = 3
NOTICEABLE = 0.1
"""Of the syncs' time. Somebody is always last, so less than this is not worth a name."""


class _Ended(NamedTuple):
    time: float
    seconds: float
    last: str | None
    waited: float


class _Counted(NamedTuple):
    time: float
    sent: int
    received: int


class SyncWatch:
    """Looks back for a round, or for half a minute if rounds are shorter."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._ended: deque[_Ended] = deque()
        self._counted: deque[_Counted] = deque()
        round_seconds = peer.run.spec.blocks_per_round * peer.clock.block_seconds
        self._window = max(round_seconds, LEAST_WINDOW_SECONDS)
        self._now = asyncio.get_running_loop().time
        tell_others = peer.follower.on_applied

        def on_applied(sync: Sync, named: Sequence[int]) -> None:
            tell_others(sync, named)
            self._note(sync, named)

        peer.follower.on_applied = on_applied

    def count_bytes(self, sent: int, received: int) -> None:
        """Both since the node started. Call it every second or so."""
        now = self._now()
        if not self._counted or now - self._counted[-1].time >= 1:
            self._counted.append(_Counted(now, sent, received))
        while len(self._counted) > 2 and self._counted[0].time < now - self._window:
            self._counted.popleft()
        while self._ended and self._ended[0].time < now - self._window:
            self._ended.popleft()

    def summary(self) -> Syncs | None:
        if len(self._counted) < 2:
            return None
        first, last, peer = self._counted[0], self._counted[-1], self._peer
        fragments, seconds = len(peer.rule.layout.fragments), last.time - first.time
        sent, received = (
            (last.sent - first.sent) / seconds,
            (last.received - first.received) / seconds,
        )
        return Syncs(
            seconds=seconds,
            outer_steps=sum(any(e.members for e in x.outcomes) for x in peer.log.entries)
            / fragments,
            seconds_per_outer_step=self._seconds_per_sync() * fragments or None,
            sent_bytes_per_second=sent,
            received_bytes_per_second=received,
            link_bytes_per_second=peer.settings.bandwidth * 1e6 / 8,
            stragglers=self._stragglers(),
        )

    def _seconds_per_sync(self) -> float:
        """Up to now, so that the rate falls when syncs pause."""
        if len(self._ended) < 2:
            return 0.0
        first, last, count = self._ended[0].time, self._ended[-1].time, len(self._ended)
        return max((last - first) / (count - 1), (self._now() - first) / count)

    def _stragglers(self) -> list[Straggler]:
        waits, neurons = defaultdict[str, list[float]](list), self._peer.view.neurons
        for each in self._ended:
            if each.last and each.last in neurons:
                waits[each.last].append(each.waited)
        total = sum(each.seconds for each in self._ended)
        worst = sorted(waits.items(), key=lambda each: -sum(each[1]))[:SHOWN_STRAGGLERS]
        return [
            Straggler(
                uid=neurons[hotkey].uid,
                hotkey=hotkey,
                share_of_syncs=len(seconds) / len(self._ended),
                share_of_time=sum(seconds) / total,
                seconds=sum(seconds) / len(seconds),
            )
            for hotkey, seconds in worst
            if sum(seconds) > NOTICEABLE * total
        ]

    def _note(self, sync: Sync, named: Sequence[int]) -> None:
        results = [each.result for i in named if (each := sync.results[i]).result.members]
        if not results:
            return
        now, seats, waits = self._now(), sync.roster.seats, defaultdict[str, float](float)
        took = now - sync.began
        # Each reducer has one say among all, and cannot name a wait that is longer than the sync.
        for place, milliseconds in (each.wait for each in results):
            if milliseconds and place < len(seats):
                waits[seats[place].hotkey] += min(milliseconds / 1000, took) / len(results)
        if sync.was_open and (late := self._last_result(sync)):
            waits[late[0]] += late[1]
        last = max(waits, key=waits.__getitem__, default=None)
        self._ended.append(_Ended(now, took, last, min(waits[last], took) if last else 0.0))

    def _last_result(self, sync: Sync) -> tuple[str, float] | None:
        """Our own has no link to cross, and would make every other seem late."""
        others = (i for i, part in enumerate(sync.parts) if part.reducer != self._peer.me)
        last = last_to_come(sync.served, (i for i in others if i not in sync.failed))
        return (sync.parts[last[0]].reducer, last[1]) if last and last[1] else None
