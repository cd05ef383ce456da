"""The requests on which a validator's verdicts rest."""

import asyncio

from protocol.base.errors import InvalidError, NoAddressError, OwnFaultError, UnavailableError
from protocol.base.reasons import Cause, Code
from protocol.base.tasks import all_of
from protocol.messages import Pong, Seal, Signed, Signer, anchor_of, open_signed
from protocol.run import Run
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.swarm.requests import Kind, Request
from protocol.swarm.rpc import Rpc

Problems = dict[str, Cause | None]

PROBE_ATTEMPTS = 3


class PeerChecker:
    def __init__(self, run: Run, signer: Signer, clock: Clock, view: ChainView, rpc: Rpc) -> None:
        self._run = run
        self._signer = signer
        self._clock = clock
        self._view = view
        self._rpc = rpc
        self._deadlines = run.spec.deadlines
        self._me = signer.address

    async def probe_all(self) -> Problems:
        hotkeys = [hotkey for hotkey in self._view.neurons if hotkey != self._me]
        by = self._clock.block + self._deadlines.collect
        problems = await all_of(*(self._probe(hotkey, by) for hotkey in hotkeys))
        return {self._me: None, **dict(zip(hotkeys, problems, strict=True))}

    async def followers(self, seal: Signed[Seal], probes: Problems) -> list[str]:
        alive = (hotkey for hotkey in self._view.validators if probes.get(hotkey, "") is None)
        others = [hotkey for hotkey in alive if hotkey not in (self._me, seal.message.hotkey)]
        followed = await all_of(*(self._has_followed(hotkey, seal) for hotkey in others))
        return [self._me, *(hotkey for hotkey, did in zip(others, followed, strict=True) if did)]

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
