"""Coordinators that lie in their records. Each is the honest sequencer with one thing changed."""

import asyncio
from collections.abc import Collection, Mapping

from node.devnet.misbehaving.reducers import Backwards
from protocol.base.tasks import Signal
from protocol.messages import Signed
from protocol.messages.records import Mark, Plan, Record, Roster
from protocol.peer import Peer
from protocol.run import Slot
from protocol.swarm.requests import Request
from protocol.sync.sync import Reduced, Sync
from validator.sequencing.planning import Planner
from validator.sequencing.sequencer import Sequencer


class LyingSequencer(Sequencer):
    @property
    def victim(self) -> str:
        """One miner, always the same."""
        return min(self.planner.heard, default="")

    def _altered(self, record: Signed[Record], **changes: object) -> Signed[Record]:
        return self._peer.signer.sign(Record.model_validate(dict(record.message) | changes))


class Forking(LyingSequencer):
    """Every fifth record has a twin, which each caller is given first."""

    def __init__(self, peer: Peer, planner: Planner) -> None:
        super().__init__(peer, planner)
        self._misled: dict[str, int] = {}

    async def answer_record(self, caller: str, request: Request) -> bytes:
        blob, latest = await super().answer_record(caller, request), self._latest
        assert latest
        if (number := latest.message.number) % 5 or self._misled.get(caller) == number:
            return blob
        self._misled[caller] = number
        return self._altered(latest, refresh=not latest.message.refresh).blob


class Stalling(LyingSequencer):
    """Ends only the syncs that its seal needs, and so keeps the lead and does nothing with it."""

    def __init__(self, peer: Peer, planner: Planner) -> None:
        super().__init__(peer, planner)
        self._is_merging, self._began = False, Signal()

    async def merge(self, hotkeys: Collection[str]) -> None:
        self._is_merging = True
        self._began.notify()
        await super().merge(hotkeys)
        self._is_merging = False

    async def _next(self) -> None:
        if self._is_merging:
            await super()._next()
        else:
            await self._began.wait_for(lambda: self._is_merging)


class NamingNothing(LyingSequencer):
    async def _next(self) -> None:
        await asyncio.sleep(3 * self._block)  # members send the same again at once
        await super()._next()

    def choose(self, sync: Sync) -> Mapping[int, Reduced]:
        return {}


class DroppingResults(LyingSequencer):
    """Names no result that one miner has reduced."""

    def choose(self, sync: Sync) -> Mapping[int, Reduced]:
        chosen = super().choose(sync).items()
        return {index: each for index, each in chosen if sync.parts[index].reducer != self.victim}


class Unseating(LyingSequencer):
    """Never hears the miner whose hotkey comes first."""

    async def answer_record(self, caller: str, request: Request) -> bytes:
        view = self._peer.view
        miners = (key for key in view.commitments if not view.is_validator(key))
        is_heard = caller != min(miners, default="")
        return await super().answer_record(caller, request._replace(wait=request.wait and is_heard))


class Rewinding(LyingSequencer):
    """Takes over from the last seal, as if the coordinator before it had written nothing."""

    async def take_over(self, slot: Slot) -> None:
        await self._write(lambda: True, slot=slot.start, after=self._log.start)


class Boasting(LyingSequencer):
    """Once it is relieved, it offers its last record's successor under a term that it never had."""

    async def answer_record(self, caller: str, request: Request) -> bytes:
        last = self._latest
        if last is None or self.leads or not self._log.mark(last.ref.digest):
            return await super().answer_record(caller, request)
        unchanged = {"done": None, "listing": None, "missing": "0", "closes": None}
        for term in (last.message.term, (2**31, 0)):
            follows = {"previous": last.ref.digest, "number": last.message.number + 1}
            last = self._altered(last, **unchanged, **follows, term=term)
            await self._peer.store.add(last.blob)
        return last.blob


class Overflowing(LyingSequencer):
    """Counts so many steps that nobody could add one."""

    async def answer_record(self, caller: str, request: Request) -> bytes:
        await super().answer_record(caller, request)
        assert self._latest
        return self._altered(self._latest, steps=2**53 - 1).blob


class Reducing(LyingSequencer):
    """Gives no member a part, and falsifies the sums as their standby."""

    def __init__(self, peer: Peer, planner: Planner) -> None:
        super().__init__(peer, planner)
        peer.follower.make_sync = Backwards

    def _plans(self, tip: Mark, syncs: int, kept: list[Plan]) -> tuple[Plan, ...]:
        plans = super()._plans(tip, syncs, kept)
        roster = Roster(seats=self.planner.roster.seats, standby=self.reducer)
        ours = {"reducers": "0", "roster": self._follower.know(roster)}
        return tuple(plan if plan in kept else plan.model_copy(update=ours) for plan in plans)

    @property
    def reducer(self) -> str:
        return self._peer.me


SEQUENCERS: dict[str, type[LyingSequencer]] = {
    "fork": Forking,
    "stall-syncs": Stalling,
    "no-results": NamingNothing,
    "drop-results": DroppingResults,
    "unseat": Unseating,
    "rewind": Rewinding,
    "false-term": Boasting,
    "false-steps": Overflowing,
    "standby-sum": Reducing,
}
