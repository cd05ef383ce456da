"""Following the seals: hearing a coordinator's offer, and taking the seal that the chain anchors.

A peer that follows the records has computed the sealed state itself, and only has to compare it.
"""

import logging
from contextlib import suppress

from protocol.base.errors import InvalidError, RefusedError, UnavailableError, disk_trouble
from protocol.base.retry import retry
from protocol.base.tasks import Signal, first_of
from protocol.messages import Anchor, Seal, Signed, anchor_of, mark_of
from protocol.run import Round, Run
from protocol.state.archive import open_seal
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.swarm.fetching import Fetcher
from protocol.swarm.requests import Request, long_poll
from protocol.sync.catch_up import CatchUp
from protocol.sync.log import Log, Tally

log = logging.getLogger(__name__)

HELD = b"\1"


class Seals:
    def __init__(
        self,
        run: Run,
        clock: Clock,
        view: ChainView,
        state: GlobalState,
        log: Log,
        fetcher: Fetcher,
        catch_up: CatchUp,
    ) -> None:
        self.offers: dict[tuple[int, str], Signed[Seal]] = {}
        """By round and coordinator: each gets one chance a round."""
        self.offered = Signal()
        self._run = run
        self._clock = clock
        self._view = view
        self._state = state
        self._log = log
        self._fetcher = fetcher
        self._catch_up = catch_up

    async def answer_offer(self, caller: str, request: Request) -> bytes:
        now, number = self._run.round_at(self._clock.block), request.round
        if not now <= number <= now + 1 or not self._run.round(number).slot_of(caller):
            raise RefusedError(f"the caller may not seal round {number} now")
        if (number, caller) not in self.offers:
            blob = await self._fetcher.broadcast(caller, request.digest, Seal.LIMIT)
            if (seal := open_seal(self._run, blob, number)).message.hotkey != caller:
                raise InvalidError("the seal is not the caller's")
            await self._state.store.add(blob)
            self.offers.setdefault((number, caller), seal)
            self.offered.notify()
        if (seal := self.offers[number, caller]).ref.digest != request.digest:
            raise InvalidError("the caller has offered another seal for this round")
        await long_poll(self._log.changed, lambda: self.has_followed(seal))
        self.check_against_records(seal)
        return HELD if all(map(self._state.store.has, seal.message.pieces)) else b""

    def has_followed(self, seal: Signed[Seal]) -> bool:
        return self._log.entry(mark_of(seal).digest) is not None

    def check_against_records(self, signed: Signed[Seal]) -> None:
        """For a seal whose record we have applied: it must say what we found."""
        seal, mark, ours = signed.message, mark_of(signed), self._log
        closing = ours.entry(mark.digest)
        if closing is None or ours.base is None or seal.previous != anchor_of(ours.base):
            return
        if ours.mark(mark.digest) != mark or closing.record.message.closes != seal.round:
            raise InvalidError("it does not name the record that closed its round")
        if closing.pieces != seal.pieces:
            raise InvalidError("its records give another state than it names")
        tally = Tally.of(ours.up_to(mark.digest))
        count = len(self._state.rule.layout.fragments)
        if seal.outer_steps != tally.syncs / count:
            raise InvalidError("its records hold another number of outer steps than it names")
        for member in seal.roster:
            found = len(tally.fragments[member.hotkey]) / count, member.hotkey in tally.reducers
            if (member.share, member.reduced) != found:
                raise InvalidError(f"its records do not show what it says of {member.hotkey}")

    async def follow(self, round: Round) -> Signed[Seal] | None:
        """Wait until the round has settled, and take its seal, if it has one."""
        await self._view.settle(round)
        await self.catch_up()
        self.offers = {key: each for key, each in self.offers.items() if key[0] > round.number}
        return self._state.seal_of(round.number)

    async def catch_up(self) -> None:
        """Return only once we hold the head's state."""
        failed_at: list[Anchor] = []

        async def attempt() -> None:
            failed_at.clear()
            try:
                await self._reach_head()
            except UnavailableError:
                failed_at.append(self._view.head)
                raise

        async def head_moves() -> None:
            """A new head may be within reach at once, however long we have come to pause."""
            await self._view.changed.wait_for(lambda: failed_at and failed_at != [self._view.head])

        pace = self._clock.block_seconds
        while not self.is_at(self._view.head):
            failed_at.clear()
            await first_of(retry("catch up", attempt, pace, None), head_moves())

    def is_at(self, head: Anchor) -> bool:
        ours = self._log
        is_base = ours.base is not None and anchor_of(ours.base) == head
        return is_base and ours.era == self._run.era and self._state.is_at(head)

    async def _reach_head(self) -> None:
        while not self.is_at(head := self._view.head):
            try:
                await self._reach(head)
            except InvalidError as error:
                raise UnavailableError(
                    f"we will not apply round {head.round}'s seal: {error}; the run's owner can "
                    "roll it back with `node amend`"
                ) from None
            except OSError as error:
                raise UnavailableError(disk_trouble(error)) from None

    async def _reach(self, head: Anchor) -> None:
        ours, seals = self._log, await self._catch_up.seals(head)
        if ours.base and seals[0].message.previous == anchor_of(ours.base):
            await self._follow_to(seals[0])
        try:
            self.check_against_records(seals[0])
        except InvalidError as error:
            if self._run.quorum(head.round) == 1:
                raise
            log.error(
                "round %d: %s. A majority has voted for it, so we fetch it", head.round, error
            )
        await self._catch_up.reach(seals)
        if not self.is_at(head):
            await ours.rebase(seals[0])
            with suppress(UnavailableError):
                await self._drop_late_takeover(head.round)

    async def _follow_to(self, seal: Signed[Seal]) -> None:
        """We are some records behind, or on our way to its branch. While we keep getting nearer, a
        catch-up would only fetch the same results a second time."""
        ours, last, reached = self._log, mark_of(seal).number, -1
        while not self.has_followed(seal) and ours.base and reached < min(ours.tip.number, last):
            reached = min(ours.tip.number, last)
            async with self._clock.until(self._clock.block + self._run.spec.deadlines.reduce):
                await ours.changed.wait_for(lambda: self.has_followed(seal))

    async def _drop_late_takeover(self, sealed: int) -> None:
        """While we were behind, we could not tell that a slot's round was sealed already."""
        ours = self._log
        for record in (entry.record.message for entry in ours.entries):
            start = record.term[0]
            if start != ours.start.term[0] and self._run.round_at(start) <= sealed:
                await ours.cut_back(record.previous)
                return
