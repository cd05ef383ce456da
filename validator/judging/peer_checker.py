"""The requests on which a validator's verdicts rest."""

import asyncio
from collections import defaultdict
from collections.abc import Collection

from protocol.base.errors import InvalidError, NoAddressError, OwnFaultError, UnavailableError
from protocol.base.reasons import Cause, Code
from protocol.base.tasks import all_of, cancel, in_background
from protocol.messages import BlobRef, Pong, Seal, Signed, Signer, anchor_of, open_signed
from protocol.run import Round, Run
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.swarm.allreduce import AllReduce
from protocol.swarm.fetching import Fetcher
from protocol.swarm.follower import Follower
from protocol.swarm.requests import Kind, Request
from protocol.swarm.rpc import Rpc

Problems = dict[str, Cause | None]

PROBE_ATTEMPTS = 3


class PeerChecker:
    """One round's. Use it in an `async with`: it checks reducers while the all-reduce runs."""

    def __init__(
        self,
        run: Run,
        signer: Signer,
        clock: Clock,
        view: ChainView,
        rpc: Rpc,
        fetcher: Fetcher,
        follower: Follower,
        round: Round,
    ) -> None:
        self._run = run
        self._signer = signer
        self._clock = clock
        self._view = view
        self._rpc = rpc
        self._fetcher = fetcher
        self._follower = follower
        self._deadlines = run.spec.deadlines
        self._me = signer.address
        self._round = round
        self._checks: dict[str, asyncio.Task[Problems]] = {}

    async def __aenter__(self) -> "PeerChecker":
        self._watching = in_background("the check of reducers", self._check_every_seal())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(self._watching, *self._checks.values())

    async def probe_all(self) -> Problems:
        hotkeys = [hotkey for hotkey in self._view.neurons if hotkey != self._me]
        by = self._clock.block + self._deadlines.collect
        problems = await all_of(*(self._probe(hotkey, by) for hotkey in hotkeys))
        return {self._me: None, **dict(zip(hotkeys, problems, strict=True))}

    async def reducers(self, seal: Signed[Seal]) -> Problems:
        if check := self._checks.get(seal.ref.digest):
            return await check
        # We learned of the seal only from its anchor. Reducers get their full time, or no blame.
        by = self._clock.block + self._deadlines.reduce
        if by > self._run.boundary(self._round.number + 1):
            return {}
        return await self._check_reducers(seal.message, (), by)

    async def followers(self, seal: Signed[Seal], probes: Problems) -> list[str]:
        alive = (hotkey for hotkey in self._view.validators if probes.get(hotkey, "") is None)
        others = [hotkey for hotkey in alive if hotkey not in (self._me, seal.message.hotkey)]
        followed = await all_of(*(self._has_followed(hotkey, seal) for hotkey in others))
        return [self._me, *(hotkey for hotkey, did in zip(others, followed, strict=True) if did)]

    async def _check_every_seal(self) -> None:
        follower = self._follower

        def unchecked() -> list[AllReduce]:
            offered = follower.all_reduces_of(self._round)
            return [each for each in offered if each.seal.ref.digest not in self._checks]

        while True:
            await follower.joined.wait_for(unchecked)
            for each in unchecked():
                check = in_background("the check of one seal's reducers", self._check_after(each))
                self._checks[each.seal.ref.digest] = check

    async def _check_after(self, all_reduce: AllReduce) -> Problems:
        await all_reduce.changed.wait_for(lambda: all_reduce.over)
        if all_reduce.seal.message.hotkey == self._me:
            # We hold the result already, so the members get the reducers' uplinks first.
            async with self._clock.until(all_reduce.reducer_patience):
                await self._view.settle(self._round)
        # Our own slowness must not eat into a reducer's time.
        by = max(all_reduce.deadline, self._clock.block + self._deadlines.stride)
        problems = await self._check_reducers(all_reduce.seal.message, all_reduce.served, by)
        if all_reduce.deadline in self._clock.unseen:
            # We ask after their time, through no fault of theirs. Serving counts; failing does not.
            return {reducer: None for reducer, problem in problems.items() if problem is None}
        return problems

    async def _check_reducers(self, seal: Seal, served: Collection[int], by: int) -> Problems:
        owed: defaultdict[str, list[BlobRef]] = defaultdict(list)
        for index, ref in enumerate(seal.reduced):
            if (reducer := seal.reducer_of(index)) != seal.hotkey:
                owed[reducer] += [] if index in served else [ref]
        fetch_from = self._fetcher.fetch_from
        problems = await all_of(
            *(fetch_from(key, refs, seal.round, by) for key, refs in owed.items())
        )
        return {
            reducer: problem
            for reducer, problem in zip(owed, problems, strict=True)
            if problem is None or problem.code is not Code.NOT_CHECKED
        }

    async def _probe(self, hotkey: str, by: int) -> Cause | None:
        problem = Cause(Code.NO_ANSWER, "no answer in time")
        ours = None
        async with self._clock.until(by):
            for attempt in range(PROBE_ATTEMPTS):
                await asyncio.sleep(self._clock.block_seconds if attempt else 0)
                try:
                    await self._ping(hotkey)
                except OwnFaultError as error:
                    ours = Cause(Code.NOT_CHECKED, str(error))
                except NoAddressError as error:
                    problem = Cause(Code.NO_ADDRESS, str(error))
                except (UnavailableError, InvalidError) as error:
                    problem = Cause(Code.NO_ANSWER, str(error))
                else:
                    return None
        return ours or problem

    async def _has_followed(self, hotkey: str, seal: Signed[Seal]) -> bool:
        clock = self._clock
        async with clock.until(clock.block + self._deadlines.reduce // 2 + 1):
            while True:
                try:
                    if (await self._ping(hotkey)).head == anchor_of(seal):
                        return True
                except OwnFaultError:
                    pass
                except (UnavailableError, InvalidError):
                    return False
                await clock.pause()
        return False

    async def _ping(self, hotkey: str) -> Pong:
        nonce = self._signer.secret(f"probe {self._clock.block}")
        blob = await self._rpc.ask(hotkey, Request(Kind.PROBE, nonce), Pong.LIMIT)
        pong = open_signed(Pong, blob, self._run.id).message
        if (pong.hotkey, pong.nonce) != (hotkey, nonce):
            raise InvalidError("the answer is another hotkey's, or an old one")
        return pong
