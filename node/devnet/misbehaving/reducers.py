"""Miners that train honestly and lie as reducers, for `node demo --add`."""

import asyncio
from collections.abc import Sequence

from node.miner.loop import Miner
from protocol.base.errors import RefusedError
from protocol.messages import parts as wire
from protocol.messages.parts import Contribution
from protocol.swarm.requests import Kind, Request
from protocol.sync.sync import Reduced, Sync
from protocol.update.rule import Sent


class Backwards(Sync):
    """Its result undoes what the members did, and is no longer than theirs."""

    FACTOR = -1.0

    def add_up(self, index: int, inputs: Sequence[Contribution]) -> tuple[int, bytes]:
        steps, payload = super().add_up(index, inputs)
        if not inputs or self.parts[index].reducer != self._me:
            return steps, payload
        rule, span = self._rule, self.parts[index].span
        false = rule.encode(span, self.FACTOR * rule.decode_result(span, payload))
        return steps, rule.reduce(span, [Sent(false, steps)])


class _Overlong(Backwards):
    FACTOR = 1000.0


class _OwnOnly(Sync):
    def merge(self, index: int, merged: dict[str, Contribution]) -> Reduced:
        return super().merge(index, {key: e for key, e in merged.items() if key == self._me})


class LyingReducer(Miner):
    SYNC: type[Sync] = Sync

    async def start(self) -> None:
        self.peer.follower.make_sync = self.SYNC
        self.peer.rpc.on(Kind.RESULT, self.answer_result)
        await super().start()

    async def answer_result(self, caller: str, request: Request) -> bytes:
        return await self.peer.sync_server.answer_result(caller, request)


class FalseSum(LyingReducer):
    SYNC = Backwards


class LongSum(LyingReducer):
    SYNC = _Overlong


class Selfish(LyingReducer):
    """Adds up truly, but only its own contribution."""

    SYNC = _OwnOnly


class TwoSums(LyingReducer):
    """Gives validators the true result, and miners another."""

    async def answer_result(self, caller: str, request: Request) -> bytes:
        peer, blob = self.peer, await super().answer_result(caller, request)
        if peer.view.is_validator(caller):
            return blob
        where, true = (
            wire.PartId(peer.run.id, request.digest, request.round),
            wire.read_result(blob),
        )
        return wire.sign_result(peer.signer, where, 0, true.inputs, (), b"").blob


class Withholding(LyingReducer):
    """Keeps everybody waiting for its result."""

    def serves(self, caller: str) -> bool:
        return False

    async def answer_result(self, caller: str, request: Request) -> bytes:
        if not self.serves(caller):
            await asyncio.Event().wait()
        return await super().answer_result(caller, request)


class Flattering(Withholding):
    """Serves validators, so that its result counts, and keeps the miners waiting."""

    def serves(self, caller: str) -> bool:
        return self.peer.view.is_validator(caller)


class Secretive(LyingReducer):
    """Shows validators nothing of what it added up."""

    async def start(self) -> None:
        async def refuse(caller: str, request: Request) -> bytes:
            raise RefusedError("we show no inputs")

        self.peer.rpc.on(Kind.INPUTS, refuse)
        await super().start()


REDUCERS: dict[str, type[LyingReducer]] = {
    "false-sum": FalseSum,
    "long-sum": LongSum,
    "two-sums": TwoSums,
    "own-sum": Selfish,
    "withhold": Withholding,
    "serve-validators": Flattering,
    "hide-inputs": Secretive,
}
