"""A miner's claim on each round: which pages it reads, and the manifest that says so."""

import logging
import math
from collections.abc import Callable

from node.miner.diary import Diary
from node.miner.inner_loop import Claims, InnerLoop, LocalWork
from node.miner.local_weights import LocalWeights
from node.miner.own_hand import OwnHand, rows_by_block
from node.miner.training_thread import TrainingThread
from protocol.dealing import next_rows
from protocol.messages import Anchor, BlobRef, Manifest, Signed
from protocol.peer import Peer
from protocol.run import Round
from protocol.sync.log import Tally
from protocol.training.data.stretches import Stretches
from protocol.training.steps import StepStats

log = logging.getLogger(__name__)

RowsRead = dict[int, Stretches]

ANNOUNCING_BLOCKS = 2
"""One by which our clock may lag, and one for the manifest's way."""


class Contributor:
    def __init__(
        self,
        peer: Peer,
        inner_loop: LocalWork,
        thread: TrainingThread,
        weights: Callable[..., LocalWeights] = LocalWeights,
    ) -> None:
        run = self._run = peer.run
        self._peer, self._clock, self._state = peer, peer.clock, peer.state
        self.inner_loop = inner_loop
        inner_loop.max_steps = run.spec.max_steps_per_round
        self.thread = thread
        if run.spec.is_replayed and isinstance(inner_loop, InnerLoop):
            inner_loop.save = Diary(peer.settings.folder, run, peer.me, inner_loop).save
        self.hand = OwnHand(run, peer.me, peer.view, peer.state, inner_loop)
        self.weights = weights(
            run,
            peer.rule.layout,
            peer.log,
            peer.state.scratch,
            inner_loop,
            peer.clock.block_seconds,
        )
        peer.log.listener = peer.follower.source = self.weights
        self.pending: Signed[Manifest] | None = None
        """Announced, and its round not yet settled."""
        self._base: Anchor | None = None
        self._rate_factor: float | None = None
        self._steps_at_base = 0

    async def begin(self, number: int) -> None:
        """Train for that round from now on."""
        begin = await self._beginning(number)
        with self.inner_loop.lock:
            begin(rows_by_block(self.pending.message) if self.pending else {})

    async def resume(self, number: int) -> None:
        """We began that round as if the one before it would be sealed. If it was skipped, the
        schedule stands still, and what was to be the last round is followed by another."""
        if not self.inner_loop.is_training or self._rate_factor != self._run.rate_factor(number):
            await self.begin(number)

    async def contribute(self, round: Round) -> Signed[Manifest] | None:
        """Close the account of the steps so far, and train on. None if there were none."""
        inner_loop, begin = self.inner_loop, await self._beginning(round.number + 1)
        with inner_loop.lock:
            claims, stats, trace = inner_loop.take_claims(), inner_loop.take_stats(), b""
            rows, inner_loop.announced = self.hand.read(claims), sum(claims.values())
            if claims and isinstance(inner_loop, InnerLoop):
                traced = inner_loop.take_trace(claims, self._peer.log.tip.digest)
                trace = traced.model_dump_json().encode() if self._run.spec.is_replayed else b""
                inner_loop.save(True)
            begin(rows)
        if not claims:
            return None
        self.pending = manifest = self._peer.signer.sign(
            self.describe(round, claims, rows, trace, stats)
        )
        # Held until the next one, because validators audit after the round is sealed.
        self._peer.store.hold("manifest", [manifest.ref.digest, BlobRef.of(trace).digest])
        for blob in filter(None, (manifest.blob, trace)):
            await self._peer.store.add(blob)
        loss = stats.loss if stats.steps > stats.skipped else None
        self._peer.journal.note_training(manifest.message.tokens, loss)
        return manifest

    def describe(
        self, round: Round, claims: Claims, rows: RowsRead, trace: bytes, stats: StepStats
    ) -> Manifest:
        run, steps, uid = self._run, sum(claims.values()), self.hand.uid
        return Manifest(
            run=run.id,
            hotkey=self._peer.me,
            round=round.number,
            base=self._state.head.message.state_digest,
            tokens=steps * run.spec.inner.page_tokens,
            inner_step=steps,
            block_list=tuple(claims),
            page_counts=tuple(claims.values()),
            grad_norm=stats.grad_norm if stats.steps and math.isfinite(stats.grad_norm) else None,
            held_out=self.inner_loop.take_held_out(),
            trace=BlobRef.of(trace) if trace else None,
            uid=uid,
            rows=None if uid is None else tuple(rows.values()),
        )

    async def apply(self) -> None:
        """Settle our manifest if its round is over, and keep only claims that the head allows."""
        run, inner_loop, head = self._run, self.inner_loop, self._state.head.message
        is_void = self._base is not None and run.is_void(self._base.round)
        if is_void and self._base != self._state.applied:
            self.pending, inner_loop.announced = None, 0
            run.note_head(head)  # the schedule goes back too
            await self._start_afresh()
        if self.pending and self._has_settled(self.pending.message.round):
            self._settle(self.pending.message)
            self.pending, inner_loop.announced = None, 0
        if self._base == self._state.applied:
            return
        self._base, self._steps_at_base = self._state.applied, inner_loop.steps
        if run.spec.epochs:
            view = self._peer.view
            miners = head.members or {key for key in view.neurons if not view.is_validator(key)}
            inner_loop.max_steps = run.step_limit(len({*miners, self._peer.me} - {view.owner}))
        if inner_loop.is_seeded_before(run.boundary(head.round)):
            # We missed that boundary, and pages of the old seed could not be claimed.
            await self.begin(run.round_at(self._clock.block) + 1)
        with inner_loop.lock:
            inner_loop.drop_claims_before(run.boundary(head.round))
            is_followed = self.hand.is_followed()
        if not is_followed:  # we began by a table that is rounds old, or lost our last manifest
            log.info("our steps since the boundary were not on our next rows, so we claim none")
            await self._start_afresh()

    @property
    def has_unsealed(self) -> bool:
        """Whether some of our work has yet to be merged, or was merged since the last seal."""
        weights, ours = self.weights, self._peer.log
        return weights.has_unsent or not ours.base or weights.merged_in > ours.start.number

    async def has_work_for(self, round: Round) -> bool:
        """Without any, a manifest could only fail, and the claims wait for the next round. A slow
        step that is under way may end for as long as a manifest would be in time."""

        def has_work() -> bool:
            return self.inner_loop.steps > self._steps_at_base or self.has_unsealed

        last_chance = round.close - ANNOUNCING_BLOCKS
        while not has_work() and self.inner_loop.is_stepping and self._clock.block < last_chance:
            await self._clock.pause()
        if self.inner_loop.is_resting and not has_work():  # or we would stay at the limit for ever
            with self.inner_loop.lock:
                self.inner_loop.disclaim()
        return has_work()

    async def _start_afresh(self) -> None:
        with self.inner_loop.lock:
            was_training = self.inner_loop.is_training
            self.inner_loop.pause()
            self.inner_loop.disclaim()
        if was_training:
            await self.begin(self._run.round_at(self._clock.block) + 1)

    async def _beginning(self, number: int) -> Callable[[RowsRead], None]:
        """To be called under the lock, with the rows of our unsealed manifest."""
        run, block, inner_loop = self._run, self._clock.block, self.inner_loop
        if run.is_idle(number):
            return lambda _: inner_loop.pause()
        block_hash = await self._clock.hash_of(block)
        rate_factor, hand = run.rate_factor(number), self.hand.at(block)

        def begin(announced: RowsRead) -> None:
            self._rate_factor = rate_factor
            spent = (*announced.values(), *self.hand.read(inner_loop.claims).values())
            inner_loop.begin(block, block_hash, rate_factor, next_rows(hand, sum(spent, ())))

        return begin

    def _has_settled(self, number: int) -> bool:
        head, view = self._state.head.message.round, self._peer.view
        settled = view.has_settled(self._run.round(number))
        return head >= number or (settled and head == view.head.round)

    def _settle(self, manifest: Manifest) -> None:
        seal, inner_loop, me = self._state.seal_of(manifest.round), self.inner_loop, self._peer.me
        if self._state.was_skipped(manifest.round):
            if not (self.weights.has_work or Tally.of(self._peer.log.entries).fragments[me]):
                return  # Its syncs were undone. A claim on those steps would keep us at the limit.
            with inner_loop.lock:
                inner_loop.dealt = rows_by_block(manifest) | inner_loop.dealt
                claims = zip(manifest.block_list, manifest.page_counts, strict=True)
                inner_loop.return_claims(dict(claims))
        elif seal and me not in seal.message.members:
            if rejection := seal.message.rejection_of(me):
                log.warning("round %d: we were rejected: %s", manifest.round, rejection.reason)
            if not self._peer.follower.is_seated(me):  # or our weights would drift for ever
                self.weights.restart()
