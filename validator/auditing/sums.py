"""Checking reducers: adding up a secret sample of their parts again, from what the members signed.

We take about one part of each outer step, which is as many bytes as one fragment, whatever the size
of the roster. A reducer learns that it was drawn only after it has signed.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from protocol.base.errors import InvalidError, OwnFaultError, UnavailableError
from protocol.base.reasons import Cause, Code
from protocol.messages import parts as wire
from protocol.messages.parts import Contribution, Result
from protocol.peer import Peer
from protocol.swarm.requests import Kind, Request
from protocol.sync.sync import Sync
from validator.measuring.sampling import chance, draw

log = logging.getLogger(__name__)

LEAST_SAMPLES = 8
"""In a round, as far as it has syncs. Where those are rare, more of them are drawn."""
UNANSWERED = 2
"""So many samples in a row, and a reducer fails. One may be lost to a restart."""


class Sample(NamedTuple):
    """One part's signed inputs, by member."""

    sync: Sync
    part: int
    inputs: dict[str, Contribution]
    chance: float
    """With which that sync was drawn."""


class SumChecker:
    def __init__(self, peer: Peer) -> None:
        self.distrusted: set[str] = set()
        """The reducers that have signed something false. We give them no more parts."""
        self.on_sample: Callable[[Sample], None] = lambda sample: None
        self._peer = peer
        self._secret = peer.signer.secret(f"sums {peer.clock.block}")
        self._faults: dict[str, Cause] = {}
        self._served, self._refused = Counter[str](), Counter[str]()
        self._unanswered = Counter[str]()
        self._drawn: asyncio.Queue[tuple[Sync, int, Result, float]] = asyncio.Queue(2)
        self._now = asyncio.get_running_loop().time
        self._noted_at = self._now()
        peer.follower.on_applied = self._note

    async def run(self) -> None:
        while True:
            await self._check(*await self._drawn.get())

    def take_problems(self) -> dict[str, Cause | None]:
        """For each reducer that we have dealt with since the last call, what it did wrong."""
        problems: dict[str, Cause | None] = dict.fromkeys(self._served)
        for hotkey, count in self._refused.items():
            if count > self._served[hotkey]:
                text = f"it was a reducer, and kept {count} of its results from this validator"
                problems[hotkey] = Cause(Code.REDUCER_FAILED, text)
        problems |= self._faults
        self._served, self._refused, self._faults = Counter(), Counter(), {}
        return problems

    def _note(self, sync: Sync, named: Sequence[int]) -> None:
        if not sync.was_open:  # we were behind, and the reducers owe us nothing
            return
        for index in named:
            reducer = sync.parts[index].reducer
            self._served[reducer] += index in sync.served
            self._refused[reducer] += index in sync.failed
            if index in sync.contradictions:
                self.caught(reducer, f"it signed two results for one part of sync {sync.plan.sync}")
        peer, key, now = self._peer, (self._secret, sync.plan.id), self._now()
        rounds = (now - self._noted_at) / (
            peer.run.spec.blocks_per_round * peer.clock.block_seconds
        )
        rate = min(max(1 / len(peer.rule.layout.fragments), LEAST_SAMPLES * rounds), 1)
        self._noted_at = now
        if named and chance(*key) < rate and not self._drawn.full():
            index = named[draw("part", *key) % len(named)]
            self._drawn.put_nowait((sync, index, sync.results[index].result, rate))

    async def _check(self, sync: Sync, index: int, result: Result, rate: float) -> None:
        reducer, peer = sync.parts[index].reducer, self._peer
        if not result.members:
            return
        try:
            inputs = await self._inputs(sync, index, result)
            found = await asyncio.to_thread(sync.add_up, index, list(inputs.values()))
        except OwnFaultError:
            return
        except (UnavailableError, InvalidError, TimeoutError) as error:
            is_in_time = asyncio.get_running_loop().time() < (sync.kept_until or 0)
            self._unanswered[reducer] += is_in_time or isinstance(error, TimeoutError)
            if self._unanswered[reducer] >= UNANSWERED:
                text = f"it was a reducer, and did not show what it had added up: {error}"
                self._faults[reducer] = Cause(Code.REDUCER_FAILED, text)
            return
        del self._unanswered[reducer]
        if found != (result.steps, bytes(result.payload)) and reducer != peer.me:
            self.caught(reducer, f"its result in sync {sync.plan.sync} is not its inputs' sum")
        self.on_sample(Sample(sync, index, inputs, rate))

    async def _inputs(self, sync: Sync, index: int, result: Result) -> dict[str, Contribution]:
        peer, (span, reducer) = self._peer, sync.parts[index]
        members = [sync.roster.seats[place].hotkey for place in sorted(result.members)]
        if reducer == peer.me:
            return dict(zip(members, sync.inputs.get(index, ()), strict=False))
        length = wire.CONTRIBUTION_HEADER + peer.rule.payload_length(span)
        request = Request(Kind.INPUTS, sync.plan.id, index)
        async with asyncio.timeout(peer.run.spec.blocks_per_round * peer.clock.block_seconds):
            blob = await peer.rpc.ask(reducer, request, length * len(members))
        inputs = {
            member: wire.open_contribution(blob[n * length :][:length], sync.part_id(index), member)
            for n, member in enumerate(members)
        }
        if wire.inputs_digest(inputs.values()) != result.inputs:
            raise InvalidError("it shows other inputs than it signed for")
        if not all(each.steps for each in inputs.values()):
            raise InvalidError("it merged a contribution with no steps")
        return inputs

    def caught(self, reducer: str, what: str) -> None:
        log.error("reducer %s has lied: %s", reducer, what)
        self._faults[reducer] = Cause(Code.FALSE_SUM, f"it was a reducer, and {what}")
        self.distrusted.add(reducer)
