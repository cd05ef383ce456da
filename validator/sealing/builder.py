"""From a round's manifests to its signed seal: admit, seat, collect, screen, reduce, step."""

import asyncio
import logging
from collections.abc import Mapping

from protocol.base.errors import InvalidError
from protocol.base.reasons import Cause, code_of
from protocol.base.schema import as_reason
from protocol.base.tasks import all_of, both
from protocol.messages import BlobRef, Manifest, Member, Rejection, Seal, Signed
from protocol.peer import Peer
from protocol.run import Round
from validator.admission import Announcement, assign_reducers, check_manifest
from validator.history import History
from validator.measuring.worker import ModelWorker
from validator.screening.screener import Screening
from validator.seats import choose_seats

log = logging.getLogger(__name__)

Manifests = dict[str, Signed[Manifest]]


class SealBuilder:
    """One attempt to work out a round's seal, on top of the head."""

    def __init__(self, peer: Peer, worker: ModelWorker, round: Round, history: History) -> None:
        self._peer = peer
        self._worker = worker
        self._round = round
        self._history = history
        self._base = peer.state.head.message
        self._previous = peer.state.applied
        self._rejections: list[Rejection] = []

    async def complete(self, announcements: Mapping[str, Announcement]) -> Seal | None:
        """None if nothing is fit to be merged."""
        peer, round = self._peer, self._round
        admitted = self._admit(announcements)
        # A miner may see a block before it is finalized, so its hash alone would be no surprise.
        entropy = peer.secret(f"seal {await peer.clock.hash_of(round.close)}")
        neurons = [peer.view.neurons[hotkey] for hotkey in admitted if hotkey in peer.view.neurons]
        seated = choose_seats(peer.run.spec, neurons, self._history, entropy)
        peer.enter("collect")
        collected, baseline = await both(
            self._collect({hotkey: admitted[hotkey] for hotkey in seated}),
            asyncio.to_thread(self._worker.prepare, round.number, self._base, entropy),
        )
        peer.enter("screen")
        manifests = [signed.message for signed in collected.values()]
        screening = await asyncio.to_thread(
            self._worker.screen,
            round.number,
            self._base,
            manifests,
            entropy,
            self._history,
            baseline,
        )
        for hotkey, reason in screening.rejections.items():
            self._reject(hotkey, reason, screened_out=True)
        if not screening.accepted:
            reasons = "; ".join(
                f"{each.hotkey[:8]}: {each.reason}" for each in self._rejections[:4]
            )
            log.warning("round %d: nothing is fit to merge (%s)", round.number, reasons)
            return None
        unseated = tuple(hotkey for hotkey in admitted if hotkey not in seated)
        return await self._seal(screening, collected, unseated)

    def _admit(self, announcements: Mapping[str, Announcement]) -> Manifests:
        peer, admitted = self._peer, {}
        for hotkey, announced in sorted(announcements.items()):
            if isinstance(announced, str):
                self._reject(hotkey, announced)
                continue
            try:
                check_manifest(
                    peer.run, peer.rule, self._round, self._base, hotkey, announced.message
                )
                admitted[hotkey] = announced
            except InvalidError as error:
                self._reject(hotkey, error.cause)
        return admitted

    async def _collect(self, seated: Manifests) -> Manifests:
        peer, number = self._peer, self._round.number
        by = peer.clock.block + peer.run.spec.deadlines.collect
        problems = await all_of(
            *(
                peer.fetcher.fetch_from(key, each.message.parts, number, by)
                for key, each in seated.items()
            )
        )
        collected = {}
        for (hotkey, manifest), problem in zip(seated.items(), problems, strict=True):
            if problem:
                text = f"it announced, but did not serve its contribution: {problem}"
                self._reject(hotkey, Cause(problem.code, text))
            else:
                await peer.store.add(manifest.blob)
                collected[hotkey] = manifest
        return collected

    async def _seal(
        self, screening: Screening, manifests: Manifests, unseated: tuple[str, ...]
    ) -> Seal:
        peer = self._peer
        roster = tuple(
            Member(
                hotkey=hotkey,
                manifest=manifests[hotkey].ref,
                tokens=manifests[hotkey].message.tokens,
                weight=weight,
                clip=clip,
            )
            for hotkey, weight, clip in screening.accepted
        )
        reduced, pieces = await asyncio.to_thread(self._step, screening)
        bandwidths = [peer.directory.bandwidth(member.hotkey) for member in roster]
        return Seal(
            version=peer.run.spec.version,
            run=peer.run.id,
            hotkey=peer.me,
            round=self._round.number,
            block=peer.clock.block,
            previous=self._previous,
            roster=roster,
            rejections=tuple(self._rejections),
            unseated=unseated,
            caps=tuple(screening.caps),
            reducers=assign_reducers(bandwidths, len(reduced), self._round.number),
            reduced=reduced,
            pieces=pieces,
        )

    def _step(self, screening: Screening) -> tuple[tuple[BlobRef, ...], tuple[str, ...]]:
        store, state = self._peer.store, self._peer.state
        refs = tuple(
            BlobRef(digest=store.put(blob), length=len(blob)) for blob in screening.reduced
        )
        return refs, tuple(state.step(i, self._base, ref.digest) for i, ref in enumerate(refs))

    def _reject(self, hotkey: str, reason: str, *, screened_out: bool = False) -> None:
        rejection = Rejection(
            hotkey=hotkey, reason=as_reason(reason), code=code_of(reason), screened_out=screened_out
        )
        self._rejections.append(rejection)
