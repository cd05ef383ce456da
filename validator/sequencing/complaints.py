"""What followers tell validators about a reducer that served the coordinator and wronged them.

A second result for one part is signed, so one follower's word and its bytes prove it. That a result
was withheld cannot be proved. If most members say so, the reducer only gets no parts for a while.
"""

import asyncio
from collections.abc import Callable
from weakref import WeakKeyDictionary

from protocol.base.errors import InvalidError, RefusedError
from protocol.messages import parts as wire
from protocol.peer import Peer
from protocol.swarm.requests import Kind, Request, long_poll
from protocol.sync.sync import Sync
from validator.sequencing.planning import Planner


class Complaints:
    def __init__(self, peer: Peer, planner: Planner, caught: Callable[[str, str], None]) -> None:
        """`caught` is given a reducer that has lied, and how."""
        self._peer = peer
        self._planner = planner
        self._caught = caught
        self._unserved: WeakKeyDictionary[Sync, dict[int, set[str]]] = WeakKeyDictionary()
        self._accusers: dict[str, int] = {}
        """By hotkey, the last round in which we fetched its proof. One is all that it gets."""

    async def answer(self, caller: str, request: Request) -> bytes:
        sync, part = self._peer.follower.syncs.get(request.digest), request.round
        if sync is None or part >= len(sync.parts):
            raise RefusedError("that sync has no such part")
        if request.wait:
            await self._hear_proof(caller, sync, part)
        else:
            self._count(caller, sync, part)
        return b""

    def _count(self, caller: str, sync: Sync, part: int) -> None:
        reducer = sync.parts[part].reducer
        others = set(sync.roster.hotkeys(sync.plan.expected)) - {reducer}
        if caller in others:
            (unserved := self._unserved.setdefault(sync, {}).setdefault(part, set())).add(caller)
            if 2 * len(unserved) > len(others):
                self._planner.note_withheld(reducer, sync.plan.sync)

    async def _hear_proof(self, caller: str, sync: Sync, part: int) -> None:
        peer, (span, reducer) = self._peer, sync.parts[part]
        await long_poll(sync.changed, lambda: sync.kept_until)
        round = peer.run.round_at(peer.clock.block)
        if part not in sync.results or self._accusers.get(caller) == round:
            return
        self._accusers = {key: each for key, each in self._accusers.items() if each == round}
        self._accusers[caller] = round
        limit = wire.MAX_RESULT_HEADER + peer.rule.result_length(span)
        blob = await peer.rpc.ask(caller, Request(Kind.RESULT, sync.plan.id, part), limit)
        theirs = await asyncio.to_thread(wire.open_result, blob, sync.part_id(part), reducer)
        if theirs.digest == sync.results[part].result.digest:
            raise InvalidError("that is the result that we hold")
        self._caught(reducer, f"it signed two results for one part of sync {sync.plan.sync}")
