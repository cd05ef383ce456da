"""Following the seals: joining the all-reduce when a coordinator offers one, and applying it once
the chain shows its anchor."""

import asyncio
import logging
from contextlib import suppress

from protocol.base.errors import InvalidError, RefusedError, UnavailableError, disk_trouble
from protocol.base.retry import retry
from protocol.base.tasks import Signal, cancel, first_of
from protocol.messages import Seal, Signed
from protocol.run import Round, Run
from protocol.state.archive import open_seal
from protocol.state.chain_view import ChainView
from protocol.state.journal import Journal
from protocol.swarm.allreduce import AllReduce, AllReduceContext
from protocol.swarm.catch_up import CatchUp
from protocol.swarm.requests import LONG_POLL_SECONDS, Kind, Request
from protocol.swarm.serving import BlobServer

log = logging.getLogger(__name__)

HELD = b"\1"


class Follower:
    def __init__(
        self,
        run: Run,
        view: ChainView,
        context: AllReduceContext,
        server: BlobServer,
        catch_up: CatchUp,
        journal: Journal,
    ) -> None:
        self.all_reduces: dict[tuple[int, str], AllReduce] = {}
        """By round and coordinator: each gets one chance a round."""
        self.joined = Signal()
        self._run = run
        self._view = view
        self._context = context
        self._state = context.state
        self._server = server
        self._catch_up = catch_up
        self._journal = journal

    async def answer_offer(self, caller: str, request: Request) -> bytes:
        now = self._run.round_at(self._context.clock.block)
        if not now <= request.round <= now + 1 or not self._run.round(request.round).slot_of(
            caller
        ):
            raise RefusedError(f"the caller may not seal round {request.round} now")
        all_reduce = self.all_reduces.get((request.round, caller))
        if all_reduce is None:
            asked = Request(Kind.BLOB, request.digest)
            blob = await self._context.fetcher.download(caller, asked, Seal.LIMIT)
            seal = open_seal(self._run, blob, request.round)
            if seal.message.hotkey != caller:
                raise InvalidError("the seal is not the caller's")
            await self._state.store.add(blob)
            if self._view.has_settled(self._run.round(request.round)):
                raise RefusedError("the round has settled")  # so nobody would run its all-reduce
            all_reduce = self.join(seal)
        if all_reduce.seal.ref.digest != request.digest:
            raise InvalidError("the caller has offered another seal for this round")
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS):
                await all_reduce.changed.wait_for(lambda: all_reduce.over)
        return HELD if all_reduce.held else b""

    def join(self, seal: Signed[Seal]) -> AllReduce:
        message, rule = seal.message, self._state.rule
        key = (message.round, message.hotkey)
        if key not in self.all_reduces:
            if any(ref.length > rule.max_result(i) for i, ref in enumerate(message.reduced)):
                raise InvalidError("a reduced part is longer than the run's codec allows")
            self._server.admit(message)
            if not self._state.is_at(message.previous):
                raise RefusedError("this peer is not at the state that the seal builds on")
            blocks = self._run.spec.deadlines.reduce
            self.all_reduces[key] = AllReduce(seal, self._state.head.message, blocks, self._context)
            self.joined.notify()
        return self.all_reduces[key]

    async def follow(self, round: Round) -> Signed[Seal] | None:
        """Take part in the round's all-reduce and apply it. Returns its seal, if it has one."""
        tasks: dict[str, asyncio.Task[None]] = {}
        try:
            await first_of(self._take_offers(round, tasks), self._settle(round))
            # A reducer that the anchor overtook still owes its part to the validators.
            if anchored := tasks.get(self._view.head.digest):
                await anchored
        finally:
            await cancel(*tasks.values())
        for task in tasks.values():
            if not task.cancelled():
                task.result()
        await self.catch_up()
        return self._state.seal_of(round.number)

    def all_reduces_of(self, round: Round) -> list[AllReduce]:
        return [each for key, each in self.all_reduces.items() if key[0] == round.number]

    def forget(self, round: Round) -> None:
        self.all_reduces = {k: v for k, v in self.all_reduces.items() if k[0] > round.number}

    async def catch_up(self) -> None:
        """Return only once we hold the head's state."""
        await retry("catch up", self._reach_head, self._context.clock.block_seconds, None)

    async def _settle(self, round: Round) -> None:
        await self._view.settle(round)

    async def _take_offers(self, round: Round, tasks: dict[str, asyncio.Task[None]]) -> None:
        def waiting() -> list[AllReduce]:
            return [
                each for each in self.all_reduces_of(round) if each.seal.ref.digest not in tasks
            ]

        while True:
            await self.joined.wait_for(waiting)
            self._journal.enter("all-reduce")
            for all_reduce in waiting():
                tasks[all_reduce.seal.ref.digest] = asyncio.create_task(self._take_part(all_reduce))

    async def _take_part(self, all_reduce: AllReduce) -> None:
        await all_reduce.run()
        self._journal.enter("anchor")

    async def _reach_head(self) -> None:
        state = self._state
        while not state.is_at(head := self._view.head):
            try:
                await self._catch_up.reach(head)
            except InvalidError as error:
                raise UnavailableError(
                    f"we will not apply round {head.round}'s seal: {error}; the run's owner can "
                    "roll it back with `node amend`"
                ) from None
            except OSError as error:
                raise UnavailableError(disk_trouble(error)) from None
