"""Writing the records, while we are the coordinator that does.

We only sequence. We hold the results as any follower does, and never see a contribution. When most
of a sync's results have come and the rest have had their grace, we sign a record that names them
and opens another sync. So work and the links set the pace.

We write from when we take over in a slot until another coordinator does in a later one. After a
restart, or to undo records, we start a later term, so that we never sign one number twice. We
then plan the open syncs anew, since the old plans may name reducers that are dead or dishonest.
"""

import asyncio
import logging
import math
import random
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Literal

from protocol.base import stored
from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.schema import Digest, StrictModel
from protocol.base.signing import digest_of
from protocol.base.tasks import Signal, all_of, first_of
from protocol.messages import Signed, open_signed
from protocol.messages.records import OPEN_SYNCS, Mark, Plan, Record, Term, bitmap
from protocol.peer import Peer
from protocol.run import Round, Slot
from protocol.swarm.requests import Kind, Request, long_poll
from protocol.sync.follower import RMS_SLACK, may_go_on, within_bounds
from protocol.sync.log import Entry, Tally, usual_steps_of
from protocol.sync.sync import Reduced, Sync
from protocol.training.factors import refresh_gap
from validator.sequencing.planning import Planner

log = logging.getLogger(__name__)

TIP_FILE = "tip.json"
MEMBERS_ASKED = 3
UNSEALED_ROUNDS = 4
"""Syncs pause when they have run for so many rounds with no seal. Every peer keeps their results
until one comes, and they would fill its disk at the speed of its link. Miners train on."""


class _Tip(StrictModel):
    version: Literal[1] = 1
    digest: Digest


class Sequencer:
    def __init__(self, peer: Peer, planner: Planner) -> None:
        self.planner = planner
        self._peer, self._run, self._clock = peer, peer.run, peer.clock
        self._log, self._follower = peer.log, peer.follower
        self._deadlines, self._block = peer.run.spec.deadlines, peer.clock.block_seconds
        self._fragments = len(peer.rule.layout.fragments)
        self._path = peer.settings.folder / TIP_FILE
        self._term: Term | None = None
        self._latest: Signed[Record] | None = None
        self._written = Signal()
        self._writing = asyncio.Lock()
        self._now = asyncio.get_running_loop().time
        self._yields_until = 0.0
        self._yielded_to: Slot | None = None
        self._refreshed_at: float = -math.inf
        """After a restart we can replay nobody until the next refresh, so one comes at once."""
        self._timeouts = 0
        self._reseated_at = self._now()
        self._unsealed: dict[int, str] = {}
        """For the last stretches of a round's length in which syncs ended: the seal's record."""
        self._merging: Collection[str] = ()

    @property
    def leads(self) -> bool:
        tip = self._log.tip
        return bool(self._log.open) and (tip.hotkey, tip.term) == (self._peer.me, self._term)

    async def run(self) -> None:
        def is_ours() -> bool:
            number = self._run.round_at(self._clock.block)
            return bool(self._log.base) and may_go_on(
                self._run, self._peer.me, self._log.tip, number
            )

        while True:
            await self._log.changed.wait_for(is_ours)
            try:
                if self._now() < self._yields_until:
                    await asyncio.sleep(self._yields_until - self._now())
                elif self.leads and self._is_paused() and not self._merging:
                    await asyncio.sleep(self._block)
                elif self.leads:
                    await self._next()
                else:
                    await self._catch_up_with_records(hand_over=False)
                    await self._write(lambda: is_ours() and not self.leads, slot=self._own_slot())
            except (UnavailableError, InvalidError, OSError) as error:
                log.error("could not write the next record: %s", error)
                await asyncio.sleep(self._block)

    async def answer_record(self, caller: str, request: Request) -> bytes:
        def is_news() -> bool:
            latest = self._latest
            return latest is not None and self.leads and latest.ref.digest != request.digest

        self.planner.hear(caller, request.round, request.wait)
        await long_poll(self._written, is_news)
        assert self._latest
        return self._latest.blob

    async def answer_tip(self, caller: str, request: Request) -> bytes:
        """A slot's owner that is about to take over gets one moment in which we write nothing."""
        now = self._clock.block + 1  # its clock may be a block ahead
        round = self._run.round(self._run.round_at(now))
        slot, is_open = round.slot_of(caller), not self._peer.view.has_settled(round)
        if request.wait and is_open and slot and slot.start <= now and slot != self._yielded_to:
            self._yielded_to = slot
            self._yields_until = self._now() + 2 * self._deadlines.stride * self._block
        async with self._writing:
            return await self._peer.sync_server.answer_tip(caller, request)

    async def take_over(self, slot: Slot) -> None:
        """Unless that would drop the records of a live coordinator that we must trust."""
        is_behind = not self.leads and not await self._catch_up_with_records(hand_over=True)
        if is_behind and self._run.quorum(self._run.round_at(slot.start)) == 1:
            log.warning("we lack another coordinator's records, and leave it our slot")
            return
        self._yields_until = 0.0
        if not self.leads:
            self.planner.assume_caught_up(self._log.tip, self._now() - 2 * self._block)
        await self._write(lambda: self._log.tip.term[0] <= slot.start, slot=slot.start)

    async def merge(self, hotkeys: Collection[str]) -> None:
        """Wait for an outer step that holds these members' work so far, within `collect`.

        One that is in no sync yet gets half of `reduce` more, unless it has missed some and was
        not in the last seal either. It may have been refused a seat, or take very long steps.
        """
        planner, by = self.planner, self._clock.block + self._deadlines.collect
        planner.wait_again_for(hotkeys)
        first = self._log.tip.syncs + len(self._log.open)

        def lacking(since: int, fragments: int) -> list[str]:
            later = (e for e in self._log.entries if e.record.message.syncs > since)
            merged = Tally.of(later).fragments
            working = set(planner.with_work(self._log.tip) if self.leads else ())
            return [key for key in hotkeys if key in working and len(merged[key]) < fragments]

        def is_hopeless(key: str) -> bool:
            base = self._log.base
            return planner.has_missed(key) and not (base and key in base.message.members)

        if self._is_paused():  # Only newcomers need a sync to get on the seal.
            known = Tally.of(self._log.entries).fragments
            hotkeys = [key for key in hotkeys if len(known[key]) < self._fragments]
        self._merging = hotkeys
        try:
            async with self._clock.until(by):
                await self._changes(lambda: not lacking(first, self._fragments))
            async with self._clock.until(by + self._deadlines.reduce // 2):
                await self._changes(lambda: all(map(is_hopeless, lacking(0, 1))))
        finally:
            self._merging = ()

    async def close(self, round: Round, entropy: str) -> Entry | None:
        """Have everybody store the state, and seat the next round. None if we no longer lead."""
        self.planner.reseat(self._reseated_at, entropy)
        self._reseated_at = self._now()
        return await self._write(lambda: self.leads, closes=round.number)

    async def undo(self) -> None:
        """Go on from the last seal, as if no record had followed it."""
        await self._write(lambda: self.leads, slot=self._own_slot(), after=self._log.start)

    def _is_paused(self) -> bool:
        return list(self._unsealed.values()).count(self._log.start.digest) > UNSEALED_ROUNDS

    def _note_unsealed(self) -> None:
        """By our own clock, since the chain's may be what has stopped."""
        stretch = int(self._now() / (self._run.spec.blocks_per_round * self._block))
        self._unsealed[stretch] = self._log.start.digest
        self._unsealed = dict([*self._unsealed.items()][-UNSEALED_ROUNDS - 1 :])

    def _own_slot(self) -> int:
        return self._log.tip.term[0]

    async def _changes(self, condition: Callable[[], object]) -> None:
        while not condition():
            await first_of(
                self._log.changed.wait_for(condition), self.planner.changed.wait_for(condition)
            )

    async def _next(self) -> None:
        """End the first open sync; or plan it anew, if most whom it waits for have no work."""
        planner, plan = self.planner, self._log.open[0]

        def is_open() -> bool:
            return self.leads and self._log.open[0] == plan and self._now() >= self._yields_until

        started = self._follower.opened.wait_for(lambda: plan.id in self._follower.syncs)
        await first_of(started, self._changes(lambda: not is_open()))
        if (sync := self._follower.syncs.get(plan.id)) is None:
            return
        expected = set(sync.roster.hotkeys(plan.expected))

        def is_in_vain() -> bool:
            if not self.leads:
                return False
            planner.seat_newcomers()
            present = planner.with_work(self._log.tip)
            are_few = 2 * len(expected.intersection(present)) < max(len(expected), 1)
            return bool(present) and are_few and not sync.results

        await first_of(
            self._await_results(sync), self._changes(lambda: not is_open() or is_in_vain())
        )
        if is_in_vain():
            if not expected:
                await self._let_others_ask()
            await self._write(is_open, replan=True)
        elif entry := await self._write(is_open, done=sync):
            planner.note(sync, entry)
            self._note_unsealed()

    async def _let_others_ask(self) -> None:
        """Miners begin at the same block, and tell us within the next. The first to ask would
        otherwise be the only reducer, and all would fetch whole fragments over its one link."""
        view, heard = self._peer.view, self.planner.heard

        def all_have() -> bool:
            miners = (key for key in view.commitments if not view.is_validator(key))
            return all(key in heard and heard[key].has_work for key in miners)

        with suppress(TimeoutError):
            async with asyncio.timeout(2 * self._block):
                await self.planner.changed.wait_for(all_have)

    async def _await_results(self, sync: Sync) -> None:
        planner, parts = self.planner, set(range(len(sync.parts)))
        patience = (self._deadlines.collect + self._deadlines.reduce) * self._block

        def has_begun() -> bool:
            return bool(sync.results) or sync.failed == parts

        async def time_out() -> None:
            """Only while somebody has work; and ever later, in case the links need longer."""
            await planner.changed.wait_for(lambda: self.leads and planner.with_work(self._log.tip))
            longest = 2 * self._run.spec.blocks_per_round * self._block
            await asyncio.sleep(min(patience * 2 ** min(self._timeouts, 8), longest))

        await first_of(sync.changed.wait_for(has_begun), time_out())
        self._timeouts = 0 if sync.results else self._timeouts + (not has_begun())
        if sync.results:
            await sync.wait_for_results(parts, patience, slack=1.0)
        # Or a few members that were quicker after some hiccup would leave the rest behind for good.
        since = self._now() - patience
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._changes(
                    lambda: not self.leads or planner.most_keep_up(self._log.tip, since)
                )

    async def _write(
        self,
        may: Callable[[], bool],
        *,
        slot: int | None = None,
        after: Mark | None = None,
        done: Sync | None = None,
        replan: bool = False,
        closes: int | None = None,
    ) -> Entry | None:
        """Sign the next record, if we still `may`, and apply it. A `slot` starts a term."""
        async with self._writing:
            if self._log.base is None or not may():
                return None
            tip, term = after or self._log.tip, self._term or (0, 0)
            # Not so if the log has gone back, or has yet to apply our last record.
            goes_on = self._latest is not None and self._latest.ref.digest == tip.digest
            if slot is not None or not goes_on:
                slot, last = term[0] if slot is None else slot, self._log.tip.term
                since = max(term[1], last[1] if last[0] == slot else 0) + 1
                term = slot, max(self._clock.block, since)
            plans = self._log.open if goes_on and not replan else ()
            results = self.choose(done) if done else {}
            steps = tip.steps + usual_steps_of(results.values())
            syncs = tip.syncs + (done is not None)
            record = Record(
                run=self._run.id,
                hotkey=self._peer.me,
                era=self._log.era,
                term=term,
                number=tip.number + 1,
                previous=tip.digest,
                syncs=syncs,
                steps=steps,
                done=done.plan if done else None,
                missing=bitmap(set(range(len(done.parts))) - results.keys()) if done else "0",
                listing=digest_of(done.listing(results).blob) if done else None,
                open=self._plans(tip, syncs, [each for each in plans if each.sync >= syncs]),
                refresh=self._is_refresh_due(steps),
                closes=closes,
            )
            return await asyncio.shield(
                self._publish(self._peer.signer.sign(record), done, results)
            )

    def choose(self, sync: Sync) -> Mapping[int, Reduced]:
        """The results that count."""
        return within_bounds(self._run, sync.results, RMS_SLACK)

    async def _publish(
        self, record: Signed[Record], sync: Sync | None, results: Mapping[int, Reduced]
    ) -> Entry | None:
        self._term, self._latest = record.message.term, record
        self._written.notify()
        await self._follower.append(record, sync, results, Mark.of(record))
        self._written.notify()
        with suppress(OSError):  # a full disk is reported where it matters
            stored.save(_Tip(digest=record.ref.digest), self._path, durable=False)
        return self._log.entry(record.ref.digest)

    def _plans(self, tip: Mark, syncs: int, kept: list[Plan]) -> tuple[Plan, ...]:
        self.planner.seat_newcomers()
        self.planner.choose_standby()
        roster = self._follower.know(self.planner.roster)
        numbers = range(syncs + len(kept), syncs + min(OPEN_SYNCS, self._fragments))
        return (*kept, *(self.planner.plan(number, tip, roster) for number in numbers))

    def _is_refresh_due(self, steps: int) -> bool:
        inner, count = self._run.spec.inner, self._fragments
        if not steps:  # Miners measure the first factors by themselves.
            self._refreshed_at = 0
        gap = refresh_gap(steps // count, inner.batch_size, inner.sequence_length)
        if inner.optimizer != "kron" or abs(steps - self._refreshed_at) < gap * count:
            return False
        self._refreshed_at = steps
        return True

    async def _catch_up_with_records(self, *, hand_over: bool) -> bool:
        """Go to the last record that we can get: from our disk, coordinators or members.

        False if another coordinator has shown us a later one, or may have one while we are cut off.
        """
        peer, writer = self._peer, self._log.tip.hotkey
        if self._term is None:  # a term of this block may be one that we used before a restart
            await asyncio.sleep(self._block)
        with suppress(UnavailableError, InvalidError):
            if saved := stored.load(_Tip, self._path):
                blob = await peer.store.read(saved.digest)
                await self._follower.adopt(open_signed(Record, blob, self._run.id), peer.me)
        offers: list[tuple[Signed[Record], str]] = []

        async def ask(hotkey: str) -> None:
            with suppress(UnavailableError, InvalidError):
                blob = await peer.rpc.ask(hotkey, Request(Kind.TIP, wait=hand_over), Record.LIMIT)
                offers.append((open_signed(Record, blob, self._run.id), hotkey))

        heard, draw = self.planner.heard, random.Random(f"{peer.me}{self._clock.block}")
        members = sorted(draw.sample(sorted(heard), len(heard)), key=lambda k: -heard[k].number)
        asked = {writer, *self._run.spec_for(self._run.round_at(self._clock.block)).coordinators}
        with suppress(TimeoutError):
            async with asyncio.timeout(self._deadlines.stride * self._block):
                await all_of(*map(ask, sorted({*asked, *members[:MEMBERS_ASKED]} - {peer.me})))
        # In a slot, another coordinator could hold us up with records that it serves slowly.
        blocks = self._deadlines.collect if hand_over else self._run.spec.blocks_per_round
        for record, holder in sorted(offers, key=lambda e: Mark.of(e[0]).rank, reverse=True):
            with suppress(UnavailableError, InvalidError, TimeoutError):
                async with asyncio.timeout(blocks * self._block):
                    await self._follower.adopt(record, holder)
        lately = self._now() - self._deadlines.slot * self._block
        if (
            not offers
            and writer != peer.me
            and heard
            and all(e.time < lately for e in heard.values())
        ):
            return False
        ranks = (Mark.of(record).rank for record, holder in offers if holder in asked)
        return all(rank <= self._log.tip.rank for rank in ranks)
