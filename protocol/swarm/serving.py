"""Who may fetch which blob from us, and how much."""

import asyncio
from collections import Counter
from contextlib import suppress

from protocol.base.errors import InvalidError, NotFoundError, RefusedError
from protocol.messages import Manifest, Seal, open_signed
from protocol.messages.parts import HEADER_LENGTH, round_of_part
from protocol.run import Run
from protocol.state.blobs import BlobStore
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.swarm.exchange import is_bundle
from protocol.swarm.requests import LONG_POLL_SECONDS, Kind, Request
from protocol.training.config import MAX_RECEIPTS_BYTES
from protocol.update.rule import UpdateRule

SLACK_BYTES = 4 * 2**20
"""For seals and manifests."""


class BlobServer:
    """Members and validators each have an allowance a round, twice what the all-reduce needs.
    Beyond that, and for every other registered peer, there is one shared pool for catching up."""

    def __init__(
        self, me: str, run: Run, rule: UpdateRule, store: BlobStore, clock: Clock, view: ChainView
    ) -> None:
        self._me = me
        self._run = run
        self._store = store
        self._clock = clock
        self._view = view
        parts = range(rule.layout.parts)
        self._receipts = MAX_RECEIPTS_BYTES if run.spec.has_receipts else 0
        self._contribution = sum(map(rule.max_payload, parts))
        self._result = sum(map(rule.max_result, parts))
        self._state = sum(map(rule.piece_length, parts))
        self._rosters: dict[int, frozenset[str]] = {}
        self._round = 0
        self._spent: Counter[str | None] = Counter()

    def admit(self, seal: Seal) -> None:
        """A seal is signed: its members may now fetch that round's contributions."""
        roster = self._rosters.get(seal.round, frozenset()) | seal.members
        now = self._run.round_at(self._clock.block)
        self._rosters = {n: each for n, each in self._rosters.items() if n >= min(now, seal.round)}
        self._rosters[seal.round] = roster
        self._store.changed.notify()

    async def answer(self, caller: str, request: Request) -> bytes:
        store, digest = self._store, request.digest
        if request.wait:
            # The caller may have had the seal a moment before us, or be ahead of our reduction.
            with suppress(TimeoutError):
                async with asyncio.timeout(LONG_POLL_SECONDS):
                    await store.changed.wait_for(
                        lambda: store.has(digest) and self._is_party(caller, request.round)
                    )
        if not store.has(digest):
            raise NotFoundError("that blob is not here")
        round = round_of_part(store.peek(digest, HEADER_LENGTH))
        if round is not None and not self._is_party(caller, round):
            raise NotFoundError("a contribution is for validators, and for members once sealed")
        account = self._account(caller)
        blob = await store.read(digest)
        self._spent[account] += len(blob)
        return blob

    async def answer_parts(self, caller: str, request: Request) -> bytes:
        """Each part is served, or refused, as if it had been asked for alone."""
        listing = await self.answer(caller, request)
        try:
            refs = open_signed(Manifest, listing, self._run.id).message.parts
        except InvalidError:
            refs = open_signed(Seal, listing, self._run.id).message.reduced
        if not is_bundle(refs):
            raise RefusedError("these parts are large enough to be asked for one by one")
        parts = []
        for ref in refs:
            parts.append(await self.answer(caller, Request(Kind.BLOB, ref.digest)))
            if len(parts[-1]) != ref.length:
                raise InvalidError("a part has another length than is listed")
        return b"".join(parts)

    def _is_party(self, caller: str, round: int) -> bool:
        return caller in self._rosters.get(round, ()) or self._view.is_validator(caller)

    def _account(self, caller: str) -> str | None:
        if (round := self._run.round_at(self._clock.block)) != self._round:
            self._round, self._spent = round, Counter()
        # A validator may have to stand in for every member, and is the first stop for newcomers.
        we_validate = self._view.is_validator(self._me)
        each = self._contribution + self._receipts * self._view.is_validator(caller)
        owed = each * (self._run.spec_for(round).roster.seats if we_validate else 1)
        allowance = 2 * (owed + self._result) + SLACK_BYTES
        is_party = any(self._is_party(caller, number) for number in (round, *self._rosters))
        if is_party and self._spent[caller] < allowance:
            return caller
        if self._spent[None] < (16 if we_validate else 2) * (self._state + SLACK_BYTES):
            return None
        raise RefusedError("this peer has served its bytes for the round; ask another, or the Hub")
