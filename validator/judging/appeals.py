"""Miners that announced to us, and that the seal leaves out. Where coordinators vote, each
validator screens these itself and pays those that pass, so a coordinator cannot starve a miner."""

import logging
from collections.abc import Mapping

from protocol.base.errors import UnavailableError
from protocol.messages import BlobRef, Manifest, Seal, Signed
from protocol.run import Run
from protocol.state.blobs import BlobStore
from protocol.state.clock import Clock
from validator.admission import Announcement
from validator.history import History
from validator.measuring.sampling import chance
from validator.screening.review import Reviewer

log = logging.getLogger(__name__)


class Appeals:
    def __init__(
        self, run: Run, me: str, clock: Clock, store: BlobStore, reviewer: Reviewer
    ) -> None:
        self._run = run
        self._me = me
        self._clock = clock
        self._store = store
        self._reviewer = reviewer

    async def hear(
        self, seal: Seal, base: Seal, announcements: Mapping[str, Announcement], history: History
    ) -> dict[str, Signed[Manifest]]:
        """The manifests of those whom we would have merged."""
        run, clock = self._run, self._clock
        if run.quorum(seal.round) == 1 or seal.hotkey == self._me:
            return {}
        by = min(clock.block + run.spec.deadlines.collect, run.boundary(seal.round + 1))
        try:
            async with clock.until(run.round(seal.round + 1).close - 1):
                manifests = await self._left_out(seal, announcements)
                upheld = await self._reviewer.review(seal, base, manifests, history, by)
                return {hotkey: each.manifest for hotkey, each in upheld.items()}
        except (UnavailableError, OSError) as error:
            log.warning("round %d: could not screen those left out: %s", seal.round, error)
        return {}

    async def _left_out(
        self, seal: Seal, announcements: Mapping[str, Announcement]
    ) -> dict[str, BlobRef]:
        """As many as there are free seats."""
        seats = self._run.spec_for(seal.round).roster.seats
        free, found = seats - len(seal.roster), dict[str, BlobRef]()
        for hotkey in sorted(
            announcements, key=lambda key: chance("appeal", seal.state_digest, key)
        ):
            announced = announcements[hotkey]
            if len(found) >= free or isinstance(announced, str) or hotkey in seal.members:
                continue
            await self._store.add(announced.blob)
            found[hotkey] = announced.ref
        return found
