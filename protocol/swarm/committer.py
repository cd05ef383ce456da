"""Writing our chain commitment: our address and, if we coordinate, our anchors."""

import asyncio
import logging

from protocol.base.errors import NotSentError, UnavailableError
from protocol.base.interfaces import CommitmentLog, Transport
from protocol.commitments import MAX_LENGTH, Commitment
from protocol.messages import Anchor
from protocol.run import Run
from protocol.state.chain_view import REFRESH_BLOCKS, ChainView
from protocol.state.clock import Clock

log = logging.getLogger(__name__)


class Committer:
    """A hotkey has one commitment, and a write replaces it, so all our writes go through here."""

    def __init__(
        self,
        run: Run,
        me: str,
        repo: str | None,
        chain: CommitmentLog,
        transport: Transport,
        clock: Clock,
        view: ChainView,
        allowance: int,
    ) -> None:
        self._run = run
        self._me = me
        self._repo = repo
        self._chain = chain
        self._transport = transport
        self._clock = clock
        self._view = view
        self._allowance = allowance
        self._reserved_for = 0
        self._writing = asyncio.Lock()

    def reserve_for(self, round: int) -> None:
        """We may send an anchor for this round, or may have sent one before a restart. Until the
        round has settled we write nothing else, which could erase it after others applied it."""
        self._reserved_for = round

    async def anchor(self, anchor: Anchor, last_chance: int) -> None:
        """Sent again, until that block, only if it certainly did not go out: a repeat that came
        late would replace one that counted."""
        while True:
            try:
                return await self._commit(anchor)
            except NotSentError as error:
                log.warning("round %d: our anchor did not go out: %s", anchor.round, error)
                await self._clock.pause()
                if self._clock.block > last_chance:
                    raise

    async def run(self) -> None:
        """Keep our current address on the chain."""

        def may_write() -> bool:
            last = self._reserved_for
            decided = not last or self._view.has_settled(self._run.round(last))
            return decided and not self.is_committed

        while True:
            await self._view.changed.wait_for(may_write)
            try:
                await self._commit(None)
            except UnavailableError as error:
                log.warning("could not write our address on the chain: %s; will try again", error)
                await asyncio.sleep(REFRESH_BLOCKS * self._clock.block_seconds)
            else:
                await self._view.head_at(self._clock.block + REFRESH_BLOCKS)

    @property
    def is_committed(self) -> bool:
        """Whether the chain shows where we are now."""
        current = self._view.commitments.get(self._me)
        ours = Commitment.parse(self._encode(None), self._run)
        return (
            current is not None
            and ours is not None
            and (current.peer_id, current.multiaddrs, current.repo)
            == (ours.peer_id, ours.multiaddrs, ours.repo)
        )

    async def _commit(self, anchor: Anchor | None) -> None:
        async with self._writing:
            await self._chain.commit(self._encode(anchor))

    def _encode(self, anchor: Anchor | None) -> bytes:
        coordinates = self._me in self._run.all_coordinators
        limit = self._allowance if coordinates else MAX_LENGTH
        return self._commitment(anchor).encode(self._run, limit)

    def _commitment(self, anchor: Anchor | None) -> Commitment:
        address = self._transport.address
        return Commitment(
            peer_id=address.peer_id,
            multiaddrs=address.multiaddrs,
            repo=self._repo,
            head=self._view.head if self._me in self._run.all_coordinators else None,
            anchor=anchor,
        )
