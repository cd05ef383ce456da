"""The replays that were drawn, one after the other, beside the rounds.

Those come first that somebody's pay waits for, and the shortest of them; the rest go by lot. One
that finds no turn within `Vesting.patience` lapses. That is nothing against its miner, who is drawn
again instead.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from protocol.base.errors import OperatorError, UnavailableError
from protocol.base.schema import as_reason
from protocol.base.tasks import Signal
from protocol.messages import Audit, BlobRef, Manifest, Signed
from protocol.peer import Peer
from protocol.state.shard_cache import ShardCache
from validator.auditing import evidence
from validator.auditing.replay import BAR, QUICK_BURN_IN, Case, Finding, InconclusiveError, Replayer
from validator.history import History
from validator.history.vesting import Vesting
from validator.measuring.worker import ModelWorker

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Drawn:
    round: int
    manifest: Signed[Manifest]
    cases: Sequence[Case]
    """The part that was drawn, and others that the same replay gives."""
    covers: float
    wait: float = 0.0
    """Its lot for a turn, which favours larger earnings."""
    accuser: str | None = None
    """The validator in whose replay it failed, if it is not our own draw."""
    miss: Finding | None = None
    """What the first replay found, while the second is due."""
    problem: object = "this validator had no time for it"
    not_before: int = 0

    @property
    def hotkey(self) -> str:
        return self.manifest.message.hotkey

    @property
    def steps(self) -> int:
        moments, first = self.cases[0].path.moments, self.cases[0].script(QUICK_BURN_IN)
        return max(moments[each.send.cut].at for each in self.cases) - moments[first.start].at


class Replays:
    def __init__(
        self, peer: Peer, shards: ShardCache, worker: ModelWorker, history: Callable[[], History]
    ) -> None:
        self.on_audit: Callable[[Audit], None] = lambda audit: None
        self.on_evidence: Callable[[BlobRef], None] = lambda accusation: None
        self.slanderers: set[str] = set()
        """The validators that have accused a miner of what passes here with ease."""
        self.owed: set[str] = set()
        """The miners whose last draw lapsed."""
        self.queue: list[Drawn] = []
        self.changed = Signal()
        self._peer, self._worker, self._history = peer, worker, history
        turn = partial(worker.with_trainer, peer.run.spec.inner)
        self._replayer = Replayer(
            peer.rule,
            peer.run.spec,
            shards,
            peer.clock.hash_of,
            peer.store.get,
            turn,
        )
        self._patience = Vesting.of(peer.run.spec).patience
        self._accused = 0
        self._has_passed = False
        """Until somebody has, a miss may be this machine's, and nobody fails."""

    def add(self, drawn: Drawn) -> None:
        cases, trace = drawn.cases, drawn.manifest.message.trace
        first, last = min(e.first_place for e in cases), max(e.send.place for e in cases)
        blobs = cases[0].path.chain.blobs(first, last)
        self._peer.store.hold(drawn, [*blobs, *([trace.digest] if trace else [])])
        if not drawn.accuser:
            self.owed.discard(drawn.hotkey)
        self.queue.append(drawn)
        self.changed.notify()

    def is_settled(self, hotkey: str, round: int) -> bool:
        """Whether another failure of that miner in that round would change nothing."""
        account, now = self._history().miners.get(hotkey), self._peer.clock.block
        is_taken_up = any(each.accuser and each.hotkey == hotkey for each in self.queue)
        is_forfeit = account is None or (bool(account.barred) and not account.unvested)
        return is_taken_up or is_forfeit or now >= self._deadline(round)

    def lapse(self, hotkey: str, round: int, problem: object) -> None:
        self.owed.add(hotkey)
        reason = as_reason(f"its replay lapsed: {problem}")
        self.conclude(Audit(hotkey=hotkey, passed=True, lapsed=True, reason=reason, round=round))

    def conclude(self, audit: Audit) -> None:
        level = logging.INFO if audit.passed else logging.WARNING
        log.log(level, "round %d: audit of %s: %s", audit.round, audit.hotkey[:8], audit.reason)
        if not audit.passed:
            for each in [each for each in self.queue if each.hotkey == audit.hotkey]:
                self._drop(each)
        self.on_audit(audit)

    async def run(self) -> None:
        clock = self._peer.clock
        while True:
            await self.changed.wait_for(lambda: self.queue)
            for drawn in [each for each in self.queue if clock.block >= self._deadline(each.round)]:
                self._drop(drawn)
                self.lapse(drawn.hotkey, drawn.round, drawn.problem)
            due = [e for e in self.queue if e.not_before <= clock.block]
            if not due:
                await clock.pause()
                continue
            drawn = min(due, key=self._rank)
            try:
                await self._look(drawn)
            except InconclusiveError as error:
                self._drop(drawn)
                self.lapse(drawn.hotkey, drawn.round, error)
            except (UnavailableError, OperatorError, OSError, torch.OutOfMemoryError) as error:
                log.warning("round %d: we could not replay a miner: %s", drawn.round, error)
                drawn.problem = error
                drawn.not_before = clock.block + self._peer.run.spec.blocks_per_round
            finally:
                self.changed.notify()
                self._worker.release_trainer()

    async def idle(self, *, wholly: bool) -> None:
        """Until no replay is left that can be made now, or none that somebody's pay waits for."""

        def is_due(drawn: Drawn) -> bool:
            return not drawn.not_before and (wholly or self._rank(drawn)[0] < 2)

        await self.changed.wait_for(lambda: not any(map(is_due, self.queue)))

    def _deadline(self, round: int) -> int:
        return self._peer.run.boundary(round + self._patience + 1)

    def _rank(self, drawn: Drawn) -> tuple[int, float]:
        account = self._history().miners.get(drawn.hotkey)
        is_in_doubt = any(each.miss and each.hotkey == drawn.hotkey for each in self.queue)
        if not is_in_doubt and account and account.waiting:
            return 0, drawn.steps
        return 1 if drawn.miss else 3 if is_in_doubt else 2, drawn.wait

    async def _look(self, drawn: Drawn) -> None:
        if false := [case for case in drawn.cases if case.false_header]:
            drawn.cases = false
            await self._end(drawn, None)
        elif drawn.miss:
            found = await self._replayer.second(drawn.cases[0], drawn.miss)
            if not found.passes and not self._has_passed:
                raise InconclusiveError(
                    f"it scored {found.score:.3f}, but nobody has passed here yet"
                )
            await self._end(drawn, found)
        else:
            findings = zip(await self._replayer.first(drawn.cases), drawn.cases, strict=True)
            worst, case = min(findings, key=lambda each: each[0].score - each[0].bar)
            drawn.cases, drawn.miss = [case], None if worst.passes else worst
            if worst.passes:
                await self._end(drawn, worst)

    async def _end(self, drawn: Drawn, found: Finding | None) -> None:
        passed = found is not None and found.passes
        self._has_passed |= passed
        if drawn.accuser and passed:  # it was no fair draw, so it vouches for nothing
            if found and found.score >= BAR:
                self.slanderers.add(drawn.accuser)
            self._drop(drawn)
            return
        audit = Audit(
            hotkey=drawn.hotkey,
            passed=passed,
            reason=drawn.cases[0].describe(found),
            round=drawn.round,
            score=found.score if found else 0.0,
            bar=found.bar if found else None,
            stretch=drawn.cases[0].stretch,
            covers=drawn.covers,
            evidence=None if passed else await self._keep_evidence(drawn),
        )
        self._drop(drawn)
        self.conclude(audit)

    async def _keep_evidence(self, drawn: Drawn) -> BlobRef | None:
        peer, (case, *_), trace = self._peer, drawn.cases, drawn.manifest.message.trace
        accusation, blobs = evidence.accuse(drawn.manifest, case)
        folder, ref = peer.settings.folder / evidence.FOLDER, BlobRef.of(accusation.blob)
        try:
            held = [*map(peer.store.put, blobs), *([trace.digest] if trace else [])]
            self._accused += 1
            peer.store.hold(("accusation", self._accused % peer.run.spec.roster.seats), held)
            if not drawn.accuser:
                self.on_evidence(ref)
            await asyncio.to_thread(evidence.write, folder, drawn.manifest, case, peer.store.get)
        except (OSError, UnavailableError) as error:
            log.error("round %d: we keep no evidence of a failed replay: %s", drawn.round, error)
            return None
        return ref

    def _drop(self, drawn: Drawn) -> None:
        if drawn in self.queue:
            self.queue.remove(drawn)
        self._peer.store.release(drawn)
        self.changed.notify()
