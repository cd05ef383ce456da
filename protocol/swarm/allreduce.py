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
from protocol.messages import BlobRef, Manifest, Seal, Signed
from protocol.messages.reduction import open_manifest, reduce_part
from protocol.run import Run
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.swarm.directory import Directory
from protocol.swarm.exchange import is_frugal, members_reduce_all
from protocol.swarm.fetching import Fetcher
from protocol.validity import check_seal

log = logging.getLogger(__name__)

_PASSES = 16
"""More than can fit: the all-reduce's own deadline ends the search."""


@dataclass(frozen=True)
class AllReduceContext:
    run: Run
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
        self.base = base
        self.held = False
        """We have computed the sealed state ourselves, and found nothing wrong."""
        self.manifests: Sequence[Manifest] = ()
        """In roster order, once we have them all and have found the seal valid by them."""
        self.over = False
        self.disputes: list[str] = []
        self.changed = Signal()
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
        self._is_voted_on = context.run.quorum(message.round) > 1
        is_member = context.me in message.members
        self._reduces_all = is_member and members_reduce_all(context.state.rule, message)

    async def run(self) -> None:
        seal = self.seal.message
        me, parts = self._context.me, range(len(seal.reduced))
        mine = [i for i in parts if self._reduces_all or seal.reducer_of(i) == me]
        try:
            self._check_seal()
            async with self._context.clock.until(self.deadline) as alarm:
                if not mine and all(place is None for place in seal.reducers):
                    await self._bundle(self.seal.ref, seal.reduced)
                others = (self._pull(i) for i in parts if i not in mine)
                await all_of(self._check_and_reduce(mine), *others)
            self.held = not alarm.expired() and not self.disputes
        except InvalidError as error:
            self._dispute(error)
        except (NotFoundError, OSError) as error:
            log.warning("round %d: our all-reduce failed: %s", seal.round, error)
        finally:
            self.over = True
            self.changed.notify()

    def _check_seal(self) -> None:
        context, seal = self._context, self.seal.message
        check_seal(context.run, context.state.rule, self.base, seal, context.state.manifests(seal))

    async def _check_and_reduce(self, indices: list[int]) -> None:
        context, seal = self._context, self.seal.message
        missing = [index for index in indices if not self._store.has(seal.reduced[index].digest)]
        # Where coordinators vote, a peer with nothing to reduce need not fetch every manifest.
        if missing or not self._is_voted_on or context.me in context.run.all_coordinators:
            async with context.clock.until(self.reducer_patience + context.fetcher.stride):
                await self._read_manifests()
                await self._reduce(missing)
        # Whatever we could not compute we still owe, and any holder's copy is as good.
        await all_of(*map(self._pull, indices))

    async def _read_manifests(self) -> None:
        context, seal = self._context, self.seal.message
        # From the coordinator first: one dead member must not use up the time of all the others.
        await all_of(
            *(
                context.fetcher.find(member.manifest, [seal.hotkey, member.hotkey], _PASSES)
                for member in seal.roster
            )
        )
        await asyncio.to_thread(self._check_seal)
        self.manifests = await asyncio.to_thread(
            lambda: [
                open_manifest(context.state.rule, seal, each, self._store.get(each.manifest.digest))
                for each in seal.roster
            ]
        )
        self.changed.notify()

    async def _reduce(self, indices: list[int]) -> None:
        seal = self.seal.message
        if self._reduces_all and indices:
            pairs = zip(seal.roster, self.manifests, strict=True)
            others = (pair for pair in pairs if pair[0].hotkey != self._context.me)
            await all_of(*(self._bundle(member.manifest, each.parts) for member, each in others))
        try:
            await all_of(*(self._reduce_part(index, self.manifests) for index in indices))
        except InvalidError as error:
            if self._is_voted_on:
                raise  # to the voters, a part that its reducer serves is one that it has checked
            self._dispute(error)
        except NotFoundError as error:
            log.warning("round %d: we could not reduce our parts: %s", seal.round, error)

    async def _bundle(self, listing: BlobRef, refs: Sequence[BlobRef]) -> None:
        context, seal = self._context, self.seal.message
        if is_frugal(seal.version, context.state.rule):
            async with context.clock.until(self._member_patience):
                await context.fetcher.fetch_bundle(seal.hotkey, listing.digest, refs)

    async def _reduce_part(self, index: int, manifests: Sequence[Manifest]) -> None:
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
                await asyncio.to_thread(self._context.state.replay, index, self.base, seal)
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
