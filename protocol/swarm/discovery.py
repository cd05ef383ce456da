"""Staying findable: our signed record in the DHT, and an open connection to each validator."""

import logging
from contextlib import suppress

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.interfaces import Transport
from protocol.base.tasks import all_of
from protocol.messages import PeerRecord, Signer
from protocol.run import Run
from protocol.state.chain_view import REFRESH_BLOCKS, ChainView
from protocol.state.clock import Clock
from protocol.swarm.directory import Directory
from protocol.swarm.requests import Kind, Request
from protocol.swarm.rpc import Rpc

log = logging.getLogger(__name__)


def manifest_topic(run: str, round: int) -> str:
    """Where in the DHT miners put their manifests."""
    return f"{run}/manifest/{round}"


class Discovery:
    def __init__(
        self,
        run: Run,
        signer: Signer,
        transport: Transport,
        clock: Clock,
        view: ChainView,
        directory: Directory,
        rpc: Rpc,
        *,
        repo: str | None,
        bandwidth: float,
    ) -> None:
        self._run = run
        self._signer = signer
        self._me = signer.address
        self._transport = transport
        self._clock = clock
        self._view = view
        self._directory = directory
        self._rpc = rpc
        self._repo = repo
        self._bandwidth = bandwidth

    def sign_record(self) -> None:
        address = self._transport.address
        record = PeerRecord(
            run=self._run.id,
            hotkey=self._me,
            block=self._clock.block,
            peer_id=address.peer_id,
            multiaddrs=address.multiaddrs,
            repo=self._repo,
            bandwidth=self._bandwidth,
        )
        self._rpc.introduce_as(self._signer.sign(record).blob)

    async def run(self) -> None:
        await all_of(self._keep_published(), self._keep_greeting())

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
            await self._rpc.ask(validator, Request(Kind.HELLO, round=self._view.head.round), 0)
        except (UnavailableError, InvalidError) as error:
            log.debug("validator %s did not answer: %s", validator, error)
