"""The requests on which a validator's verdicts rest."""

import asyncio
from collections import defaultdict
from collections.abc import Collection

from protocol.base.errors import InvalidError, NoAddressError, UnavailableError
from protocol.base.reasons import Cause, Code
from protocol.base.tasks import all_of, cancel
from protocol.messages import BlobRef, Pong, Seal, Signed, anchor_of, open_signed
from protocol.peer import Peer
from protocol.run import Round
from protocol.swarm.allreduce import AllReduce
from protocol.swarm.requests import Kind, Request

Problems = dict[str, Cause | None]

PROBE_ATTEMPTS = 3


class PeerChecker:
    """One round's. Use it in an `async with`: it checks reducers while the all-reduce runs."""

    def __init__(self, peer: Peer, round: Round) -> None:
        self._peer = peer
        self._round = round
        self._checks: dict[str, asyncio.Task[Problems]] = {}

    async def __aenter__(self) -> "PeerChecker":
        self._watching = asyncio.create_task(self._check_every_seal())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(self._watching, *self._checks.values())

    async def probe_all(self) -> Problems:
        peer = self._peer
        hotkeys = [hotkey for hotkey in peer.view.neurons if hotkey != peer.me]
        by = peer.clock.block + peer.run.spec.deadlines.collect
        problems = await all_of(*(self._probe(hotkey, by) for hotkey in hotkeys))
        return {peer.me: None, **dict(zip(hotkeys, problems, strict=True))}

    async def reducers(self, seal: Signed[Seal]) -> Problems:
        if check := self._checks.get(seal.ref.digest):
            return await check
        # We learned of the seal only from its anchor. Reducers get their full time, or no blame.
        by = self._peer.clock.block + self._peer.run.spec.deadlines.reduce
        if by > self._peer.run.boundary(self._round.number + 1):
            return {}
        return await self._check_reducers(seal.message, (), by)

    async def followers(self, seal: Signed[Seal], probes: Problems) -> list[str]:
        peer = self._peer
        alive = (hotkey for hotkey in peer.view.validators if probes.get(hotkey, "") is None)
        others = [hotkey for hotkey in alive if hotkey not in (peer.me, seal.message.hotkey)]
        followed = await all_of(*(self._has_followed(hotkey, seal) for hotkey in others))
        return [peer.me, *(hotkey for hotkey, did in zip(others, followed, strict=True) if did)]

    async def _check_every_seal(self) -> None:
        follower = self._peer.follower

        def unchecked() -> list[AllReduce]:
            offered = follower.all_reduces_of(self._round)
            return [each for each in offered if each.seal.ref.digest not in self._checks]

        while True:
            await follower.joined.wait_for(unchecked)
            for each in unchecked():
                self._checks[each.seal.ref.digest] = asyncio.create_task(self._check_after(each))

    async def _check_after(self, all_reduce: AllReduce) -> Problems:
        await all_reduce.changed.wait_for(lambda: all_reduce.over)
        if all_reduce.seal.message.hotkey == self._peer.me:
            # We hold the result already, so the members get the reducers' uplinks first.
            async with self._peer.clock.until(all_reduce.reducer_patience):
                await self._peer.view.settle(self._round)
        # Our own slowness must not eat into a reducer's time.
        by = max(all_reduce.deadline, self._peer.clock.block + self._peer.fetcher.stride)
        return await self._check_reducers(all_reduce.seal.message, all_reduce.served, by)

    async def _check_reducers(self, seal: Seal, served: Collection[int], by: int) -> Problems:
        owed: defaultdict[str, list[BlobRef]] = defaultdict(list)
        for index, ref in enumerate(seal.reduced):
            if (reducer := seal.reducer_of(index)) != seal.hotkey:
                owed[reducer] += [] if index in served else [ref]
        fetch_from = self._peer.fetcher.fetch_from
        problems = await all_of(
            *(fetch_from(key, refs, seal.round, by) for key, refs in owed.items())
        )
        return dict(zip(owed, problems, strict=True))

    async def _probe(self, hotkey: str, by: int) -> Cause | None:
        problem = Cause(Code.NO_ANSWER, "no answer in time")
        async with self._peer.clock.until(by):
            for attempt in range(PROBE_ATTEMPTS):
                await asyncio.sleep(self._peer.rules.block_seconds if attempt else 0)
                try:
                    await self._ping(hotkey)
                except NoAddressError as error:
                    problem = Cause(Code.NO_ADDRESS, str(error))
                except (UnavailableError, InvalidError) as error:
                    problem = Cause(Code.NO_ANSWER, str(error))
                else:
                    return None
        return problem

    async def _has_followed(self, hotkey: str, seal: Signed[Seal]) -> bool:
        clock = self._peer.clock
        async with clock.until(clock.block + self._peer.run.spec.deadlines.reduce // 2 + 1):
            while True:
                try:
                    if (await self._ping(hotkey)).head == anchor_of(seal):
                        return True
                except (UnavailableError, InvalidError):
                    return False
                await clock.pause()
        return False

    async def _ping(self, hotkey: str) -> Pong:
        peer = self._peer
        nonce = peer.secret(f"probe {peer.clock.block}")
        blob = await peer.rpc.ask(hotkey, Request(Kind.PROBE, nonce), Pong.LIMIT)
        pong = open_signed(Pong, blob, peer.run.id).message
        if (pong.hotkey, pong.nonce) != (hotkey, nonce):
            raise InvalidError("the answer is another hotkey's, or an old one")
        return pong
