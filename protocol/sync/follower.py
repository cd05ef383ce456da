"""Following the records: running the syncs that they open, and applying those that they end.

We ask every coordinator for news, each on its own, so none can keep us from hearing another. Only
the one that is sequencing answers. Its record names the one before it, and we walk back to one that
we have. Usually that is our tip.

Who may write a record follows from the chain, with no election. The coordinator that wrote the last
record may write the next. And the owner of a slot may take over once that slot has come with no
seal anchored, which starts a later term. If it goes on from an earlier record than our tip, we go
back. The next seal settles any doubt, since it names a record.

Where coordinators vote, one of them may lie. So nobody follows one that reduces for itself, or
drops the records which another wrote before the boundary. That round falls to the next slot.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from protocol.base.errors import InvalidError, NotFoundError, RefusedError, UnavailableError
from protocol.base.signing import digest_of
from protocol.base.tasks import Signal, all_of, cancel, first_of, in_background
from protocol.messages import BlobRef, Signed, open_signed
from protocol.messages.records import LIST_LIMIT, Mark, Plan, Record, Roster, open_list
from protocol.run import Run
from protocol.state.chain_view import ChainView
from protocol.swarm.requests import MAX_RECORDS, Kind, Request
from protocol.sync.complaining import Complainer
from protocol.sync.log import Log, usual_steps_of
from protocol.sync.sync import Context, Reduced, Source, Sync, parts_of

log = logging.getLogger(__name__)

MAX_BACKLOG = 2**16
"""Records between our tip and the coordinator's."""
FETCHED_AHEAD = 3
"""Syncs of a backlog whose results travel while we apply an earlier one."""
KEPT_OUTER_STEPS = 2
"""For how long, at least, we serve an ended sync's results, and its inputs to validators."""
RMS_SLACK = 2
"""A coordinator drops a result that is this many times too long, by the steps that most reducers
name. Followers allow as much again, so that rounding never sets them against an honest one."""


def may_go_on(run: Run, hotkey: str, mark: Mark, number: int) -> bool:
    """Whether that hotkey may write the record after `mark` with no slot, in that round."""
    coordinators = run.spec_for(number).coordinators
    return hotkey == (mark.hotkey if mark.hotkey in coordinators else coordinators[0])


def within_bounds(run: Run, results: Mapping[int, Reduced], slack: float) -> dict[int, Reduced]:
    """Followers see only the results that stay, so the bound is by the steps that those name."""
    limit = slack * run.max_rms(usual_steps_of(results.values()) or 1)
    kept = {index: each for index, each in results.items() if each.rms <= limit}
    return kept if len(kept) == len(results) else within_bounds(run, kept, slack)


class Follower:
    def __init__(self, context: Context, view: ChainView, log: Log) -> None:
        self.source: Source | None = None
        self.make_sync: Callable[[Plan, Roster, Context], Sync] = Sync
        self.on_applied: Callable[[Sync, Sequence[int]], None] = lambda sync, named: None
        """With the parts that have results."""
        self.syncs: OrderedDict[str, Sync] = OrderedDict()
        """By plan: the open ones, and the last that have ended."""
        self.forks: dict[str, tuple[Signed[Record], Signed[Record]]] = {}
        """By coordinator: two records that it signed with one term and number."""
        self.opened = Signal()
        self._context, self._run, self._clock = context, context.run, context.clock
        self._view = view
        self._log = log
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._held: list[str] = []
        self._over: set[str] = set()
        """The plans that the last records which we have heard of end."""
        self._inherited: set[str] | None = None
        """The plans that were open when we came. Reducers may hold what an earlier process of ours
        sent for them, and a replay would take that for ours. So we pass."""
        self._rosters: OrderedDict[str, Roster] = OrderedDict()
        self._complainer = Complainer(context, view)

    async def run(self) -> None:
        try:
            await all_of(
                self._keep_syncs_open(), self._follow_coordinators(), self._complainer.run()
            )
        finally:
            await cancel(*self._tasks.values())

    async def adopt(self, offered: Signed[Record], holder: str) -> bool:
        """Go to that record, if it is ahead of our tip. `holder` has it and all before it."""
        rank, ours = Mark.of(offered), self._log
        self._note_fork(offered)
        if self._inherited is None:
            self._inherited = {plan.id for plan in offered.message.open}
        if rank == ours.tip and not ours.open and offered.message.open:
            await self._learn_rosters(offered.message, holder)
            await ours.reopen(offered)
            return True
        if rank.rank <= ours.tip.rank:
            return False
        chain = await self._back_to_ours(offered, holder)
        await self._check_branch(chain)
        self._over = {each.message.done.id for each in chain if each.message.done}
        for place, record in enumerate(chain, 1):
            if (previous := ours.mark(record.message.previous)) is None:
                return False
            if not ours.entry(record.ref.digest):
                later = chain[place : place + FETCHED_AHEAD]
                with self._running(self._next_plans(record.message, later)):
                    await self._apply(record, previous, holder, rank)
        return True

    async def append(
        self, record: Signed[Record], sync: Sync | None, results: Mapping[int, Reduced], rank: Mark
    ) -> None:
        """See `Log.append`."""
        is_new = not self._log.entry(record.ref.digest)
        await self._log.append(record, sync, results, rank, self._clock.block)
        if sync and is_new and self._log.entry(record.ref.digest):
            self.on_applied(sync, list(results))
            self._complainer.note(sync, list(results), record.message.hotkey)

    def know(self, roster: Roster) -> str:
        """Returns its digest."""
        digest = BlobRef.of(roster.blob).digest
        self._rosters[digest] = roster
        self._rosters.move_to_end(digest)
        while len(self._rosters) > 8:
            self._rosters.popitem(last=False)
        with suppress(OSError):
            self._context.fetcher.store.put(roster.blob, digest)
        self._context.fetcher.store.hold("rosters", self._rosters)
        return digest

    def is_seated(self, hotkey: str) -> bool:
        return any(hotkey in self.syncs[plan].roster.places for plan in self._tasks)

    async def _follow_coordinators(self) -> None:
        def others() -> set[str]:
            current = self._run.coordinators_since(self._run.round_at(self._clock.block))
            return set(current) - {self._context.signer.address}

        async def follow(coordinators: set[str]) -> None:
            await all_of(*map(self._follow, sorted(coordinators)))
            await asyncio.Event().wait()

        while True:
            known = others()
            await first_of(follow(known), self._view.changed.wait_for(lambda: others() != known))  # noqa: B023

    async def _follow(self, coordinator: str) -> None:
        complaint = ""
        while True:
            await self._log.changed.wait_for(lambda: self._log.base)
            try:
                blob = await self._news_from(coordinator)
                if not blob or self._log.base is None:
                    continue
                if await self.adopt(open_signed(Record, blob, self._run.id), coordinator):
                    continue
            except InvalidError as error:
                if complaint != (complaint := str(error)):
                    log.warning("we do not follow coordinator %s: %s", coordinator, error)
            except (UnavailableError, OSError) as error:
                log.debug("could not follow %s: %s", coordinator, error)
            await asyncio.sleep(self._clock.block_seconds)

    async def _news_from(self, coordinator: str) -> bytes:
        """The question also tells it where we are, and whether we want a seat. So we ask again
        whenever that changes, and then this returns nothing."""

        def standing() -> tuple[str, bool]:
            tip = self._log.tip.digest if self._log.open else Request(Kind.RECORD).digest
            return tip, self.source is not None and self.source.has_work

        async def watch() -> bytes:
            while standing() == asked:
                await asyncio.sleep(self._clock.block_seconds)
            return b""

        asked = standing()
        request = Request(Kind.RECORD, asked[0], self._log.tip.number % 2**32, wait=asked[1])
        return await first_of(self._context.rpc.poll(coordinator, request, Record.LIMIT), watch())

    async def _back_to_ours(self, offered: Signed[Record], holder: str) -> list[Signed[Record]]:
        """Oldest first."""
        chain, run = [offered], dict[str, bytes]()
        while self._log.base and not self._log.mark((last := chain[-1].message).previous):
            if last.number <= self._log.start.number + 1 or len(chain) > MAX_BACKLOG:
                raise NotFoundError("its records do not lead back to our seal")
            lacking = min(last.number - self._log.tip.number - 1, MAX_RECORDS)
            if lacking > 1 and last.previous not in run:
                run = await self._run_of_records(last.previous, lacking, holder)
            blob = run.get(last.previous) or await self._record(last.previous, holder)
            chain.append(open_signed(Record, blob, self._run.id))
            self._note_fork(chain[-1])
        return chain[::-1]

    async def _run_of_records(self, digest: str, count: int, holder: str) -> dict[str, bytes]:
        """By digest. With a round trip for each, new records could come faster than old ones."""
        if not self._context.fetcher.store.has(digest):
            with suppress(NotFoundError, RefusedError):
                request = Request(Kind.RECORDS, digest, count)
                reply = await self._context.rpc.ask(holder, request, count * (Record.LIMIT + 1))
                return {digest_of(blob): blob for blob in reply.split(b"\0", count)}
        return {}

    def _note_fork(self, theirs: Signed[Record]) -> None:
        place = theirs.message.number - self._log.start.number - 1 if self._log.base else -1
        if 0 <= place < len(self._log.entries):
            ours = self._log.entries[place].record
            one, other = ((e.message.hotkey, e.message.era, e.message.term) for e in (ours, theirs))
            if one == other and ours.message != theirs.message:
                self.forks[theirs.message.hotkey] = ours, theirs

    async def _check_branch(self, chain: Sequence[Signed[Record]]) -> None:
        """All of it before we apply any, since we give up our own records on its tip's word."""
        ours, first = self._log, chain[0].message
        if (previous := ours.mark(first.previous)) is None:
            raise NotFoundError("we have left the record that it goes on from")
        plans = ours.open_after(first.previous)
        for record in chain:
            done = record.message.done
            if done and plans and done != plans[0]:
                raise InvalidError(f"record {record.message.number} ends a sync that was not open")
            await self._check(record.message, previous)
            previous, plans = Mark.of(record), record.message.open
        if not ours.entry(chain[0].ref.digest) and self._drops_anothers(first):
            raise InvalidError(f"its record {first.number} drops another coordinator's records")

    def _drops_anothers(self, record: Record) -> bool:
        """Only until the round after our seal ends, or a disagreement could last for ever."""
        run, ours = self._run, self._log
        round = run.round(ours.base.message.round + 1 if ours.base else 1)
        if run.quorum(round.number) == 1 or self._view.has_settled(round):
            return False
        dropped = ours.entries[len(ours.up_to(record.previous)) :]
        return any(
            each.block < round.boundary and each.record.message.hotkey != record.hotkey
            for each in dropped
        )

    async def _check(self, record: Record, previous: Mark) -> None:
        run, (start, since) = self._run, record.term
        if record.era != self._log.era:
            raise NotFoundError("one of us has not heard of the owner's rollback yet")
        counts = previous.number + 1, previous.syncs + (record.done is not None)
        if (record.number, record.syncs) != counts or record.term < previous.term:
            raise InvalidError(f"record {record.number} does not follow the one that it names")
        if not 0 < len(record.open) <= len(self._context.rule.layout.fragments):
            raise InvalidError(f"record {record.number} opens no sync, or two of one fragment")
        if since > self._clock.block + run.spec.blocks_per_round:
            raise NotFoundError(f"its term begins at block {since}, which we have not seen")
        if start == previous.term[0]:
            number = run.round_at(self._clock.block)
            if record.hotkey != previous.hotkey and not may_go_on(
                run, record.hotkey, previous, number
            ):
                raise InvalidError("it writes records, and has not taken over in a slot")
            return
        round = run.round(run.round_at(start))
        slot = round.slot_of(record.hotkey)
        if not slot or slot.start != start or self._clock.block + run.spec.deadlines.slot < start:
            raise InvalidError(f"it takes over at block {start}, where it has no slot")
        await self._view.head_at(start)
        is_at_head = self._log.base and self._log.base.ref.digest == self._view.head.digest
        if is_at_head and self._view.head.round >= round.number:
            raise InvalidError(f"it takes over round {round.number}, which is sealed")

    async def _apply(self, signed: Signed[Record], previous: Mark, holder: str, rank: Mark) -> None:
        record, sync, results = signed.message, None, {}
        await self._learn_rosters(record, holder)
        if record.done:
            sync = self._start(record.done, await self._roster(record.done, holder))
            with self._running([record.done]):
                results = await sync.settle(record, holder)
        if within_bounds(self._run, results, RMS_SLACK**2).keys() != results.keys():
            raise InvalidError(f"record {record.number} names a result that no honest work gives")
        if record.steps != previous.steps + usual_steps_of(results.values()):
            raise InvalidError(f"record {record.number} counts other steps than its results name")
        await self.append(signed, sync, results, rank)

    async def _learn_rosters(self, record: Record, holder: str) -> None:
        is_voted = self._run.quorum(self._run.round_at(max(record.term))) > 1
        for plan in (*record.open, *filter(None, [record.done])):
            parts = parts_of(plan, await self._roster(plan, holder), self._context.rule.layout)
            if is_voted and any(part.reducer == record.hotkey for part in parts):
                raise InvalidError(f"in record {record.number} it makes itself a reducer")

    async def _roster(self, plan: Plan, holder: str) -> Roster:
        if plan.roster not in self._rosters:
            fetcher = self._context.fetcher
            try:
                blob = await fetcher.store.read(plan.roster)
            except NotFoundError:
                blob = await fetcher.broadcast(holder, plan.roster, LIST_LIMIT)
            self.know(roster := open_list(Roster, blob))
            fetcher.relay = roster.relay_of(self._context.signer.address)
        self._rosters.move_to_end(plan.roster)
        return self._rosters[plan.roster]

    async def _record(self, digest: str, holder: str) -> bytes:
        fetcher = self._context.fetcher
        with suppress(NotFoundError):
            return await fetcher.store.read(digest)
        return await fetcher.download(holder, Request(Kind.BLOB, digest, wait=True), Record.LIMIT)

    def _start(self, plan: Plan, roster: Roster, *, is_open: bool = False) -> Sync:
        if plan.id not in self._tasks:
            self.syncs[plan.id] = sync = self.make_sync(plan, roster, self._context)
            sync.was_open, sync.passes = is_open, plan.id in (self._inherited or ())
            self._tasks[plan.id] = in_background("a sync", sync.run(self.source))
            self.opened.notify()
        return self.syncs[plan.id]

    def _next_plans(self, record: Record, later: Sequence[Signed[Record]]) -> list[Plan]:
        """The syncs that need not wait until that record is applied, or one late result would idle
        the link. Of a backlog, the next ones. Else those that it opens for other fragments."""
        if later or record.previous != self._log.tip.digest:
            return [each.message.done for each in later if each.message.done]
        fragments = len(self._context.rule.layout.fragments)
        return [plan for plan in record.open if plan.sync + 1 < record.syncs + fragments]

    @contextmanager
    def _running(self, plans: Sequence[Plan]) -> Iterator[None]:
        """Whether or not our tip has them open."""
        plans = [plan for plan in plans if plan.roster in self._rosters]
        for plan in plans:
            self._start(plan, self._rosters[plan.roster], is_open=plan.id not in self._over)
            self._held.append(plan.id)
        try:
            yield
        finally:
            for plan in plans:
                self._held.remove(plan.id)

    async def _keep_syncs_open(self) -> None:
        kept = KEPT_OUTER_STEPS * len(self._context.rule.layout.fragments) + 2
        while True:
            entries = self._log.entries
            plans = {plan.id: plan for plan in self._log.open if plan.roster in self._rosters}
            for name in self._tasks.keys() - plans.keys() - set(self._held):
                self._tasks.pop(name).cancel()
                self.syncs[name].end()
            for plan in plans.values():
                self._start(plan, self._rosters[plan.roster], is_open=plan.id not in self._over)
            for name in [name for name in self.syncs if name not in self._tasks][:-kept]:
                if (self.syncs[name].kept_until or 0) < asyncio.get_running_loop().time():
                    del self.syncs[name]
                elif self.source:  # A validator's own checks may still need its results.
                    self.syncs[name].keep_only_inputs()
            await self._log.changed.wait_for(lambda: self._log.entries is not entries)  # noqa: B023
