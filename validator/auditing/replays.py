"""The replays that were drawn, one after the other, beside the rounds.

Those come first that a stake relies on, the largest first, so that no flood of newcomers can make
one lapse. Earnings that wait take their turns by lot. A replay that finds no turn within
`Vesting.patience` lapses, and those that are made then stand in for it.

Nothing that a miner does can make a replay lapse. And nothing that this machine does may count
against a miner, so between a miss and the second replay somebody must have passed here.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from protocol.base.errors import OperatorError, UnavailableError
from protocol.base.schema import as_reason
from protocol.base.tasks import Signal
from protocol.messages import Audit, BlobRef, Manifest, Signed
from protocol.peer import Peer
from protocol.state.shard_cache import ShardCache
from validator.auditing import evidence
from validator.auditing.replay import QUICK_BURN_IN, Case, Replayer
from validator.auditing.scoring import Finding
from validator.history import History
from validator.history.vesting import Vesting
from validator.measuring.worker import ModelWorker

log = logging.getLogger(__name__)

STRIKES = 3
"""So many rounds in a row with most of its merged work in no trace, or so many replays that vouch
for nothing, and a miner is barred. A crash explains one, and the return from it another."""


@dataclass(eq=False)
class Drawn:
    round: int
    manifest: Signed[Manifest]
    lots: list[Sequence[Case]]
    """In the order of their draw: each a part, with the others that the same replay gives."""
    covers: float
    needed: int = 1
    """How many lots must pass. The others are for when a lot holds only faint parts."""
    waits: bool = False
    """The earnings do, so that no stake relies on it."""
    turn: float = 0.0
    is_complete: bool = True
    """Whether we hold all the records that a burn-in may need."""
    accuser: str | None = None
    """The validator in whose replay it failed, if it is not our own draw."""
    found: dict[int, tuple[Finding, Case]] = field(default_factory=dict)
    """By the place of each part's send."""
    miss: Sequence[Case] = ()
    """The parts whose second replay is due."""
    passes_before: int = 0
    """How many replays had passed here when it missed."""
    problem: object = "this validator had no time for it"
    not_before: int = 0

    @property
    def hotkey(self) -> str:
        return self.manifest.message.hotkey

    @property
    def steps(self) -> int:
        cases = self.lots[0]
        moments, first = cases[0].path.moments, cases[0].script(QUICK_BURN_IN)
        return max(moments[each.send.cut].at for each in cases) - moments[first.start].at

    @property
    def worst(self) -> tuple[Finding, Case]:
        return min(self.found.values(), key=lambda e: (e[0].passes, not e[0].fails, e[0].score))

    def note(self, cases: Sequence[Case], findings: Sequence[Finding]) -> None:
        self.found |= {e.send.place: (f, e) for f, e in zip(findings, cases, strict=True)}

    def next_lot(self) -> Sequence[Case]:
        """Empty when enough have passed."""
        needed = self.needed
        for lot in self.lots:
            if lot[0].send.place not in self.found:
                return lot
            seen = (self.found[e.send.place][0] for e in lot if e.send.place in self.found)
            if not (needed := needed - any(not each.replayed.is_faint for each in seen)):
                break
        return ()


class Replays:
    def __init__(
        self, peer: Peer, shards: ShardCache, worker: ModelWorker, history: Callable[[], History]
    ) -> None:
        self.on_audit: Callable[[Audit], None] = lambda audit: None
        self.on_evidence: Callable[[BlobRef], None] = lambda accusation: None
        self.slanderers: set[str] = set()
        """The validators that have accused a miner of what passes here with ease."""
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
            peer.state.scratch,
            turn,
        )
        self._patience = Vesting.of(peer.run.spec).patience
        self._accused = 0
        self._passes = 0
        self._control: Sequence[Case] = ()
        """The last parts that passed at once, to try this machine on."""
        self._strikes = Counter[str]()
        self._lapsed, self._made = sum(len(e.waiting) for e in history().miners.values()), 0
        """Replays of earnings that wait, since none did. A restart has lost those in the queue."""

    def add(self, drawn: Drawn) -> None:
        trace = drawn.manifest.message.trace
        blobs = _blobs([case for lot in drawn.lots for case in lot])
        self._peer.store.hold(drawn, [*blobs, *([trace.digest] if trace else [])])
        self.queue.append(drawn)
        self.changed.notify()

    def is_settled(self, hotkey: str, round: int) -> bool:
        """Whether another failure of that miner in that round would change nothing."""
        account, now = self._history().miners.get(hotkey), self._peer.clock.block
        is_taken_up = any(each.accuser and each.hotkey == hotkey for each in self.queue)
        is_forfeit = account is None or (bool(account.barred) and not account.unvested)
        return is_taken_up or is_forfeit or now >= self._deadline(round)

    def lapse(self, hotkey: str, round: int, problem: object, *, waits: bool) -> None:
        self._lapsed += waits
        reason, covers = as_reason(f"its replay lapsed: {problem}"), 0 if waits else 1
        self.conclude(
            Audit(
                hotkey=hotkey, passed=True, lapsed=True, reason=reason, round=round, covers=covers
            )
        )

    def conclude(self, audit: Audit) -> None:
        level = logging.INFO if audit.passed else logging.WARNING
        log.log(level, "round %d: audit of %s: %s", audit.round, audit.hotkey[:8], audit.reason)
        if not audit.passed:
            for each in [each for each in self.queue if each.hotkey == audit.hotkey]:
                self._drop(each)
        self.on_audit(audit)
        if not any(account.waiting for account in self._history().miners.values()):
            self._lapsed = self._made = 0

    async def run(self) -> None:
        clock = self._peer.clock
        while True:
            await self.changed.wait_for(lambda: self.queue)
            for drawn in [each for each in self.queue if clock.block >= self._deadline(each.round)]:
                self._give_up(drawn, drawn.problem)
            due = [e for e in self.queue if e.not_before <= clock.block]
            if not due:
                await clock.pause()
                continue
            drawn = min(due, key=self._rank)
            try:
                await self._look(drawn)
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
            return not drawn.not_before and (wholly or drawn.waits or bool(drawn.miss))

        await self.changed.wait_for(lambda: not any(map(is_due, self.queue)))

    def _deadline(self, round: int) -> int:
        return self._peer.run.boundary(round + self._patience + 1)

    def _rank(self, drawn: Drawn) -> tuple[bool, int, float]:
        """Among earnings that wait, another's first replay may save a miss its control."""
        account = self._history().miners.get(drawn.hotkey)
        if account and account.unvested and (account.held or not drawn.waits):
            return False, not drawn.miss, -account.unvested
        is_in_doubt = any(each.miss and each.hotkey == drawn.hotkey for each in self.queue)
        if drawn.miss and self._passes > drawn.passes_before:
            return True, 0, drawn.turn
        return True, 2 if drawn.miss else 3 if is_in_doubt else 1, drawn.turn

    async def _look(self, drawn: Drawn) -> None:
        """One replay."""
        if false := [case for lot in drawn.lots for case in lot if case.false_header]:
            await self._end(drawn, None, false[0])
            return
        if drawn.miss:
            await self._look_again(drawn)
        else:
            await self._look_first(drawn)
        found, case = drawn.worst
        if drawn not in self.queue or drawn.miss or (found.passes and drawn.next_lot()):
            return
        if found.passes or found.fails or drawn.is_complete:
            await self._end(drawn, found, case)
        else:
            self._give_up(drawn, "this validator has not followed for long enough")

    async def _look_first(self, drawn: Drawn) -> None:
        cases = [case for case in drawn.next_lot() if case.send.place not in drawn.found]
        drawn.note(cases, findings := await self._replayer.first(cases))
        drawn.miss = [case for found, case in drawn.found.values() if not found.passes]
        if drawn.miss:
            drawn.passes_before = self._passes
        elif not all(each.replayed.is_faint for each in findings):
            self._passes, self._control = self._passes + 1, cases
            self._peer.store.hold("control", _blobs(cases))

    async def _look_again(self, drawn: Drawn) -> None:
        is_sound = self._passes > drawn.passes_before
        if not is_sound and self._control:
            if not all(each.passes for each in await self._replayer.first(self._control)):
                raise UnavailableError("this machine no longer repeats a replay that passed")
            self._passes, is_sound = self._passes + 1, True
        firsts = [drawn.found[case.send.place][0] for case in drawn.miss]
        findings = await self._replayer.second(drawn.miss, firsts)
        if not is_sound and (bad := [e.score for e in findings if e.fails or not e.credit]):
            raise UnavailableError(f"it scored {min(bad):.3f}, but nobody has passed here yet")
        drawn.note(drawn.miss, findings)
        drawn.miss = ()

    def _give_up(self, drawn: Drawn, problem: object) -> None:
        self._drop(drawn)
        if not drawn.accuser:
            self.lapse(drawn.hotkey, drawn.round, problem, waits=drawn.waits)

    async def _end(self, drawn: Drawn, found: Finding | None, case: Case) -> None:
        hotkey, credit = drawn.hotkey, found.credit if found and not found.fails else None
        if drawn.accuser and credit is not None:  # it was no fair draw, so it vouches for nothing
            if found and found.score >= self._replayer.bar:
                self.slanderers.add(drawn.accuser)
            self._drop(drawn)
            return
        self._made += drawn.waits
        self._strikes[hotkey] = self._strikes[hotkey] + 1 if credit == 0 else 0
        audit = Audit(
            hotkey=hotkey,
            passed=credit is not None,
            reason=case.describe(found),
            round=drawn.round,
            score=found.score if found else 0.0,
            bar=found.bar if found else None,
            stretch=case.stretch,
            covers=drawn.covers,
            stands_in=self._lapsed / max(self._made, 1),
            credit=credit or 0.0,
            evidence=await self._keep_evidence(drawn, case) if credit is None else None,
        )
        self._drop(drawn)
        self.conclude(audit)
        if self._strikes[hotkey] >= STRIKES:
            del self._strikes[hotkey]
            reason = f"in {STRIKES} replays in a row, its work could not be repeated"
            self.conclude(Audit(hotkey=hotkey, passed=False, reason=reason, round=drawn.round))

    async def _keep_evidence(self, drawn: Drawn, case: Case) -> BlobRef | None:
        peer, trace = self._peer, drawn.manifest.message.trace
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


def _blobs(cases: Sequence[Case]) -> list[str]:
    first, last = min(e.first_place for e in cases), max(e.send.place for e in cases)
    return cases[0].path.chain.blobs(first, last)
