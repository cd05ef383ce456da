"""Failed replays among validators.

The chain pays by the validators' median, and each of them draws its own replays. So a cheater that
one has caught would still be paid. That one therefore tells the others, who believe nothing and
make the same replay themselves.
"""

import asyncio
import logging
from contextlib import suppress

from protocol.base.errors import InvalidError, NotFoundError, RefusedError, UnavailableError
from protocol.base.tasks import Signal, all_of
from protocol.messages import BlobRef, Manifest, open_signed
from protocol.messages.parts import CONTRIBUTION_HEADER
from protocol.messages.trace import TRACE_LIMIT
from protocol.peer import Peer
from protocol.swarm.requests import Kind, Request
from protocol.training.linear_step import BURN_IN
from validator.auditing.claims import Terms
from validator.auditing.evidence import ACCUSATION_LIMIT, case_of, open_accusation
from validator.auditing.past import Past
from validator.auditing.replays import Drawn, Replays

log = logging.getLogger(__name__)


class Accusations:
    def __init__(self, peer: Peer, past: Past, replays: Replays) -> None:
        self._peer, self._past, self._replays = peer, past, replays
        self._heard: dict[str, list[str]] = {}
        """By validator."""
        self._ours: asyncio.Queue[BlobRef] = asyncio.Queue()
        self._changed = Signal()
        replays.on_evidence = self._ours.put_nowait

    async def run(self) -> None:
        await all_of(self._tell(), self._listen())

    async def answer(self, caller: str, request: Request) -> bytes:
        heard = self._heard.get(caller, [])
        if not self._peer.view.is_validator(caller) or caller in self._replays.slanderers:
            raise RefusedError("we take accusations only from validators whose last one held")
        if len(heard) < self._peer.run.spec.roster.seats:
            self._heard[caller] = [*heard, request.digest]
            self._changed.notify()
        return b""

    async def _tell(self) -> None:
        peer = self._peer

        async def tell(validator: str, digest: str) -> None:
            with suppress(UnavailableError, InvalidError):
                await peer.rpc.ask(validator, Request(Kind.ACCUSE, digest), 0)

        while True:
            digest = (await self._ours.get()).digest
            async with peer.clock.until(peer.clock.block + peer.run.spec.deadlines.reduce):
                await all_of(*(tell(e, digest) for e in peer.view.validators if e != peer.me))

    async def _listen(self) -> None:
        while True:
            await self._changed.wait_for(lambda: self._heard)
            accuser = next(iter(self._heard))
            digest, *rest = self._heard.pop(accuser)
            if rest:
                self._heard[accuser] = rest
            try:
                if accuser not in self._replays.slanderers:
                    await self._take_up(accuser, digest)
            except (UnavailableError, InvalidError, OSError) as error:  # a timeout is an OSError
                log.info("we cannot repeat a replay of validator %s: %s", accuser[:8], error)

    async def _take_up(self, accuser: str, digest: str) -> None:
        peer, layout, blobs = self._peer, self._peer.rule.layout, {}

        async def fetch(digest: str, limit: int) -> bytes:
            async with asyncio.timeout(peer.run.spec.deadlines.reduce * peer.clock.block_seconds):
                blobs[digest] = await peer.fetcher.download(
                    accuser, Request(Kind.BLOB, digest), limit
                )
            return blobs[digest]

        accusation = open_accusation(await fetch(digest, ACCUSATION_LIMIT))
        blob = await fetch(accusation.manifest, Manifest.LIMIT)
        claimed = open_signed(Manifest, blob, peer.run.id).message
        if self._replays.is_settled(claimed.hotkey, claimed.round) or not claimed.trace:
            return
        await peer.store.add(await fetch(claimed.trace.digest, TRACE_LIMIT))
        longest = max(map(peer.rule.payload_length, layout.fragments))
        await fetch(accusation.contribution, CONTRIBUTION_HEADER + longest)
        if (chain := self._past.chain(accusation.record)) is None:
            raise NotFoundError("we no longer hold its records")
        manifest, case = await asyncio.to_thread(
            case_of, peer.run, layout, accusation, chain, blobs.__getitem__
        )
        peer.rule.check(case.span, case.contribution.payload)
        drawn = Drawn(claimed.round, manifest, [[case]], covers=0, accuser=accuser)
        if drawn.steps > BURN_IN + 3 * Terms.longest_send(chain, 0):
            raise InvalidError("it is longer than any that is drawn")
        self._replays.add(drawn)
