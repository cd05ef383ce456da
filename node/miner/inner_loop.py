"""Inner steps, and the account of them that a manifest gives."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping

from torch import Tensor

from protocol.base.errors import UnavailableError
from protocol.base.signing import digest_of
from protocol.messages import MAX_BLOCK_LIST, trace
from protocol.training.data.pages import PageStream
from protocol.training.data.stretches import Stretches, taken
from protocol.training.linear_step import BURN_IN
from protocol.training.steps import NO_STEPS, InnerTrainer, LocalModel, StepStats

log = logging.getLogger(__name__)

Claims = dict[int, int]
"""For each block that seeded pages, how many of them were trained on."""

TRACED_BLOCKS = 2
"""A trace reaches back over the pages of so many blocks beyond those claimed, a round each."""
_PAGE_WAIT_SECONDS = 0.02


class LocalWork:
    """The steps that a miner has taken and can claim, whoever takes them.

    Other threads use the account under `lock`, which no step holds. So a manifest never waits for
    a step, however slow.
    """

    def __init__(self, trainer: LocalModel) -> None:
        self.trainer = trainer
        self.lock = threading.RLock()
        self.claims: Claims = {}
        self.digests: dict[int, str] = {}
        """For each block, the `chain_pages` of its pages, against which a rebuild is checked."""
        self.dealt: dict[int, Stretches] = {}
        """For each block, the rows that its pages take in turn."""
        self.max_steps: int | None = None
        """The run's `max_steps_per_round`."""
        self.announced = 0
        """The steps of our manifest, until its round has settled."""
        self.is_resting = False
        self.is_leaving = False
        """No more steps are coming."""
        self.steps = 0
        """Those that have ended. A trace counts on across restarts."""
        self._block: int | None = None
        self._round_stats = self._recent_stats = NO_STEPS
        self._held_out: tuple[float, float] | None = None

    def begin(self, block: int, block_hash: str, rate_factor: float, rows: Stretches = ()) -> None:
        self._block = block
        if block not in self.claims:
            self.dealt[block] = rows

    def step(self) -> bool:
        """Whether there was a step for us to take."""
        return False

    def note(self, event: trace.Event) -> None:
        """Only steps on public pages can be replayed, so only those keep a trace."""

    def disclaim(self) -> None:
        """The pages so far are neither claimed nor spent."""
        self.claims = {}

    def pause(self) -> None:
        self._block = None

    @property
    def is_training(self) -> bool:
        return self._block is not None

    @property
    def is_stepping(self) -> bool:
        return self.is_training and not (self.is_resting or self.is_leaving)

    @property
    def block(self) -> int | None:
        """The one whose pages it is training on."""
        return self._block

    def is_at_limit(self) -> bool:
        """The limit holds for each seal, and announced steps come back if there is none."""
        steps = self.announced + sum(self.claims.values())
        return self.max_steps is not None and steps >= self.max_steps

    def is_seeded_before(self, block: int) -> bool:
        return self._block is not None and self._block < block

    def take_stats(self) -> StepStats:
        """Of the steps that were gathered since the last call, for a manifest."""
        stats, self._round_stats = self._round_stats, NO_STEPS
        return stats

    def note_held_out(self, loss: float) -> None:
        with self.lock:
            self._held_out = (self._held_out or (loss,))[0], loss

    def take_held_out(self) -> tuple[float, float] | None:
        """The first and the last loss that an own loop has reported since the last call."""
        with self.lock:
            losses, self._held_out = self._held_out, None
        return losses

    def take_recent_stats(self) -> StepStats:
        """On the training thread: the same for the log, which keeps its own count."""
        self.gather_stats()
        stats, self._recent_stats = self._recent_stats, NO_STEPS
        return stats

    def gather_stats(self) -> None:
        """On the training thread. It waits for the device."""
        stats = self.trainer.take_stats()
        with self.lock:
            self._round_stats += stats
        self._recent_stats += stats

    def take_claims(self) -> Claims:
        """As much of the work so far as one manifest can claim."""
        claims, self.claims = dict(sorted(self.claims.items())[-MAX_BLOCK_LIST:]), {}
        return claims

    def return_claims(self, claims: Mapping[int, int]) -> None:
        self.claims = {**claims, **self.claims}

    def drop_claims_before(self, block: int) -> None:
        self.claims = {seed: pages for seed, pages in self.claims.items() if seed >= block}
        self.digests = {seed: digest for seed, digest in self.digests.items() if seed >= block}
        self.dealt = {seed: rows for seed, rows in self.dealt.items() if seed >= block}

    def close(self) -> None:
        self.trainer.close()


class InnerLoop(LocalWork):
    """Takes the steps itself, on the run's pages. A step is claimed as it begins."""

    trainer: InnerTrainer

    def __init__(self, trainer: InnerTrainer, pages: PageStream) -> None:
        super().__init__(trainer)
        self.pages = pages
        self._block_hash = ""
        self._rate_factor = 0.0
        self.events: deque[trace.Event] = deque(maxlen=trace.MAX_EVENTS)
        self.save: Callable[[bool], None] = lambda is_urgent: None
        """Keeps the claims and the events for the next process."""

    def begin(self, block: int, block_hash: str, rate_factor: float, rows: Stretches = ()) -> None:
        super().begin(block, block_hash, rate_factor, rows)
        self._block_hash, self._rate_factor = block_hash, rate_factor
        self._reseed(block)

    def disclaim(self) -> None:
        super().disclaim()
        if self._block is not None:
            self._reseed(self._block)

    def step(self) -> bool:
        with self.lock:
            was_resting, self.is_resting = self.is_resting, self.is_training and self.is_at_limit()
            if self.is_resting and not was_resting:
                text = "we have taken a round's %d step(s), and rest until the next"
                log.info(text, self.max_steps)
            if self._block is None or self.is_resting or self.is_leaving:
                return False
            try:
                ready = self.pages.next(_PAGE_WAIT_SECONDS)
            except UnavailableError as error:
                log.error("training has no data: %s", error)
                return False
            # A page left over from the last seed could not be claimed, so it is not trained on.
            if not ready or ready[0] != self._block:
                return True
            self._claim(*ready)
            rate_factor = self._rate_factor
        self._train(ready[1], rate_factor)
        self.steps += 1
        return True

    def note(self, event: trace.Event) -> None:
        with self.lock:
            self.events.append(event)
        if isinstance(event, trace.Shift) and event.merged is not None:
            self.save(False)

    def take_trace(self, claims: Claims, tip: str) -> trace.Trace:
        """For the manifest of these claims. It begins with fresh factors, early enough for the
        burn-in of any replay, and what lies before that is forgotten."""
        events, blocks, steps = list(self.events), set[int](), 0
        for index in reversed(range(len(events))):
            match events[index]:
                case trace.Steps(block=block, count=count) if block not in claims:
                    blocks.add(block)
                    steps += count
                case trace.Refresh(fresh=True) if (
                    len(blocks) > TRACED_BLOCKS and steps > 3 * BURN_IN
                ):
                    self.events = deque(events[index:], trace.MAX_EVENTS)
                    break
        return trace.Trace(tip=tip, events=tuple(self.events))

    def close(self) -> None:
        self.save(True)
        self.pages.close()
        super().close()

    def _claim(self, block: int, page: Tensor) -> None:
        count = self.claims.get(block, 0)
        self.digests[block] = chain_pages(self.digests.get(block, "") if count else "", page)
        self.claims[block] = count + 1
        at, first, last = self.steps, count, self.events[-1] if self.events else None
        if isinstance(last, trace.Steps) and (last.block, last.first + last.count) == (
            block,
            count,
        ):
            at, first = last.at, last.first
            self.events.pop()
        pages, size = count + 1 - first, len(page)
        rows = taken(self.dealt.get(block, ()), pages * size, after=first * size)
        self.note(
            trace.Steps(
                at=at,
                block=block,
                first=first,
                count=pages,
                rate_factor=self._rate_factor,
                rows=rows,
            )
        )

    def _reseed(self, block: int) -> None:
        start, rows = self.claims.get(block, 0), self.dealt.get(block, ())
        self.pages.reseed(block, self._block_hash, start, rows)

    def _train(self, page: Tensor, rate_factor: float) -> None:
        self.trainer.step(page, rate_factor)


def chain_pages(so_far: str, page: Tensor) -> str:
    return digest_of(so_far.encode() + page.numpy().astype("<i8").tobytes())
