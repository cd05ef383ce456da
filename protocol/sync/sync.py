"""One sync, from send to apply, as one peer takes part in it.

A record opens the sync with a plan, which cuts one fragment into a part for each reducer. Then:

1. **Send.** Each member cuts its progress on the fragment, rounds it, and signs each part.
2. **Reduce.** Each reducer pulls its part from the members, waits a little for stragglers, clips,
   averages, and signs the result with who is in it.
3. **Gather.** Everybody pulls the results from the reducers.
4. **Settle.** The coordinator's next record says which results count. A peer that lacks one, or was
   given another, fetches it from elsewhere.
5. **Apply.** The log takes the outer step, and each miner moves its weights by as much.

Training goes on throughout. A member that comes too late for a part, or whose part has no result,
loses nothing: that progress stays in its weights, and goes with its next send.

Every peer applies exactly the bytes that the record names, so all hold the same weights. Nothing
here trusts a single peer. What cannot be checked at once is signed, and validators sample it.
"""

import asyncio
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from torch import Tensor

from protocol.base.errors import InvalidError, NotFoundError, OwnFaultError, UnavailableError
from protocol.base.reasons import Code
from protocol.base.signing import digest_of
from protocol.base.tasks import Signal, all_of, first_of
from protocol.messages import BlobRef, Signer
from protocol.messages import parts as wire
from protocol.messages.parts import Contribution, PartId, Result
from protocol.messages.records import (
    LIST_LIMIT,
    Listed,
    Listing,
    Plan,
    Record,
    Roster,
    open_list,
    places_in,
)
from protocol.run import Run
from protocol.state.clock import Clock
from protocol.swarm.fetching import Fetcher
from protocol.swarm.requests import Kind, Request
from protocol.swarm.rpc import Rpc
from protocol.sync.reduced import ReducedPlans
from protocol.sync.waiting import count_arrived, last_to_come, wait_for_most
from protocol.update.layout import Layout, Span
from protocol.update.mean import usual_steps
from protocol.update.rule import Sent, UpdateRule

log = logging.getLogger(__name__)

_PASSES = 3


class Progress(NamedTuple):
    """A member's unsent work on one fragment, with a gradient's sign."""

    values: Tensor | None
    steps: int
    at: int


class Source(Protocol):
    """A miner, as a sync sees it."""

    @property
    def has_work(self) -> bool: ...

    async def progress(self, fragment: int) -> Progress:
        """Returns once there is some to send."""


@dataclass(frozen=True)
class Context:
    run: Run
    rule: UpdateRule
    signer: Signer
    clock: Clock
    rpc: Rpc
    fetcher: Fetcher
    reduced: ReducedPlans
    withholders: set[str] = field(default_factory=set)
    """Reducers whose last result we had to fetch elsewhere. We do not wait for their next."""


class Part(NamedTuple):
    span: Span
    reducer: str


class Reduced(NamedTuple):
    """A result that has been checked."""

    result: Result
    rms: float


def parts_of(plan: Plan, roster: Roster, layout: Layout) -> list[Part]:
    """Reducers move on by one with each outer step, so that none holds the same weights twice."""
    outer_step, fragment = divmod(plan.sync, len(layout.fragments))
    seats = [roster.seats[place] for place in places_in(plan.reducers, len(roster.seats))]
    if not (seats := [seat for seat in seats if seat.share]):
        return [Part(layout.fragments[fragment], roster.standby)]
    seats = seats[(turn := outer_step % len(seats)) :] + seats[:turn]
    spans = layout.cut(layout.fragments[fragment], [seat.share for seat in seats])
    return [Part(span, seat.hotkey) for span, seat in zip(spans, seats, strict=True) if span.size]


class Sync:
    def __init__(self, plan: Plan, roster: Roster, context: Context) -> None:
        self.plan, self.roster = plan, roster
        self.fragment = plan.sync % len(context.rule.layout.fragments)
        self.parts = parts_of(plan, roster, context.rule.layout)
        self.sent: Progress | None = None
        self.contributions: Sequence[Contribution] = ()
        """Ours, by part."""
        self.inputs: dict[int, list[Contribution]] = {}
        """For the part that we reduce, what we merged."""
        self.results: dict[int, Reduced] = {}
        self.failed: set[int] = set()
        """The parts whose reducer refused us, was gone, or gave us something invalid."""
        self.served: dict[int, float] = {}
        """The parts whose reducer gave us a result itself, with the loop's time of that."""
        self.contradictions: dict[int, Result] = {}
        """Results that their reducers signed beside those that count."""
        self.was_open = False
        """Whether we heard of it before it was over."""
        self.passes = False
        """Whether we send no steps, whatever we have."""
        self.kept_until: float | None = None
        """Once it has ended, the loop's time until which every peer keeps its bytes."""
        self.changed = Signal()
        self.offered = Signal()
        """For what we serve. Every member waits for that, and must not wake for each result."""
        self.began = asyncio.get_running_loop().time()
        self._context = context
        self._me, self._rule = context.signer.address, context.rule
        self._block = context.clock.block_seconds
        self._wait = wire.NO_WAIT

    async def run(self, source: Source | None) -> None:
        """Until the sync is settled, when it is cancelled."""
        is_ours = [part.reducer == self._me for part in self.parts]
        if not self.was_open:  # Its record has come, so any result of ours would be too late.
            self.failed.update(i for i, ours in enumerate(is_ours) if ours)
            self._offer()
        await all_of(
            self._send(source if self.was_open else None),
            *(self._reduce(i) for i, ours in enumerate(is_ours) if ours and self.was_open),
            *(self._gather(i) for i, ours in enumerate(is_ours) if not ours),
        )

    def end(self) -> None:
        """Keep only the bytes, for those who are behind."""
        kept = self._context.run.spec.deadlines.collect * self._block
        self.sent, self.kept_until = None, asyncio.get_running_loop().time() + kept
        self._offer()

    def keep_only_inputs(self) -> None:
        """Validators may still ask for those. The results that count are in the log's store."""
        self.contributions, self.results, self.contradictions = (), {}, {}

    def part_id(self, index: int) -> PartId:
        return PartId(self._context.run.id, self.plan.id, index)

    def _offer(self) -> None:
        self.offered.notify()
        self.changed.notify()

    # Send

    async def _send(self, source: Source | None) -> None:
        if source and self._me in self.roster.places:
            progress = Progress(None, 0, 0) if self.passes else await source.progress(self.fragment)
            self.contributions = await asyncio.to_thread(self.sign, progress)
            self.sent = progress
            self._offer()

    def sign(self, progress: Progress) -> list[Contribution]:
        fragment, (values, steps, at) = self._rule.layout.fragments[self.fragment], progress
        signed = []
        for index, (span, _) in enumerate(self.parts):
            own = None if values is None else values[span.within(fragment).slice]
            payload = b"" if own is None else self._rule.encode(span, own)
            signed.append(
                wire.sign_contribution(
                    self._context.signer, self.part_id(index), steps, at, payload
                )
            )
        return signed

    # Reduce

    async def _reduce(self, index: int) -> None:
        arrived: dict[str, Contribution] = {}
        came_at: dict[str, float] = {}
        failed: set[str] = set()
        passed: set[str] = set()
        """Those with nothing to add. They count neither for a majority nor against one."""
        changed, expected = Signal(), set(self.roster.hotkeys(self.plan.expected))

        async def collect(member: str) -> None:
            def note_failure() -> None:
                failed.add(member)
                changed.notify()

            try:
                sent = await self._contribution_of(member, index, note_failure)
            except InvalidError as error:
                log.debug("sync %d: we leave %s out: %s", self.plan.sync, member, error)
                failed.add(member)
            else:
                if sent.steps:
                    arrived[member], came_at[member] = sent, asyncio.get_running_loop().time()
                else:
                    passed.add(member)
                    expected.discard(member)
            changed.notify()

        async def collect_all() -> None:
            await all_of(*map(collect, self.roster.places))
            await asyncio.Event().wait()

        def has_half() -> bool:
            came, alive = count_arrived(expected, arrived, failed)
            return 2 * came >= alive

        async def close() -> None:
            await changed.wait_for(lambda: arrived or passed)
            # A quick minority starts no deadline. Those who send nothing for a round are left out.
            with suppress(TimeoutError):
                async with asyncio.timeout(self._context.run.spec.blocks_per_round * self._block):
                    await changed.wait_for(has_half)
            await wait_for_most(
                *(changed, expected, arrived, failed),
                since=self.began,
                least_grace=self._block,
                slack=0.5,
                patience=self._context.run.spec.deadlines.collect * self._block,
            )

        await first_of(collect_all(), close())
        if last := last_to_come(came_at, sorted(expected - failed)):
            self._wait = wire.Wait(self.roster.places[last[0]], min(int(1000 * last[1]), 2**32 - 1))
        merged = {key: arrived[key] for key in self.roster.places if key in arrived}
        if self._context.reduced.note(self.plan.id, is_inherited=self.passes):
            self.results[index] = await asyncio.to_thread(self.merge, index, merged)
        else:
            self.failed.add(index)
        self._offer()

    async def _contribution_of(
        self, member: str, index: int, on_failure: Callable[[], None]
    ) -> Contribution:
        span = self.parts[index].span
        if member == self._me:
            await self.offered.wait_for(lambda: self.contributions)
            contribution = self.contributions[index]
        else:
            limit = wire.CONTRIBUTION_HEADER + self._rule.payload_length(span)
            blob = await self._pull(member, Kind.CONTRIBUTION, index, limit, on_failure)
            contribution = wire.open_contribution(blob, self.part_id(index), member)
        try:
            if contribution.steps:
                self._rule.check(span, contribution.payload)
        except InvalidError as error:
            if error.cause.code is not Code.ALL_ZERO:
                raise
            return replace(contribution, steps=0)  # as of rows that none of its tokens reached
        return contribution

    def merge(self, index: int, merged: dict[str, Contribution]) -> Reduced:
        """`merged` is in roster order."""
        self.inputs[index] = inputs = list(merged.values())
        steps, payload = self.add_up(index, inputs)
        members = [self.roster.places[member] for member in merged]
        where, digest = self.part_id(index), wire.inputs_digest(inputs)
        signer = self._context.signer
        signed = wire.sign_result(signer, where, steps, digest, members, payload, self._wait)
        return self._checked(index, signed)

    def add_up(self, index: int, inputs: Sequence[Contribution]) -> tuple[int, bytes]:
        """A result's steps and payload. Anybody who has the inputs gets the same."""
        if not inputs:
            return 0, b""
        sent = [Sent(each.payload, each.steps) for each in inputs]
        steps = usual_steps([each.steps for each in inputs])
        return steps, self._rule.reduce(
            self.parts[index].span, sent, self._context.run.max_rms(steps)
        )

    # Gather

    async def _gather(self, index: int) -> None:
        def note_failure() -> None:
            self.failed.add(index)
            self.changed.notify()

        reducer, limit = self.parts[index].reducer, self._result_limit(index)
        try:
            blob = await self._pull(reducer, Kind.RESULT, index, limit, note_failure)
            self.results[index] = await asyncio.to_thread(self.open_result, index, blob)
        except InvalidError as error:
            log.debug("sync %d: %s gave no valid result: %s", self.plan.sync, reducer, error)
            self.failed.add(index)
        else:
            self.failed.discard(index)
            self.served[index] = asyncio.get_running_loop().time()
        self.changed.notify()

    async def _pull(
        self, hotkey: str, kind: Kind, index: int, limit: int, on_failure: Callable[[], None]
    ) -> bytes:
        """One failure says little: a peer with no inbound port must call us first."""
        request, failures = Request(kind, self.plan.id, index), 0
        while True:
            try:
                return await self._context.rpc.poll(hotkey, request, limit)
            except OwnFaultError:
                pass
            except UnavailableError:
                if (failures := failures + 1) > 1:
                    on_failure()
            await asyncio.sleep(self._block * min(2**failures, 32) / 8)

    def open_result(self, index: int, blob: bytes) -> Reduced:
        result = wire.open_result(blob, self.part_id(index), self.parts[index].reducer)
        if max(result.members, default=-1) >= len(self.roster.seats):
            raise InvalidError("the result names a member that has no seat")
        return self._checked(index, result)

    def _checked(self, index: int, result: Result) -> Reduced:
        if not result.members:
            return Reduced(result, 0.0)
        return Reduced(result, self._rule.rms(self.parts[index].span, result.payload))

    def _result_limit(self, index: int) -> int:
        return wire.MAX_RESULT_HEADER + self._rule.result_length(self.parts[index].span)

    # Settle

    async def wait_for_results(self, parts: set[int], patience: float, slack: float) -> None:
        await wait_for_most(
            *(self.changed, parts, self.results, self.failed),
            since=self.began,
            least_grace=2 * slack * self._block,
            slack=slack,
            patience=patience,
        )

    def listing(self, results: Mapping[int, Reduced]) -> Listing:
        return Listing(
            results=tuple(
                Listed(
                    digest=results[index].result.digest,
                    length=len(results[index].result.blob),
                    **self.parts[index].span._asdict(),
                )
                for index in sorted(results)
            )
        )

    async def settle(self, record: Record, holder: str) -> dict[int, Reduced]:
        """By part, the results that the record names. `holder` has applied it."""
        named = set(range(len(self.parts))) - set(places_in(record.missing, len(self.parts)))
        was_applied = self._context.fetcher.store.has(record.listing or "")  # before a restart
        withholders = self._context.withholders
        if not was_applied and not self._is_settled(record, named):
            patience = self._context.run.spec.deadlines.reduce * self._block
            awaited = {i for i in named if self.parts[i].reducer not in withholders}
            await self.wait_for_results(awaited, patience, slack=0.5)
        if not self._is_settled(record, named):
            await self._mend(record, sorted(named), holder)
        if not self._is_settled(record, named):
            raise InvalidError("the record's listing does not fit its plan")
        withholders &= self.roster.places.keys() - {self.parts[i].reducer for i in self.served}
        if not was_applied:
            withholders |= {self.parts[i].reducer for i in named - {*self.served}} - {self._me}
        return {index: self.results[index] for index in sorted(named)}

    def _is_settled(self, record: Record, named: set[int]) -> bool:
        if not named <= self.results.keys():
            return False
        return digest_of(self.listing({i: self.results[i] for i in named}).blob) == record.listing

    async def _mend(self, record: Record, named: Sequence[int], holder: str) -> None:
        fetcher, store = self._context.fetcher, self._context.fetcher.store
        others = sorted(set(self.roster.hotkeys(self.plan.expected)) - {self._me})

        async def find(ref: BlobRef, but: str = "") -> bytes:
            """Members first, so that one reducer cannot send everybody to the coordinator."""
            able = [hotkey for hotkey in others if hotkey != but]
            spare = random.Random(self._me + ref.digest).sample(able, min(len(able), 1))
            with store.holding([ref.digest]):
                if not await fetcher.find(ref, [*spare, holder], _PASSES):
                    raise NotFoundError(f"nobody serves what record {record.number} names")
                return await store.read(ref.digest)

        async def mend(index: int, listed: Listed) -> None:
            if listed.length > self._result_limit(index):
                raise InvalidError("the record names a result that is too long")
            ours = self.results.get(index)
            if ours is None or ours.result.digest != listed.digest:
                blob = await find(listed, but=self.parts[index].reducer)
                theirs = await asyncio.to_thread(self.open_result, index, blob)
                if (ours := self.results.get(index)) and ours.result.digest != listed.digest:
                    self.contradictions[index] = ours.result
                mended[index] = theirs

        blob = await find(BlobRef(digest=record.listing or "", length=LIST_LIMIT))
        listing, mended = open_list(Listing, blob).results, dict[int, Reduced]()
        if len(listing) != len(named):
            raise InvalidError("the record's listing does not fit its plan")
        await all_of(*map(mend, named, listing))
        self.results |= mended
