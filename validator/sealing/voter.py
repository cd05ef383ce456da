"""A coordinator's vote on another's seal.

It objects only to what every honest voter finds alike, or else a miner could make coordinators
outvote each other. Where judgements may differ, each validator's own decides whom it pays.
"""

import asyncio
import logging
from collections.abc import Iterable

from protocol.base.errors import InvalidError, NotFoundError, RefusedError, UnavailableError
from protocol.base.reasons import Code
from protocol.base.tasks import Signal, all_of, first_of
from protocol.commitments.votes import statement
from protocol.messages import Seal, Signed, anchor_of, mark_of
from protocol.peer import Peer
from protocol.run import Round, Slot
from protocol.swarm.requests import Request, long_poll
from protocol.sync.log import Tally
from protocol.validity import check_seal
from validator.sealing.harm import RUINOUS_RISE, HarmCheck

log = logging.getLogger(__name__)

_UNMERGED = (Code.NOT_SERVED, Code.BARRED)
_PASSES = 4


class Voter:
    def __init__(self, peer: Peer, harm: HarmCheck) -> None:
        self.objections: dict[str, tuple[Seal, str]] = {}
        """By coordinator: the last of its seals that we voted against, and why."""
        self._peer, self._run, self._signer = peer, peer.run, peer.signer
        self._clock, self._view = peer.clock, peer.view
        self._harm = harm
        self._started = peer.clock.block
        self._votes: dict[str, bytes | str] = {}
        """By the digest of this round's seals: our signature, or our objection."""
        self._decided = Signal()

    async def answer(self, caller: str, request: Request) -> bytes:
        await long_poll(self._decided, lambda: request.digest in self._votes)
        vote = self._votes.get(request.digest, b"")
        if isinstance(vote, str):
            raise RefusedError(vote)
        return vote

    async def vote(self, round: Round) -> None:
        """Once in each slot, until the round settles."""
        me, self._votes = self._signer.address, {}
        if (
            self._run.quorum(round.number) > 1
            and me in self._run.spec_for(round.number).coordinators
        ):
            # In a slot that began before this process did, we may have voted already.
            slots = (e for e in round.slots if e.hotkey != me and e.start >= self._started)
            await first_of(self._vote_in_each(round, slots), self._settled(round))

    async def _vote_in_each(self, round: Round, slots: Iterable[Slot]) -> None:
        await all_of(*(self._vote_in(round, slot) for slot in slots))

    async def _settled(self, round: Round) -> None:
        await self._view.settle(round)

    async def _vote_in(self, round: Round, slot: Slot) -> None:
        key, view = (round.number, slot.hotkey), self._view
        async with self._clock.until(slot.end):
            await self._peer.seals.offered.wait_for(lambda: key in self._peer.seals.offers)
            signed = self._peer.seals.offers[key]
            seal = signed.message
            try:
                await self._examine(signed)
            except InvalidError as error:
                log.error("round %d: we vote against %s: %s", seal.round, seal.hotkey, error)
                self.objections[seal.hotkey] = seal, str(error)
                self._votes[signed.ref.digest] = str(error)
            except (UnavailableError, OSError) as error:
                log.warning("round %d: we cannot vote: %s", seal.round, error)
            else:
                await view.changed.wait_for(lambda: view.is_open_to(slot, round))
                if seal.previous == view.head:
                    vote = statement(self._run.id, anchor_of(signed), seal.hotkey)
                    self._votes[signed.ref.digest] = self._signer.endorse(vote)
            self._decided.notify()

    async def _examine(self, signed: Signed[Seal]) -> None:
        """Returns only if the seal deserves our vote."""
        peer, seal = self._peer, signed.message
        if not peer.seals.is_at(peer.view.head) or seal.previous != peer.view.head:
            raise NotFoundError("we are not at the state that it builds on")
        base = peer.state.head.message
        holders = {each.manifest: [seal.hotkey, each.hotkey] for each in seal.roster}
        if not all(await all_of(*(peer.fetcher.find(*e, _PASSES) for e in holders.items()))):
            raise NotFoundError("not all of its manifests were served")
        await asyncio.to_thread(check_seal, self._run, base, seal, peer.state.manifests(seal))
        await peer.log.changed.wait_for(lambda: peer.seals.has_followed(signed))
        peer.seals.check_against_records(signed)
        entries = peer.log.up_to(mark_of(signed).digest)
        if seal.hotkey in self._harm.distrusted or self._harm.is_falsified(entries):
            raise InvalidError("its signer, or who reduced most of it, has signed a false sum")
        merged = Tally.of(entries).fragments
        unmerged = (e.hotkey for e in seal.rejections if e.screened_out or e.code in _UNMERGED)
        if wronged := next((key for key in (*unmerged, *seal.unseated) if merged[key]), None):
            raise InvalidError(f"it says that {wronged[:8]} was not merged, which is plainly false")
        if not all(map(peer.store.has, seal.pieces)):
            raise NotFoundError("we could not store its state")
        entropy = self._signer.secret(f"vote {signed.ref.digest}")
        if (rise := await self._harm.rise(base, seal, entropy)) > 2 * RUINOUS_RISE:
            raise InvalidError(f"its state raises the loss on fresh data by {rise:.0%}")
