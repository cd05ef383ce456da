"""Turning a miner's progress into contributions, and the swarm's results into its weights.

Only copies touch the training thread. Encoding, hashing and writing happen beside it.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from node.miner import state_file
from node.miner.inner_loop import Claims, LocalWork
from node.miner.migration import migrate
from node.miner.own_hand import OwnHand, rows_by_block
from node.miner.receipt_book import ReceiptBook
from node.miner.saver import Saver
from node.miner.training_thread import TrainingThread
from protocol.base.errors import InvalidError, NotFoundError
from protocol.dealing import next_rows
from protocol.messages import Anchor, BlobRef, Manifest, Seal, Signed, Signer, open_signed
from protocol.messages.parts import wrap_part
from protocol.messages.reduction import payload_of
from protocol.run import Round, Run
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.state.journal import Journal
from protocol.training.data.stretches import Stretches
from protocol.training.steps import StepStats
from protocol.training.trainer import Trainer
from protocol.update.feedback import ErrorFeedback

log = logging.getLogger(__name__)

RowsRead = dict[int, Stretches]


class Contributor:
    def __init__(
        self,
        run: Run,
        signer: Signer,
        clock: Clock,
        view: ChainView,
        state: GlobalState,
        journal: Journal,
        folder: Path,
        inner_loop: LocalWork,
        thread: TrainingThread,
    ) -> None:
        self._run = run
        self._signer = signer
        self._clock = clock
        self._view = view
        self._state = state
        self._journal = journal
        self._me = signer.address
        self._rule, self._store = state.rule, state.store
        self.inner_loop = inner_loop
        inner_loop.book = ReceiptBook.of(run.spec, self._me)
        inner_loop.max_steps = run.spec.max_steps_per_round
        self.hand = OwnHand(run, self._me, view, state, inner_loop)
        self.thread = thread
        self.feedback = ErrorFeedback(self._rule, _gpu_of(inner_loop))
        self.pending: Signed[Manifest] | None = None
        """Announced, and its round not yet applied."""
        self.base: Anchor | None = None
        self._scratch = torch.empty(self._rule.layout.size)
        self._saver = Saver(folder)
        self._resumed_at: Anchor | None = None
        """After a restart, the scratch holds the saved progress, which was made on this seal."""
        self._optimizer_copy: dict[str, Tensor] | None = None
        self._changing = False
        self._digests: dict[int, str] = {}

    async def restore(self) -> None:
        """This leaves us with no base, so `apply` starts from the global weights."""
        folder = self._saver.folder
        await asyncio.to_thread(migrate, folder)
        cut = await asyncio.to_thread(
            state_file.load, folder / state_file.CUT, self.feedback.buffer
        )
        self._saver.cut = cut.cut if cut else ""
        progress = await asyncio.to_thread(
            state_file.load, folder / state_file.PROGRESS, self._scratch
        )
        if progress and progress.cut != self._saver.cut:
            progress = None
        self._resumed_at = progress.base if progress else None
        if cut and progress and progress.base != cut.base and self._rule.config.unsent == "weights":
            self.feedback.clear()  # since the cut, the buffer has moved into the progress
        if optimizer := await asyncio.to_thread(state_file.load_optimizer, folder):
            await self.thread.between_steps(lambda: self._load_optimizer(optimizer))
        if cut and cut.pending:  # If its round is over, `apply` settles it once more.
            self._set_pending(open_signed(Manifest, cut.pending.encode(), self._run.id))
        if notes := progress or cut:
            await self.thread.between_steps(lambda: self._count(notes))
            log.info("resumed from %s, saved at round %d", folder, notes.base.round)

    async def begin(self, number: int) -> None:
        """Train for that round from now on."""
        begin = await self._beginning(number)
        announced = rows_by_block(self.pending.message) if self.pending else {}
        await self.thread.between_steps(lambda: begin(announced))

    async def contribute(self, round: Round) -> Signed[Manifest] | None:
        """Cut off the progress so far and train on. None if there is nothing to announce."""
        if self.pending:  # a restart in the middle of a round: never a second manifest
            return self.pending if self.pending.message.round == round.number else None
        inner_loop, local = self.inner_loop, self._scratch
        begin = await self._beginning(round.number + 1)

        def cut() -> tuple[Claims, RowsRead, bytes, StepStats, Callable[[], None]]:
            (claims, receipts), trainer = inner_loop.take_claims(), inner_loop.trainer
            self._digests = dict(inner_loop.digests)
            rows = self.hand.read(claims)
            begin(rows)
            copied = trainer.snapshot_weights(local)
            return claims, rows, receipts, inner_loop.take_stats(), copied

        with self._change():
            claims, rows, receipts, stats, copied = await self.thread.between_steps(cut)
            await asyncio.to_thread(copied)
            if not claims:
                return None
            self._saver.name_new_cut()
            payloads = await asyncio.to_thread(self.encode, round, local)
            try:
                parts = await asyncio.to_thread(self._store_parts, round, payloads)
                if receipts:
                    await self._store.add(receipts)
            except OSError:
                await asyncio.to_thread(self._give_back_payloads, payloads)
                await self.thread.between_steps(lambda: inner_loop.return_claims(claims, receipts))
                raise
            manifest = self.describe(round, claims, rows, parts, receipts, stats)
            self._set_pending(self._signer.sign(manifest))
        self._journal.note_training(
            manifest.tokens, stats.loss if stats.steps > stats.skipped else None
        )
        if self.base:
            await self._save_cut(self.base)
        return self.pending

    def encode(self, round: Round, local: Tensor) -> list[bytes]:
        return self.feedback.contribute(local)

    def describe(
        self,
        round: Round,
        claims: Claims,
        rows: RowsRead,
        parts: Sequence[BlobRef],
        receipts: bytes,
        stats: StepStats,
    ) -> Manifest:
        run, steps, uid = self._run, sum(claims.values()), self.hand.uid
        return Manifest(
            run=run.id,
            hotkey=self._me,
            round=round.number,
            base=self._state.head.message.state_digest,
            tokens=steps * run.spec.inner.page_tokens,
            inner_step=steps,
            block_list=tuple(claims),
            page_counts=tuple(claims.values()),
            parts=tuple(parts),
            grad_norm=stats.grad_norm if stats.steps and math.isfinite(stats.grad_norm) else None,
            receipts=BlobRef.of(receipts) if receipts else None,
            uid=uid,
            rows=None if uid is None else tuple(rows.values()),
        )

    async def apply(self) -> None:
        """Settle our contribution if its round is over, and move our weights to the head."""
        with self._change():
            await self._drop_void_work()
            if self.pending and self._is_applied(self.pending.message.round):
                await self._settle(self.pending.message)
                self.pending = None
            if self.base != self._state.applied:
                if self.inner_loop.is_seeded_before(
                    self._run.boundary(self._state.head.message.round)
                ):
                    # We missed that boundary, and pages of the old seed could not be claimed.
                    await self.begin(self._run.round_at(self._clock.block) + 1)
                await self._rebase(self._state.head.message)
                self.base = self._state.applied
                await self._keep_to_our_hand()

    async def save(self) -> None:
        """What matters most comes first, in case we are not given the time for all of it."""
        await self._saver.settle()
        if self._changing or self.base is None:
            return  # what is on disk is older, but hangs together
        if not self._saver.has_cut:
            await self._save_cut(self.base)
        trainer = self.inner_loop.trainer

        def copy() -> tuple[Claims, bytes, dict[int, str]]:
            trainer.read_weights(self._scratch)
            return *self.inner_loop.claimable(), dict(self.inner_loop.digests)

        claims, receipts, digests = await self.thread.between_steps(copy)
        notes = state_file.Notes(
            cut=self._saver.cut,
            base=self.base,
            claims=claims,
            receipts=receipts,
            digests=digests,
            dealt=self.inner_loop.dealt,
        )
        await self._saver.save_progress(notes, self._scratch, self.feedback.ref)
        self._optimizer_copy = await self.thread.between_steps(
            lambda: trainer.optimizer_state(self._optimizer_copy)
        )
        await self._saver.save_optimizer(self._optimizer_copy)

    async def _save_cut(self, base: Anchor) -> None:
        pending = self.pending.blob.decode() if self.pending else None
        notes = state_file.Notes(
            cut=self._saver.cut, base=base, digests=self._digests, pending=pending
        )
        await self._saver.save_cut(state_file.Saved(notes, self.feedback.buffer))

    @contextmanager
    def _change(self) -> Iterator[None]:
        """A cancelled change leaves the state half-way for good, and it must not be saved."""
        self._changing = True
        try:
            yield
        except (OSError, NotFoundError):
            self._changing = False
            raise
        self._changing = False

    async def _beginning(self, number: int) -> Callable[[RowsRead], None]:
        """For the training thread, which gives it the rows of our unsealed manifest."""
        run, block, inner_loop = self._run, self._clock.block, self.inner_loop
        if run.is_idle(number):
            return lambda _: inner_loop.pause()
        block_hash = await self._clock.hash_of(block)
        rate_factor, hand = run.rate_factor(number), self.hand.at(block)

        def begin(announced: RowsRead) -> None:
            spent = (*announced.values(), *self.hand.read(inner_loop.claims).values())
            inner_loop.begin(block, block_hash, rate_factor, next_rows(hand, sum(spent, ())))

        return begin

    async def _keep_to_our_hand(self) -> None:
        """We may have begun by a table that is rounds old, or have lost our last manifest."""
        if self.hand.is_followed():
            return
        inner_loop, was_training = self.inner_loop, self.inner_loop.is_training
        log.info("our steps since the boundary were not on our next rows, so we claim none")

        def stop() -> None:
            inner_loop.pause()
            inner_loop.disclaim()

        await self.thread.between_steps(stop)
        if was_training:
            await self.begin(self._run.round_at(self._clock.block) + 1)

    async def _drop_void_work(self) -> None:
        """After a rollback, nothing that was made on the void rounds may reach the run."""
        base = self.base or self._resumed_at
        if base and self._run.is_void(base.round) and base != self._state.applied:
            self.pending = self.base = self._resumed_at = None
            self.feedback.clear()
            await self.thread.between_steps(self.inner_loop.disclaim)
            await self.thread.between_steps(self.inner_loop.trainer.reset_optimizer)
            await self.begin(self._run.round_at(self._clock.block) + 1)

    def _is_applied(self, number: int) -> bool:
        head = self._state.head.message.round
        settled = self._view.has_settled(self._run.round(number))
        return head >= number or (settled and head == self._view.head.round)

    async def _settle(self, manifest: Manifest) -> None:
        state = self._state
        seal = state.seal_of(manifest.round)
        if state.was_skipped(manifest.round):
            await asyncio.to_thread(self._give_back, manifest)
            claims = dict(zip(manifest.block_list, manifest.page_counts, strict=True))
            self.inner_loop.dealt = rows_by_block(manifest) | self.inner_loop.dealt
            self.inner_loop.carried_until = self._run.boundary(manifest.round)
            with suppress(NotFoundError):  # without their receipts, they would count as false
                ref, inner_loop = manifest.receipts, self.inner_loop
                receipts = await self._store.read(ref.digest) if ref else b""
                await self.thread.between_steps(lambda: inner_loop.return_claims(claims, receipts))
        elif seal and (rejection := seal.message.rejection_of(self._me)):
            log.warning("round %d: we were rejected: %s", manifest.round, rejection.reason)
            self.feedback.clear()

    async def _rebase(self, head: Seal) -> None:
        feedback, state, delta = self.feedback, self._state, self._scratch
        boundary = self._run.boundary(head.round)

        async def move(move_weights: Callable[[], None]) -> None:
            def in_one_turn() -> None:  # every turn waits for a step to end
                self.inner_loop.drop_claims_before(boundary)
                move_weights()

            await self.thread.between_steps(in_one_turn)

        is_sound = await asyncio.to_thread(lambda: math.isfinite(feedback.ref.sum()))
        if self.base is None or head.previous != self.base or not is_sound:
            # Progress made on a state that is rounds old, or that diverged, is worth nothing.
            weights = await asyncio.to_thread(state.weights, head, feedback.ref)
            resumes = self._resumed_at is not None and self._resumed_at in (
                state.applied,
                head.previous,
            )
            if resumes:
                weights = await asyncio.to_thread(self._scratch.add_, weights)
            self._resumed_at = None
            await move(lambda: self._restart_from(weights, is_sound, resumes))
            return

        def measure() -> None:
            for index in range(state.rule.layout.parts):
                try:
                    feedback.rebase(index, state.part_weights(index, head), delta)
                except NotFoundError:
                    delta[state.rule.layout.span(index).start :].zero_()
                    raise

        try:
            await asyncio.to_thread(measure)
        except NotFoundError:  # a rotten piece: the parts before it have moved, and must match
            await move(lambda: self.inner_loop.trainer.add_to_weights(delta))
            raise
        await move(lambda: self.inner_loop.trainer.add_to_weights(delta))

    def _restart_from(self, weights: Tensor, keep_optimizer: bool, keep_claims: bool) -> None:
        if not keep_claims:
            self.inner_loop.disclaim()
        self.inner_loop.trainer.write_weights(weights)
        if not keep_optimizer:
            self.inner_loop.trainer.reset_optimizer()

    def _load_optimizer(self, state: dict[str, Tensor]) -> None:
        try:
            self.inner_loop.trainer.load_optimizer_state(state)
        except InvalidError as error:
            log.error("the saved optimizer state does not fit (%s); starting it afresh", error)

    def _count(self, notes: state_file.Notes) -> None:
        self.inner_loop.return_claims(notes.claims, notes.receipts)
        self.inner_loop.digests, self.inner_loop.dealt = dict(notes.digests), dict(notes.dealt)

    def _set_pending(self, manifest: Signed[Manifest]) -> None:
        self.pending = manifest
        # Held until the next one, because validators audit after the round is applied.
        digests = [manifest.ref.digest, *(ref.digest for ref in manifest.message.blobs)]
        self._store.hold("contribution", digests)

    def _store_parts(self, round: Round, payloads: Sequence[bytes]) -> list[BlobRef]:
        refs = []
        for index, payload in enumerate(payloads):
            blob = wrap_part(self._run.id, round.number, self._me, index, payload)
            refs.append(BlobRef(digest=self._store.put(blob), length=len(blob)))
        return refs

    def _give_back(self, manifest: Manifest) -> None:
        for index in range(len(manifest.parts)):
            with suppress(NotFoundError):
                self.feedback.give_back(index, payload_of(manifest, index, self._store.get))

    def _give_back_payloads(self, payloads: Sequence[bytes]) -> None:
        for index, payload in enumerate(payloads):
            self.feedback.give_back(index, payload)


def _gpu_of(inner_loop: LocalWork) -> torch.device | None:
    """The GPU that this process trains on. Those of a sharded trainer belong to its ranks."""
    trainer = inner_loop.trainer
    return (
        trainer.device if isinstance(trainer, Trainer) and trainer.device.type == "cuda" else None
    )
