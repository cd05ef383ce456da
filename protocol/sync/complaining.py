"""Telling validators what a reducer did to us, which the coordinator cannot see."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.tasks import all_of
from protocol.state.chain_view import ChainView
from protocol.swarm.requests import Kind, Request
from protocol.sync.sync import Context, Sync

COMPLAINTS_A_SYNC = 2


class Complainer:
    def __init__(self, context: Context, view: ChainView) -> None:
        self._context, self._view, self._me = context, view, context.signer.address
        self._queue: asyncio.Queue[tuple[str, Request]] = asyncio.Queue(COMPLAINTS_A_SYNC)

    def note(self, sync: Sync, named: Sequence[int], coordinator: str) -> None:
        """`named` are the parts whose results count."""
        others = [index for index in named if sync.parts[index].reducer != self._me]
        unserved = [index for index in others if index not in sync.served]
        with suppress(asyncio.QueueFull):
            for index in sync.contradictions:
                request = Request(Kind.COMPLAINT, sync.plan.id, index, True)
                self._queue.put_nowait((coordinator, request))
            # If most did not reach us, the fault is ours.
            if sync.was_open and coordinator != self._me and 2 * len(unserved) <= len(others) + 1:
                for index in unserved:
                    request = Request(Kind.COMPLAINT, sync.plan.id, index)
                    self._queue.put_nowait((coordinator, request))

    async def run(self) -> None:
        """A second result goes to every validator, and a withheld one to the coordinator."""
        context = self._context

        async def tell(validator: str, request: Request) -> None:
            with suppress(UnavailableError, InvalidError):
                await context.rpc.ask(validator, request, 0)

        while True:
            coordinator, request = await self._queue.get()
            told = set(self._view.validators if request.wait else [coordinator]) - {self._me}
            async with context.clock.until(context.clock.block + context.run.spec.deadlines.reduce):
                await all_of(*(tell(each, request) for each in sorted(told)))
