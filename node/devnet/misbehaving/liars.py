"""Coordinators that lie, for `node demo --validators 3 --add KIND`. Each is the honest validator
with one thing changed in its slot or in its records, and votes for whatever it is offered."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from node.devnet.misbehaving.sequencers import SEQUENCERS
from protocol.base.errors import UnavailableError
from protocol.base.reasons import Code
from protocol.base.signing import digest_of
from protocol.commitments import Commitment
from protocol.commitments.votes import NO_VOTES, statement
from protocol.messages import Anchor, Rejection, Seal, Signed, anchor_of
from protocol.peer import Peer
from protocol.run import Round
from protocol.state.shard_cache import ShardCache
from protocol.swarm.requests import Kind, Request
from protocol.training.evaluator import Evaluator
from validator.admission import Announcement
from validator.loop import Validator
from validator.sealing.coordinator import Coordinator
from validator.sequencing.sequencer import Sequencer

Announcements = Mapping[str, Announcement]


class Liar(Coordinator):
    def falsify(self, seal: Seal) -> Seal:
        return seal

    async def _build(self, round: Round, announcements: Announcements) -> Seal | None:
        seal = await super()._build(round, announcements)
        return seal and self.falsify(seal)

    async def _write(self, **claims: Any) -> None:
        peer, address = self._peer, self._peer.clients.transport.address
        where = {"peer_id": address.peer_id, "multiaddrs": address.multiaddrs[:1], "repo": None}
        with suppress(UnavailableError):
            await peer.clients.chain.commit(Commitment(**where, **claims).encode(peer.run))


class FalsePay(Liar):
    def falsify(self, seal: Seal) -> Seal:
        friend, *others = seal.roster
        friend = friend.model_copy(update={"tokens": 2 * friend.tokens})
        return seal.model_copy(update={"roster": (friend, *others)})


class FalsePiece(Liar):
    """Names a state in which one piece is not what its records give."""

    def falsify(self, seal: Seal) -> Seal:
        state, index, pieces = self._state, seal.round % len(seal.pieces), list(seal.pieces)
        weights, momentum = state.rule.open_piece(index, state.store.get(pieces[index]))
        pieces[index] = state.store.put(state.rule.piece(weights * 0.999, momentum))
        return seal.model_copy(update={"pieces": tuple(pieces)})


class FalseState(Liar):
    """Sums truly, and names the state that everybody holds already, which undoes the round."""

    def falsify(self, seal: Seal) -> Seal:
        return seal.model_copy(update={"pieces": self._state.head.message.pieces})


class FalseBlock(Liar):
    def falsify(self, seal: Seal) -> Seal:
        return seal.model_copy(update={"block": seal.block + 10**6})


class GhostAnchor(Liar):
    async def take_turn(self, round: Round, gather: object) -> None:
        if slot := round.slot_of(self._peer.me):
            await self._clock.reach(slot.start)
            digest = digest_of(f"no seal of round {round.number}".encode())
            await self._write(anchor=Anchor(round=round.number, digest=digest), votes=NO_VOTES)


class FalseHead(Liar):
    """Wins the votes for a true seal, and names it as the head only when its slot has passed."""

    async def _anchor(self, round: Round, seal: Signed[Seal], last_chance: int) -> None:
        async with self._clock.until(round.end):
            votes = await self._backing(seal, last_chance)
            await self._clock.reach(last_chance + self._deadlines.anchor)
            await self._write(head=anchor_of(seal), votes=votes)


class ErasedAnchor(Liar):
    """Takes its anchor back a block later, so that only peers who read that block saw it."""

    async def _anchor(self, round: Round, seal: Signed[Seal], last_chance: int) -> None:
        async with self._clock.until(last_chance):
            await self._write(anchor=anchor_of(seal), votes=await self._backing(seal, last_chance))
            await self._write()
        await self._view.settle(round)


class Omit(Liar):
    """Says that one miner, always the same, never announced."""

    async def _build(self, round: Round, announcements: Announcements) -> Seal | None:
        others = dict(sorted(announcements.items())[1:])
        return await super()._build(round, others)


class Censor(Omit):
    """Says that the reducers refused that miner."""

    async def _build(self, round: Round, announcements: Announcements) -> Seal | None:
        seal, victim = await super()._build(round, announcements), min(announcements, default="")
        if seal is None or isinstance(announcements.get(victim, ""), str):
            return seal
        rejection = Rejection(
            hotkey=victim,
            reason="non-finite values: a scale is NaN or infinite",
            code=Code.DIVERGED,
            screened_out=True,
        )
        return seal.model_copy(update={"rejections": (*seal.rejections, rejection)})


_SEALERS: dict[str, type[Liar]] = {
    "false-pay": FalsePay,
    "false-piece": FalsePiece,
    "false-state": FalseState,
    "false-block": FalseBlock,
    "ghost-anchor": GhostAnchor,
    "false-head": FalseHead,
    "erased-anchor": ErasedAnchor,
    "censor": Censor,
    "omit": Omit,
}
LIARS = (*_SEALERS, *SEQUENCERS)


def build_liar(kind: str, peer: Peer, evaluator: Evaluator, shards: ShardCache) -> Validator:
    async def vote_blindly(caller: str, request: Request) -> bytes:
        anchor = Anchor(round=request.round, digest=request.digest)
        return peer.signer.endorse(statement(peer.run.id, anchor, caller))

    validator = Validator(
        peer, evaluator, shards, _SEALERS.get(kind, Coordinator), SEQUENCERS.get(kind, Sequencer)
    )
    peer.rpc.on(Kind.VOTE, vote_blindly)
    return validator
