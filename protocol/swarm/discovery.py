"""Staying findable: our chain commitment, our record in the DHT, and a line to each validator."""

import asyncio
import logging
from contextlib import suppress

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.interfaces import Chain, Hotkey, Transport
from protocol.base.tasks import all_of
from protocol.commitments import Commitment
from protocol.messages import Anchor, PeerRecord, sign
from protocol.run import Run
from protocol.state.chain_view import REFRESH_BLOCKS, ChainView
from protocol.state.clock import Clock
from protocol.swarm.directory import Directory
from protocol.swarm.requests import Kind, Request
from protocol.swarm.rpc import Rpc

log = logging.getLogger(__name__)


class Discovery:
    def __init__(
        self,
        run: Run,
        hotkey: Hotkey,
        chain: Chain,
        transport: Transport,
        clock: Clock,
        view: ChainView,
        directory: Directory,
        rpc: Rpc,
    ) -> None:
        self.repo: str | None = None
        self.bandwidth = 0.0
        self.anchored_round = 0
        """The last round for which we may have sent an anchor, in this process or before."""
        self._run = run
        self._hotkey = hotkey
        self._me = hotkey.ss58_address
        self._chain = chain
        self._transport = transport
        self._clock = clock
        self._view = view
        self._directory = directory
        self._rpc = rpc
        self._writing = asyncio.Lock()

    def manifest_topic(self, round: int) -> str:
        return f"{self._run.id}/manifest/{round}"

    def sign_record(self) -> None:
        address = self._transport.address
        record = PeerRecord(
            run=self._run.id,
            hotkey=self._me,
            block=self._clock.block,
            peer_id=address.peer_id,
            multiaddrs=address.multiaddrs,
            repo=self.repo,
            bandwidth=self.bandwidth,
        )
        self._rpc.record = sign(record, self._hotkey).blob

    async def run(self) -> None:
        await all_of(self._keep_committed(), self._keep_published(), self._keep_greeting())

    async def anchor(self, anchor: Anchor) -> None:
        """Sent once and never again: a repeat that came late would replace one that counted."""
        await self._commit(anchor)

    async def _commit(self, anchor: Anchor | None) -> None:
        async with self._writing:
            await self._chain.commit(self._commitment(anchor).encode(self._run.id))

    @property
    def is_committed(self) -> bool:
        """Whether the chain shows where we are now."""
        current = self._view.commitments.get(self._me)
        ours = Commitment.parse(self._commitment(None).encode(self._run.id), self._run.id)
        return (
            current is not None
            and ours is not None
            and (current.peer_id, current.multiaddrs, current.repo)
            == (ours.peer_id, ours.multiaddrs, ours.repo)
        )

    def _commitment(self, anchor: Anchor | None) -> Commitment:
        address = self._transport.address
        return Commitment(
            peer_id=address.peer_id,
            multiaddrs=address.multiaddrs,
            repo=self.repo,
            head=self._view.head if self._me in self._run.all_coordinators else None,
            anchor=anchor,
        )

    async def _keep_committed(self) -> None:
        def may_write() -> bool:
            # While an anchor of ours is undecided, a write could erase it after others applied it.
            last = self.anchored_round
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

    async def _keep_published(self) -> None:
        """Twice a round, and clear of the boundary, where the DHT has manifests to carry."""
        period = max(self._run.spec.blocks_per_round // 2, 1)
        while True:
            self.sign_record()
            with suppress(UnavailableError):
                await self._publish(seconds=8 * period * self._clock.block_seconds)
            passed = (self._clock.block - self._run.start_block + period // 2) % period
            await self._clock.reach(self._clock.block + period - passed)

    async def _publish(self, seconds: float) -> None:
        others = [hotkey for hotkey in self._view.commitments if hotkey != self._me]
        addresses = (self._directory.address(hotkey) for hotkey in others)
        reachable = [address for address in addresses if address and address.multiaddrs]
        await self._transport.meet(reachable)
        topic = f"{self._run.id}/record"
        await self._transport.publish(topic, self._rpc.record, min(seconds, 86_000))
        wanted = list(self._view.neurons) if self._view.is_validator(self._me) else others
        self._directory.note_published(await self._transport.lookup(topic, wanted))

    async def _keep_greeting(self) -> None:
        while True:
            next_time = self._clock.block + REFRESH_BLOCKS
            async with self._clock.until(next_time):
                await all_of(*(self._greet(v) for v in self._view.validators if v != self._me))
            await self._clock.reach(next_time)

    async def _greet(self, validator: str) -> None:
        try:
            await self._rpc.ask(validator, Request(Kind.HELLO), 0)
        except (UnavailableError, InvalidError) as error:
            log.debug("validator %s did not answer: %s", validator, error)
