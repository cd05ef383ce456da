"""One seal's butterfly all-reduce, as one peer takes part in it.

Each reducer pulls its part from every member, and everybody pulls the reduced parts. The seal
already names the result, so it does not matter who serves a blob, and whatever a peer fails to
deliver is asked of another holder. `exchange` says when the coordinator takes the reducers' place.
"""

import asyncio
import logging
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from protocol.base.errors import InvalidError, NotFoundError, UnavailableError
from protocol.base.schema import as_reason
from protocol.base.tasks import Signal, all_of
from protocol.messages import BlobRef, Manifest, Member, Seal, Signed
from protocol.messages.reduction import open_manifest, reduce_part
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.swarm.directory import Directory
from protocol.swarm.exchange import is_frugal, members_reduce_all
from protocol.swarm.fetching import Fetcher

log = logging.getLogger(__name__)

_PASSES = 16
"""More than can fit: the all-reduce's own deadline ends the search."""


@dataclass(frozen=True)
class AllReduceContext:
    me: str
    clock: Clock
    state: GlobalState
    fetcher: Fetcher
    directory: Directory


class AllReduce:
    def __init__(
        self, seal: Signed[Seal], base: Seal, blocks: int, context: AllReduceContext
    ) -> None:
        self.seal = seal
        self.held = False
        """We have computed the sealed state ourselves, and found nothing wrong."""
        self.over = False
        self.disputes: list[str] = []
        self.changed = Signal()
        self._base = base
        self._context = context
        self._store = context.state.store
        start = context.clock.block
        self._member_patience = start + max(blocks // 4, 1)
        self.reducer_patience = start + max(blocks // 2, 2)
        self.deadline = start + blocks
        self.served: set[int] = set()
        """The parts that their own reducer served to us."""
        self._computing = asyncio.Lock()
        message = seal.message
        is_member = context.me in message.members
        self._reduces_all = is_member and members_reduce_all(context.state.rule, message)

    async def run(self) -> None:
        seal = self.seal.message
        me, parts = self._context.me, range(len(seal.reduced))
        mine = [i for i in parts if self._reduces_all or seal.reducer_of(i) == me]
        try:
            async with self._context.clock.until(self.deadline) as alarm:
                if not mine and all(place is None for place in seal.reducers):
                    await self._bundle(self.seal.ref, seal.reduced)
                reducing = [self._reduce(mine)] if mine else []
                others = (self._pull(i) for i in parts if i not in mine)
                await all_of(*reducing, *others)
            self.held = not alarm.expired() and not self.disputes
        except (NotFoundError, OSError) as error:
            log.warning("round %d: our all-reduce failed: %s", seal.round, error)
        finally:
            self.over = True
            self.changed.notify()

    async def _reduce(self, indices: list[int]) -> None:
        seal = self.seal.message
        missing = [index for index in indices if not self._store.has(seal.reduced[index].digest)]
        if missing:
            async with self._context.clock.until(
                self.reducer_patience + self._context.fetcher.stride
            ):
                try:
                    manifests = await all_of(*map(self._manifest, seal.roster))
                    await all_of(*(self._reduce_part(index, manifests) for index in missing))
                except InvalidError as error:
                    self._dispute(error)
                except NotFoundError as error:
                    log.warning("round %d: we could not reduce our parts: %s", seal.round, error)
        # Whatever we could not compute we still owe, and any holder's copy is as good.
        await all_of(*map(self._pull, indices))

    async def _manifest(self, member: Member) -> Manifest:
        # From the coordinator first: one dead member must not use up the time of all the others.
        holders = [self.seal.message.hotkey, member.hotkey]
        await self._context.fetcher.find(member.manifest, holders, _PASSES)
        blob = await self._store.read(member.manifest.digest)
        manifest = open_manifest(self._context.state.rule, self.seal.message, member, blob)
        if self._reduces_all and member.hotkey != self._context.me:
            await self._bundle(member.manifest, manifest.parts)
        return manifest

    async def _bundle(self, listing: BlobRef, refs: Sequence[BlobRef]) -> None:
        context, seal = self._context, self.seal.message
        if is_frugal(seal.version, context.state.rule):
            async with context.clock.until(self._member_patience):
                await context.fetcher.fetch_bundle(seal.hotkey, listing.digest, refs)

    async def _reduce_part(self, index: int, manifests: list[Manifest]) -> None:
        await all_of(*(self._from_member(each.hotkey, each.parts[index]) for each in manifests))
        rule, seal = self._context.state.rule, self.seal.message
        async with self._computing:
            reduced = await asyncio.to_thread(
                reduce_part, rule, seal, manifests, index, self._store.get
            )
        await self._store.add(reduced)

    async def _from_member(self, member: str, ref: BlobRef) -> None:
        first, then = member, self.seal.message.hotkey
        if self._reduces_all:
            first, then = then, first
        if not await self._ask(first, ref, self._member_patience):
            await self._context.fetcher.find(ref, [then], _PASSES)

    async def _pull(self, index: int) -> None:
        seal, me = self.seal.message, self._context.me
        ref, reducer = seal.reduced[index], seal.reducer_of(index)
        if not self._store.has(ref.digest):
            if await self._ask(reducer, ref, self.reducer_patience):
                self.served.add(index)
            else:
                others = sorted(seal.members - {me, reducer})
                spare = random.Random(f"{me}{seal.round}").sample(others, min(len(others), 1))
                await self._context.fetcher.find(ref, [*spare, seal.hotkey], _PASSES)
        try:
            async with self._computing:
                await asyncio.to_thread(self._context.state.replay, index, self._base, seal)
        except InvalidError as error:
            self._dispute(error)

    async def _ask(self, owner: str, ref: BlobRef, patience: int) -> bool:
        """Give the peer that owes a blob its chance."""
        context, round = self._context, self.seal.message.round
        if self._store.has(ref.digest) or owner == context.me:
            return self._store.has(ref.digest)
        address = context.directory.address(owner)
        if address and not address.multiaddrs:
            # It has no inbound port: we can call it only once it has called us, as it soon will.
            return await context.fetcher.fetch_from(owner, [ref], round, patience) is None
        with suppress(UnavailableError, InvalidError):
            async with context.clock.until(patience):
                await context.fetcher.fetch(
                    owner, ref, round, result=ref in self.seal.message.reduced
                )
                return True
        return False

    def _dispute(self, error: InvalidError) -> None:
        seal = self.seal.message
        log.error("round %d: THE SEAL BY %s IS WRONG: %s", seal.round, seal.hotkey, error)
        self.disputes.append(as_reason(error))
