"""A coordinator's slot: sign one seal, see that its result would outlive us, and anchor it."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Literal

from protocol.base import stored
from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.schema import Number, StrictModel
from protocol.base.tasks import Signal, all_of, first_of
from protocol.messages import Seal, Signed, anchor_of, sign
from protocol.peer import Peer
from protocol.run import Round
from protocol.swarm.follower import HELD
from protocol.swarm.requests import Kind, Request
from validator.admission import Announcement
from validator.history import History
from validator.measuring.worker import ModelWorker
from validator.publishing.run_repo import RunPublisher
from validator.sealing.builder import SealBuilder

log = logging.getLogger(__name__)


class _LastSigned(StrictModel):
    version: Literal[1] = 1
    round: Number


class Coordinator:
    def __init__(self, peer: Peer, worker: ModelWorker, publisher: RunPublisher) -> None:
        self._peer = peer
        self._worker = worker
        self._publisher = publisher
        self._path = peer.settings.folder / "signed.json"
        self._holders: set[str] = set()
        self._held = Signal()
        last = stored.load(_LastSigned, self._path)
        # With no record, assume the worst of the round that is under way.
        now = peer.run.round(peer.run.round_at(peer.clock.block))
        unknown = now.number if peer.clock.block >= now.close else 0
        peer.discovery.anchored_round = last.round if last else unknown

    async def take_turn(
        self, round: Round, announcements: Mapping[str, Announcement], history: History
    ) -> None:
        peer, view, slot = self._peer, self._peer.view, round.slot_of(self._peer.me)
        if slot is None or not announcements or peer.discovery.anchored_round >= round.number:
            return
        # Only when the slots before ours are finalized do we know that they hold no anchor.
        await view.changed.wait_for(lambda: view.block >= slot.start or view.has_settled(round))
        last_chance = slot.end - peer.run.spec.deadlines.anchor

        def has_chance() -> bool:
            in_time = peer.clock.block < last_chance and not view.has_settled(round)
            return in_time and peer.state.is_at(view.head)

        if not has_chance():
            return
        draft = await SealBuilder(peer, self._worker, round, history).complete(announcements)
        if draft is None:
            return
        seal = await self._sign(draft) if has_chance() else None
        if seal is None or not has_chance():
            log.error("round %d: our slot ended before we had a seal", round.number)
            return
        peer.follower.join(seal)
        self._holders = set()
        await first_of(self._offer(seal), self._anchor(round, seal, last_chance))

    async def _sign(self, draft: Seal) -> Signed[Seal]:
        peer = self._peer
        # Written first, so that no restart makes us sign a second seal or erase our own anchor.
        await asyncio.to_thread(stored.save, _LastSigned(round=draft.round), self._path)
        peer.discovery.anchored_round = draft.round
        seal = sign(draft, peer.clients.hotkey)
        await peer.store.add(seal.blob)
        return seal

    async def _offer(self, seal: Signed[Seal]) -> None:
        """Never returns: it goes on for the slow ones until the round is settled."""
        peer = self._peer
        hotkeys = sorted((seal.message.members | set(peer.view.validators)) - {peer.me})
        await all_of(*(self._offer_to(hotkey, seal) for hotkey in hotkeys))
        await asyncio.Event().wait()

    async def _offer_to(self, hotkey: str, seal: Signed[Seal]) -> None:
        request = Request(Kind.OFFER, seal.ref.digest, seal.message.round)
        while True:
            try:
                if await self._peer.rpc.ask(hotkey, request, len(HELD)) == HELD:
                    break
            except (UnavailableError, InvalidError) as error:
                log.debug("%s did not take the seal: %s", hotkey, error)
            await self._peer.clock.pause()
        self._holders.add(hotkey)
        self._held.notify()

    async def _anchor(self, round: Round, seal: Signed[Seal], last_chance: int) -> None:
        peer, message = self._peer, seal.message
        async with peer.clock.until(last_chance) as alarm:
            await first_of(
                self._held.wait_for(lambda: self._peers_hold(message)),
                self._upload_late(seal, last_chance),
            )
        if alarm.expired() or peer.clock.block >= last_chance:
            log.error("round %d: too few hold our result, so we do not anchor it", round.number)
            return
        try:
            await peer.discovery.anchor(anchor_of(seal))
        except UnavailableError as error:
            log.error("round %d: our anchor may not have been written: %s", round.number, error)
        await peer.view.settle(round)

    def _peers_hold(self, seal: Seal) -> bool:
        most = 2 * len(self._holders & seal.members) > len(seal.roster)
        return most or any(map(self._peer.view.is_validator, self._holders))

    async def _upload_late(self, seal: Signed[Seal], last_chance: int) -> None:
        """The Hub will do in the peers' place, if they take too long."""
        peer = self._peer
        late = seal.message.block + 3 * peer.run.spec.deadlines.reduce // 4
        await peer.clock.reach(min(late, last_chance - peer.fetcher.stride))
        await self._publisher.leave_pending(seal)
