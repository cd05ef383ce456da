"""A coordinator's vote on another's seal.

It objects only to what every honest voter finds alike, or else a miner could make coordinators
outvote each other. Where judgements may differ, each validator's own decides whom it pays.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from protocol.base.errors import InvalidError, NotFoundError, RefusedError, UnavailableError
from protocol.base.reasons import Code
from protocol.base.tasks import Signal, all_of, first_of
from protocol.commitments.votes import statement
from protocol.messages import Seal, Signer, anchor_of
from protocol.messages.reduction import reduce_part
from protocol.run import Round, Run, Slot
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.swarm.allreduce import AllReduce
from protocol.swarm.fetching import Fetcher
from protocol.swarm.follower import Follower
from protocol.swarm.requests import LONG_POLL_SECONDS, Request
from validator.history import History
from validator.measuring.inputs import Base
from validator.measuring.sampling import chance
from validator.measuring.worker import ModelWorker
from validator.screening.loss_check import RUINOUS_RISE
from validator.screening.review import Reviewer
from validator.screening.screener import Screener

log = logging.getLogger(__name__)

SAMPLED_SHARE = 1 / 8
"""Of the parts. A voter also recomputes each part that no member has reduced and served."""
_EXACT_TESTS = (Code.MALFORMED, Code.DIVERGED, Code.ALL_ZERO, Code.NORM_OUTLIER)
_PASSES = 4


class Voter:
    def __init__(
        self,
        run: Run,
        signer: Signer,
        clock: Clock,
        view: ChainView,
        state: GlobalState,
        fetcher: Fetcher,
        follower: Follower,
        worker: ModelWorker,
        screener: Screener,
        reviewer: Reviewer,
        history: Callable[[], History],
    ) -> None:
        self.objections: dict[str, tuple[Seal, str]] = {}
        """By coordinator: the last of its seals that we voted against, and why."""
        self._run = run
        self._signer = signer
        self._clock = clock
        self._view = view
        self._state = state
        self._fetcher = fetcher
        self._follower = follower
        self._worker = worker
        self._screener = screener
        self._reviewer = reviewer
        self._history = history
        self._started = clock.block
        self._votes: dict[str, bytes | str] = {}
        """By the digest of this round's seals: our signature, or our objection."""
        self._decided = Signal()

    async def answer(self, caller: str, request: Request) -> bytes:
        with suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL_SECONDS):
                await self._decided.wait_for(lambda: request.digest in self._votes)
        vote = self._votes.get(request.digest, b"")
        if isinstance(vote, str):
            raise RefusedError(vote)
        return vote

    async def vote(self, round: Round) -> None:
        """Once in each slot, until the round settles."""
        me, self._votes = self._signer.address, {}
        if (
            self._run.quorum(round.number) > 1
            and me in self._run.spec_for(round.number).coordinators
        ):
            # In a slot that began before this process did, we may have voted already.
            slots = (e for e in round.slots if e.hotkey != me and e.start >= self._started)
            await first_of(self._vote_in_each(round, slots), self._settled(round))

    async def _vote_in_each(self, round: Round, slots: Iterable[Slot]) -> None:
        await all_of(*(self._vote_in(round, slot) for slot in slots))

    async def _settled(self, round: Round) -> None:
        await self._view.settle(round)

    async def _vote_in(self, round: Round, slot: Slot) -> None:
        key, view = (round.number, slot.hotkey), self._view
        async with self._clock.until(slot.end):
            await self._follower.joined.wait_for(lambda: key in self._follower.all_reduces)
            all_reduce = self._follower.all_reduces[key]
            signed, seal = all_reduce.seal, all_reduce.seal.message
            try:
                await self._examine(all_reduce, slot)
            except InvalidError as error:
                log.error("round %d: we vote against %s: %s", seal.round, seal.hotkey, error)
                self.objections[seal.hotkey] = seal, str(error)
                self._votes[signed.ref.digest] = str(error)
            except (UnavailableError, OSError) as error:
                log.warning("round %d: we cannot vote: %s", seal.round, error)
            else:
                await view.changed.wait_for(lambda: view.is_open_to(slot, round))
                if seal.previous == view.head:
                    vote = statement(self._run.id, anchor_of(signed), seal.hotkey)
                    self._votes[signed.ref.digest] = self._signer.endorse(vote)
            self._decided.notify()

    async def _examine(self, all_reduce: AllReduce, slot: Slot) -> None:
        """Returns only if the seal deserves our vote."""
        seal, base = all_reduce.seal.message, all_reduce.base
        entropy = self._signer.secret(f"vote {all_reduce.seal.ref.digest}")
        parts = sorted(range(len(seal.reduced)), key=lambda index: chance("part", entropy, index))
        sample = parts[: math.ceil(len(parts) * SAMPLED_SHARE)]
        unreduced = [index for index in parts if seal.reducers[index] is None]
        first = list(dict.fromkeys([*sample, *unreduced]))

        async def check_result() -> None:
            await all_reduce.changed.wait_for(lambda: all_reduce.over)
            if all_reduce.disputes:
                raise InvalidError(all_reduce.disputes[0])
            unserved = [i for i in parts if i not in all_reduce.served and i not in first]
            await self._recompute(all_reduce, unserved)
            if not all_reduce.held:
                raise NotFoundError("we do not hold its result")
            await self._check_loss(seal, base, entropy)

        await all_of(
            check_result(),
            self._recompute(all_reduce, first),
            self._check_rejections(seal, base, slot),
        )

    async def _recompute(self, all_reduce: AllReduce, indices: Sequence[int]) -> None:
        seal, state = all_reduce.seal.message, self._state
        await all_reduce.changed.wait_for(lambda: all_reduce.manifests or all_reduce.over)
        if all_reduce.disputes:
            raise InvalidError(all_reduce.disputes[0])
        if not (manifests := all_reduce.manifests):
            raise NotFoundError("not all of its manifests were served")
        turn = asyncio.Lock()

        async def recompute(index: int) -> None:
            find = self._fetcher.find
            await all_of(
                *(find(e.parts[index], [seal.hotkey, e.hotkey], _PASSES) for e in manifests)
            )
            async with turn:
                await asyncio.to_thread(
                    reduce_part, state.rule, seal, manifests, index, state.store.get
                )

        await all_of(*map(recompute, indices))

    async def _check_loss(self, seal: Seal, base: Seal, entropy: str) -> None:
        """A coordinator that merges a friend's poison has done its sums right."""
        store = self._state.store
        rise = await self._worker.run(
            self._screener.rise,
            *(seal.round, Base.of(base, store), lambda i: store.get(seal.pieces[i]), entropy),
        )
        if rise > 2 * RUINOUS_RISE:
            raise InvalidError(f"its state raises the loss on fresh data by {rise:.0%}")

    async def _check_rejections(self, seal: Seal, base: Seal, slot: Slot) -> None:
        """What cannot be screened in time holds up no vote, or a rejected miner could."""
        exact = {e.hotkey: e for e in seal.rejections if e.manifest and e.code in _EXACT_TESTS}
        manifests = {hotkey: each.manifest for hotkey, each in exact.items() if each.manifest}
        last_chance = slot.end - self._run.spec.deadlines.anchor - 1
        by = (self._clock.block + last_chance) // 2
        async with self._clock.until(last_chance):
            upheld = await self._reviewer.review(seal, base, manifests, self._history(), by)
            for hotkey, found in upheld.items():
                if exact[hotkey].code != Code.NORM_OUTLIER or found.has_usual_norm:
                    raise InvalidError(
                        f"it rejects {hotkey[:8]} as {exact[hotkey].code}, which is plainly false"
                    )
