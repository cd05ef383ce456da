"""The dashboard's rounds. It reads the chain and the Hub only while somebody looks, and each
round's files only once."""

import asyncio
import json
import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass

from node.monitor.observer import Observer
from node.monitor.run_state import RunState, is_private, run_state
from protocol.base.errors import InvalidError, NotFoundError, UnavailableError
from protocol.base.retry import LONGEST_RETRY_AFTER
from protocol.base.schema import as_reason
from protocol.base.tasks import all_of, cancel
from protocol.messages import Report, Seal
from validator.publishing import training_log
from validator.publishing.totals import Totals, read_totals

log = logging.getLogger(__name__)

SHOWN_ROUNDS = 48
CHAIN_PAUSE_BLOCKS = 3
"""A reading costs 5 or 6 RPCs, so this keeps a dashboard under 0.2 a second on the real chain."""
HUB_PAUSE_BLOCKS = 2.5
"""30 s on the real chain, so at most 10 of the Hub's rationed API calls in 5 minutes."""
LEAST_PAUSE_SECONDS = 0.5
FRESH_WAIT_SECONDS = 1.0
"""Well within the 3 s after which the page says that its server hangs."""
_READS_AT_ONCE = 6


@dataclass(frozen=True)
class JudgedRound:
    report: Report
    outer_steps: float | None
    """None if the Hub lacks the seal that the report is about."""
    since: int
    """The round of the seal before it."""


class Feed:
    def __init__(self, observer: Observer, *, reads_chain: bool, at_rest: bool = False) -> None:
        """`reads_chain` is false inside a node, which follows the chain and the head itself.
        `at_rest` is as for `run_state`."""
        self.observer = observer
        self.judged = 0
        self.rounds: dict[int, JudgedRound | None] = {}
        """None for a round with no verdicts that we trust."""
        self.losses: dict[int, float] = {}
        self.totals = Totals()
        """Read only for a private run, whose members are shown their work in place of pay."""
        self.revision = 0
        """Goes up whenever the rounds or the losses change."""
        self.problem: str | None = None
        self.outer_step_bytes: int | None = None
        """About what each peer downloads in results for one outer step."""
        self._newest = observer.run.genesis.message
        self._reads_chain, self._at_rest = reads_chain, at_rest
        self._chain_due = self._hub_due = -math.inf
        self._reading: asyncio.Task[None] | None = None

    @property
    def state(self) -> RunState:
        observer = self.observer
        return run_state(observer.run, observer.clock, observer.view, at_rest=self._at_rest)

    @property
    def last(self) -> JudgedRound | None:
        return next(filter(None, map(self.rounds.get, sorted(self.rounds, reverse=True))), None)

    def look(self) -> None:
        """Starts a reading if one is due, and does not wait for it."""
        if self._reading and not self._reading.done():
            return
        finished, self._reading = self._reading, asyncio.create_task(self.refresh())
        if finished:
            finished.result()

    async def look_and_wait(self) -> None:
        """Waits briefly for a reading that it starts, since nobody may have looked for hours."""
        before = self._reading
        self.look()
        if self._reading and self._reading is not before:
            await asyncio.wait([self._reading], timeout=FRESH_WAIT_SECONDS)

    async def close(self) -> None:
        await cancel(*filter(None, [self._reading]))

    async def refresh(self) -> None:
        observer, now = self.observer, asyncio.get_running_loop().time
        block_seconds = observer.clock.block_seconds
        try:
            if self._reads_chain and now() >= self._chain_due:
                await observer.read_chain()
                pause = CHAIN_PAUSE_BLOCKS * block_seconds
                self._chain_due = now() + max(pause, LEAST_PAUSE_SECONDS)
            if self.judged >= observer.view.head.round:
                self.problem = None
            elif now() >= self._hub_due:
                self._hub_due = now() + max(HUB_PAUSE_BLOCKS * block_seconds, LEAST_PAUSE_SECONDS)
                await self._read_hub()
                self.problem = None
        except (UnavailableError, InvalidError) as error:
            self.problem = as_reason(error)
            asked = min(getattr(error, "retry_after", None) or 0.0, LONGEST_RETRY_AFTER)
            self._hub_due = max(self._hub_due, now() + asked)
        if self._reads_chain:
            observer.note_progress(self._newest)

    async def _read_hub(self) -> None:
        archive = self.observer.archive
        commit = await archive.latest()
        # The index is unsigned, so it is not believed beyond the chain's head.
        judged = min((await archive.index(commit)).judged, self.observer.view.head.round)
        if judged <= self.judged:
            return
        shown = range(judged, max(judged - SHOWN_ROUNDS, 0), -1)
        self.rounds = {number: self.rounds[number] for number in shown if number in self.rounds}
        unread = [number for number in shown if number not in self.rounds]
        for start in range(0, len(unread), _READS_AT_ONCE):
            batch = unread[start : start + _READS_AT_ONCE]
            await all_of(*(self._read_round(commit, number) for number in batch))
            self.revision += 1
        if self.outer_step_bytes is None:
            await self._read_size(commit)
        if not self.judged or self.judged + 1 < shown[-1]:  # nobody looked for a long time
            await self._read_early_losses(commit, shown[-1])
        if is_private(self.observer.run):
            self.totals = await read_totals(archive, commit)
        self.judged = judged
        self.revision += 1

    async def _read_round(self, commit: str, number: int) -> None:
        try:
            report = await self.observer.report(commit, number)
        except (NotFoundError, InvalidError) as error:
            if isinstance(error, InvalidError):
                log.warning("round %d's published verdicts are not trusted: %s", number, error)
            self.rounds[number] = None
            return
        outer_steps, since = None, number - 1
        with suppress(NotFoundError, InvalidError):
            seal = await self.observer.archive.seal(commit, number)
            if seal.ref.digest == report.seal:
                outer_steps = seal.message.outer_steps
                since = seal.message.previous.round if seal.message.previous else since
                self._note_seal(seal.message)
        self.rounds[number] = JudgedRound(report, outer_steps, since)
        if report.held_out:
            self.losses[number] = report.held_out.loss

    def _note_seal(self, seal: Seal) -> None:
        if seal.round > self._newest.round or self.observer.run.is_void(self._newest.round):
            self._newest = seal

    async def _read_size(self, commit: str) -> None:
        """By the checkpoint's files, since counting a model's parameters takes torch."""
        run = self.observer.run
        files = await self.observer.archive.hub.files(run.repo, commit)
        state = sum(files[name] for name in files if re.fullmatch(r"[^/]+\.safetensors", name))
        parameters = state // (8 if run.spec.update.outer_momentum else 4)
        self.outer_step_bytes = run.spec.update.result_bytes(parameters)

    async def _read_early_losses(self, commit: str, before: int) -> None:
        """From the unsigned training log: round 0 has no report, and the others are too many."""
        unreadable = (ValueError, KeyError, TypeError, OverflowError, RecursionError)
        with suppress(NotFoundError, InvalidError, *unreadable):
            path, limit = training_log.TRAINING_LOG, training_log.LIMIT
            entries = json.loads(await self.observer.archive.read(commit, path, limit))
            for entry in entries["log_history"][-training_log.MAX_ENTRIES :]:
                if "eval_loss" in entry:
                    number, loss = int(entry["step"]), float(entry["eval_loss"])
                    if 0 <= number < before and 0 <= loss < math.inf:
                        self.losses.setdefault(number, loss)
