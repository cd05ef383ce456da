"""Fetching a round's contributions, and handing each part to the screening as it arrives."""

import asyncio
import math
from collections.abc import Mapping
from functools import partial

from protocol.base.reasons import Cause
from protocol.base.tasks import Signal, all_of
from protocol.messages import Manifest, Signed
from protocol.swarm.fetching import STREAMS_A_PEER, Fetcher
from validator.screening.intake import Arrival, Intake

PARTS_A_STREAM = 16
"""A miner gets a stream for so many parts. More streams hide latency, but their parts all arrive at
once, and the last of them can be reduced only after the last byte."""


class Collection:
    """Run `fetch` and `feed` side by side."""

    def __init__(
        self, fetcher: Fetcher, seated: Mapping[str, Signed[Manifest]], by: int, *, bundled: bool
    ) -> None:
        self.problems: dict[str, Cause] = {}
        """For each miner that did not serve its whole contribution by that block, why."""
        self._fetcher = fetcher
        self._seated = seated
        self._by = by
        self._bundled = bundled
        self._arrivals: list[Arrival] = []
        self._is_over = False
        self._changed = Signal()

    async def fetch(self) -> None:
        await all_of(*map(self._fetch_from, self._seated))
        self._is_over = True
        self._changed.notify()

    async def feed(self, intake: Intake) -> None:
        """Returns once the fetching is over, and leaves the last parts to the screening."""
        has_more = False
        while True:
            if not has_more:
                await self._changed.wait_for(lambda: self._arrivals or self._is_over)
            if self._is_over:
                return
            arrivals, self._arrivals = self._arrivals, []
            has_more = await asyncio.to_thread(intake.advance, arrivals, set(self.problems))

    async def _fetch_from(self, hotkey: str) -> None:
        def note(index: int) -> None:
            self._arrivals.append((hotkey, index))
            self._changed.notify()

        manifest = self._seated[hotkey].message
        streams = min(math.ceil(len(manifest.parts) / PARTS_A_STREAM), STREAMS_A_PEER)
        listing = self._seated[hotkey].ref.digest if self._bundled else None
        fetch = partial(self._fetcher.fetch_from, hotkey, round=manifest.round, by=self._by)
        fetches = [fetch(manifest.parts, streams=streams, arrived=note, listing=listing)]
        if manifest.receipts:  # so that a miner cannot dodge their check by keeping silent later
            fetches.append(fetch([manifest.receipts], streams=1))
        if problem := next(filter(None, await all_of(*fetches)), None):
            self.problems[hotkey] = problem
