"""A coordinator's slot: sign one seal, see that others hold it or vote for it, and anchor it."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from itertools import islice
from typing import Any, Literal

from protocol.base import stored
from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.schema import Number, StrictModel
from protocol.base.signing import signature_is_valid
from protocol.base.tasks import Signal, all_of, both, first_of
from protocol.commitments.votes import VOTE_LENGTH, pack_votes, statement
from protocol.messages import Seal, Signed, anchor_of
from protocol.peer import Peer
from protocol.run import Round
from protocol.swarm.requests import Kind, Request
from protocol.sync.seals import HELD
from validator.admission import Announcement
from validator.sealing.builder import SealBuilder
from validator.sequencing.sequencer import Sequencer

log = logging.getLogger(__name__)


class _LastSigned(StrictModel):
    version: Literal[1] = 1
    round: Number


class Coordinator:
    def __init__(self, peer: Peer, sequencer: Sequencer, builder: SealBuilder) -> None:
        run, clock, committer = peer.run, peer.clock, peer.committer
        self._peer, self._run, self._clock, self._committer = peer, run, clock, committer
        self._deadlines, self._signer = run.spec.deadlines, peer.signer
        self._view, self._state, self._rpc = peer.view, peer.state, peer.rpc
        self._sequencer = sequencer
        self._builder = builder
        self._path = peer.settings.folder / "signed.json"
        self._holders: set[str] = set()
        self._votes: dict[str, bytes] = {}
        self._held = Signal()
        last = stored.load(_LastSigned, self._path)
        # With no record, assume the worst of the round that is under way.
        now = run.round(run.round_at(clock.block))
        self._signed_round = last.round if last else now.number if clock.block >= now.start else 0
        committer.reserve_for(self._signed_round)

    async def take_turn(
        self, round: Round, gather: Callable[[], Coroutine[Any, Any, Mapping[str, Announcement]]]
    ) -> None:
        """Does nothing unless we have a slot, and the coordinators before us leave it to us."""
        view, slot = self._view, round.slot_of(self._signer.address)
        if slot is None or self._signed_round >= round.number:
            return
        # Only when the slots before ours are finalized do we know that they hold no anchor.
        await view.changed.wait_for(lambda: view.block >= slot.start or view.has_settled(round))
        last_chance = slot.end - self._deadlines.anchor

        def has_chance() -> bool:
            in_time = self._clock.block < last_chance and view.is_open_to(slot, round)
            return in_time and self._peer.seals.is_at(view.head)

        if not has_chance():
            return
        _, announcements = await both(self._sequencer.take_over(slot), gather())
        unsigned = await self._build(round, announcements)
        if unsigned is None:
            return
        seal = await self._sign(unsigned) if has_chance() else None
        if seal is None or not has_chance():
            log.error("round %d: our slot ended before we had a seal", round.number)
            return
        self._holders, self._votes = set(), {}
        await first_of(self._offer(seal), self._anchor(round, seal, last_chance))

    async def _build(self, round: Round, announcements: Mapping[str, Announcement]) -> Seal | None:
        return await self._builder.build(round, announcements)

    async def _sign(self, unsigned: Seal) -> Signed[Seal]:
        # Written first, so that no restart makes us sign a second seal or erase our own anchor.
        await asyncio.to_thread(stored.save, _LastSigned(round=unsigned.round), self._path)
        self._signed_round = unsigned.round
        self._committer.reserve_for(unsigned.round)
        seal = self._signer.sign(unsigned)
        await self._state.store.add(seal.blob)
        manifests = (member.manifest.digest for member in unsigned.roster)
        self._state.store.hold("manifests", manifests)  # for the other validators
        return seal

    async def _offer(self, seal: Signed[Seal]) -> None:
        """Never returns: slow peers are asked until the round settles."""
        hotkeys = (seal.message.members | set(self._view.validators)) - {self._signer.address}
        spec = self._run.spec_for(seal.message.round)
        voters = hotkeys.intersection(spec.coordinators if spec.votes_needed > 1 else ())
        await all_of(
            *(self._offer_to(hotkey, seal) for hotkey in sorted(hotkeys)),
            *(self._ask_for_vote(hotkey, seal) for hotkey in sorted(voters)),
        )
        await asyncio.Event().wait()

    async def _offer_to(self, hotkey: str, seal: Signed[Seal]) -> None:
        request = Request(Kind.OFFER, seal.ref.digest, seal.message.round)
        while True:
            try:
                if await self._rpc.ask(hotkey, request, len(HELD)) == HELD:
                    break
            except (UnavailableError, InvalidError) as error:
                log.debug("%s did not take the seal: %s", hotkey, error)
            await self._clock.pause()
        self._holders.add(hotkey)
        self._held.notify()

    async def _ask_for_vote(self, hotkey: str, seal: Signed[Seal]) -> None:
        request = Request(Kind.VOTE, seal.ref.digest, seal.message.round)
        signed = statement(self._run.id, anchor_of(seal), self._signer.address)
        while True:
            try:
                vote = await self._rpc.ask(hotkey, request, VOTE_LENGTH)
                if len(vote) == VOTE_LENGTH and signature_is_valid(hotkey, signed, vote):
                    break
            except (UnavailableError, InvalidError) as error:
                log.debug("%s gave no vote: %s", hotkey, error)
            await self._clock.pause()
        self._votes[hotkey] = vote
        self._held.notify()

    async def _anchor(self, round: Round, seal: Signed[Seal], last_chance: int) -> None:
        async with self._clock.until(last_chance):
            votes = await self._backing(seal, last_chance)
        if last_chance - 1 in self._clock.unseen:
            log.error("round %d: we were away when our anchor was due", round.number)
            return
        if self._clock.block >= last_chance:
            lack = "voted for our seal" if self._run.quorum(round.number) > 1 else "hold our state"
            log.error("round %d: too few %s, so we do not anchor it", round.number, lack)
            return
        try:
            await self._committer.anchor(anchor_of(seal), votes, last_chance)
        except UnavailableError as error:
            log.error("round %d: our anchor may not have been written: %s", round.number, error)
        await self._view.settle(round)

    async def _backing(self, seal: Signed[Seal], last_chance: int) -> bytes:
        """Wait until the state would outlive us. Returns the votes for the anchor."""
        number = seal.message.round
        if needed := self._run.quorum(number) - 1:
            await self._held.wait_for(lambda: len(self._votes) >= needed)
        else:
            # With no other coordinator, nobody could go on without us anyway.
            is_alone = len(self._run.spec_for(number).coordinators) == 1
            late = min(self._clock.block + self._deadlines.reduce, last_chance - 2)
            async with self._clock.until(late if is_alone else last_chance + 1):
                await self._held.wait_for(lambda: self._peers_hold(seal.message))
        votes = dict(islice(self._votes.items(), needed))
        return pack_votes(self._run, number, self._signer.address, votes)

    def _peers_hold(self, seal: Seal) -> bool:
        """Half will do: in an even split, neither side could seal otherwise."""
        half = 2 * len(self._holders & seal.members) >= max(len(seal.roster), 1)
        return half or any(map(self._view.is_validator, self._holders))
