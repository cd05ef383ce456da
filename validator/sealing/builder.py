"""From a round's manifests to its seal: admit, merge the last steps, close, and check for harm."""

import logging
from collections.abc import Mapping
from contextlib import suppress

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.interfaces import Neuron
from protocol.base.reasons import Cause, Code
from protocol.base.schema import as_reason
from protocol.base.tasks import all_of
from protocol.dealing import next_table, rows_read
from protocol.messages import Manifest, Member, Rejection, Seal, Signed, anchor_of
from protocol.messages import parts as wire
from protocol.messages.records import Mark
from protocol.peer import Peer
from protocol.run import Round
from protocol.swarm.requests import Kind, Request
from protocol.sync.log import Entry, Tally
from protocol.validity import check_manifest, check_seal
from validator.admission import Announcement
from validator.sealing.harm import RUINOUS_RISE, HarmCheck
from validator.sequencing.sequencer import Sequencer

log = logging.getLogger(__name__)

Manifests = dict[str, Signed[Manifest]]

NOT_MERGED = Cause(
    Code.NOT_SERVED,
    "it announced, but nothing that it sent reached the reducers in time; its link or its machine "
    "may be too slow for this run's syncs, or it joined just before the boundary",
)
BARRED = Cause(Code.BARRED, "it failed an audit, and is left out for some rounds")
_REFUSED = (Code.MALFORMED, Code.DIVERGED, Code.ALL_ZERO)


class SealBuilder:
    """Decides a round, whose state is then in the blob store. It signs no seal."""

    def __init__(self, peer: Peer, sequencer: Sequencer, harm: HarmCheck) -> None:
        self._peer, self._run, self._clock = peer, peer.run, peer.clock
        self._sequencer = sequencer
        self._harm = harm
        self._unsealed: tuple[Mark, int] | None = None
        self.is_checking_harm = False

    async def build(self, round: Round, announcements: Mapping[str, Announcement]) -> Seal | None:
        """The round's seal on top of the head, or None if nothing is fit to be sealed."""
        peer, head, planner = self._peer, self._peer.state.head, self._sequencer.planner
        admitted, rejections = self._admit(round, head.message, announcements)
        if not (self._is_abandoned(round) or announcements):
            return None
        peer.journal.enter("merge")
        if self._harm.is_falsified(peer.log.entries):
            log.error("round %d: a liar reduced most of it, so we undo its syncs", round.number)
            await self._sequencer.undo()
            return None
        await self._sequencer.merge(admitted)
        merged = Tally.of(peer.log.entries).fragments
        unseated = [key for key in admitted if not merged[key] and key not in planner.roster.places]
        unseated = [key for key in unseated if planner.is_full and not planner.is_barred(key)]
        if announcements and not any(merged[key] for key in admitted):
            why = "; ".join(f"{each.hotkey[:8]}: {each.reason}" for each in rejections[:4])
            log.warning("round %d: nobody who announced was merged. %s", round.number, why)
            return None
        peer.journal.enter("close")
        # A miner may see a block before it is finalized, so its hash alone would be no surprise.
        entropy = peer.signer.secret(f"seal {await self._clock.hash_of(round.start)}")
        if (closing := await self._sequencer.close(round, entropy)) is None:
            return None
        seal = await self._seal(round, head, closing, admitted, rejections, unseated)
        self.is_checking_harm = True
        try:
            rise = await self._harm.rise(head.message, seal, entropy)
        finally:
            self.is_checking_harm = False
        if rise > RUINOUS_RISE:
            text = "round %d: it raises the loss on fresh data by %.0f%%, so we undo its syncs"
            log.error(text, round.number, 100 * rise)
            await self._sequencer.undo()
            return None
        return seal if self._is_valid(head.message, seal) else None

    def _is_abandoned(self, round: Round) -> bool:
        """Whether work has lain unsealed for a whole round, with nothing added. Its members have
        left, and only a seal brings it to a checkpoint. Any earlier slot leaves that to the last,
        in case it is we who are cut off."""
        ours, before = self._peer.log, self._unsealed
        self._unsealed = ours.start, (syncs := Tally.of(ours.entries).syncs)
        return bool(syncs) and before == self._unsealed and round.slots[-1].hotkey == self._peer.me

    async def _seal(
        self,
        round: Round,
        head: Signed[Seal],
        closing: Entry,
        admitted: Manifests,
        rejections: list[Rejection],
        unseated: list[str],
    ) -> Seal:
        peer, fragments = self._peer, len(self._peer.rule.layout.fragments)
        tally = Tally.of(peer.log.up_to(closing.record.ref.digest))
        roster = tuple(
            Member(
                hotkey=hotkey,
                manifest=manifest.ref,
                tokens=manifest.message.tokens,
                share=len(tally.fragments[hotkey]) / fragments,
                reduced=hotkey in tally.reducers,
                uid=manifest.message.uid,
                rows=rows_read(manifest.message),
            )
            for hotkey, manifest in admitted.items()
            if tally.fragments[hotkey]
        )
        for member in roster:
            await peer.store.add(admitted[member.hotkey].blob)
        unmerged = [key for key in admitted if not tally.fragments[key]]
        rejected = await all_of(*(self._reject(key) for key in unmerged if key not in unseated))
        return Seal(
            run=self._run.id,
            hotkey=peer.me,
            round=round.number,
            turn=head.message.turn + 1,
            tokens=self._run.tokens_after(head.message, roster),
            block=self._clock.block,
            previous=anchor_of(head),
            record=Mark.of(closing.record),
            outer_steps=tally.syncs / fragments,
            roster=roster,
            rejections=(*rejections, *rejected),
            unseated=tuple(key for key in unmerged if key in unseated),
            pieces=closing.pieces,
            table=next_table(self._run, head.message, round.number, roster),
            last_table=head.message.table,
        )

    async def _reject(self, hotkey: str) -> Rejection:
        """Reducers give no reasons, and would not be believed. So we look at what it last sent."""
        peer, cause = self._peer, NOT_MERGED
        if self._sequencer.planner.is_barred(hotkey):
            return _rejection(hotkey, BARRED)
        ended = [
            e for e in peer.follower.syncs.values() if e.kept_until and hotkey in e.roster.places
        ]
        async with self._clock.until(self._clock.block + peer.fetcher.stride):
            for sync in ended[::-1][: len(peer.rule.layout.fragments)]:
                span, request = sync.parts[0].span, Request(Kind.CONTRIBUTION, sync.plan.id)
                limit = wire.CONTRIBUTION_HEADER + peer.rule.payload_length(span)
                try:
                    with suppress(UnavailableError):
                        blob = await peer.rpc.ask(hotkey, request, limit)
                        if (sent := wire.open_contribution(blob, sync.part_id(0), hotkey)).steps:
                            peer.rule.check(span, sent.payload)
                            break
                except InvalidError as error:
                    cause = error.cause
                    break
        rejection = _rejection(hotkey, cause)
        return rejection.model_copy(update={"screened_out": cause.code in _REFUSED})

    def _is_valid(self, base: Seal, seal: Seal) -> bool:
        """A seal that peers refuse could stop the run. Leaving our slot costs a round at most."""
        try:
            check_seal(self._run, base, seal, {})
        except InvalidError as error:
            log.error("round %d: we sign no seal, since %s", seal.round, error)
            return False
        return True

    def _admit(
        self, round: Round, base: Seal, announcements: Mapping[str, Announcement]
    ) -> tuple[Manifests, list[Rejection]]:
        admitted, rejections, neurons = {}, [], self._peer.view.neurons
        for hotkey, announced in sorted(announcements.items()):
            if isinstance(announced, Cause):
                rejections.append(_rejection(hotkey, announced))
            elif hotkey in neurons:
                try:
                    check_manifest(self._run, round, base, hotkey, announced.message)
                    _check_uid(announced.message, neurons[hotkey])
                    admitted[hotkey] = announced
                except InvalidError as error:
                    rejections.append(_rejection(hotkey, error.cause))
        return admitted, rejections


def _check_uid(manifest: Manifest, neuron: Neuron) -> None:
    if manifest.uid not in (None, neuron.uid):
        raise InvalidError(f"the manifest has the rows of UID {manifest.uid}, not of {neuron.uid}")


def _rejection(hotkey: str, cause: Cause) -> Rejection:
    return Rejection(hotkey=hotkey, reason=as_reason(cause), code=cause.code)
