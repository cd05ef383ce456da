"""Inner steps, and the count of which pages they used. Lives on the training thread."""

import logging
from collections.abc import Mapping

from torch import Tensor

from node.miner.receipt_book import ReceiptBook
from protocol.base.errors import UnavailableError
from protocol.base.signing import digest_of
from protocol.messages import MAX_BLOCK_LIST
from protocol.training.data.pages import PageStream
from protocol.training.data.stretches import Stretches
from protocol.training.steps import NO_STEPS, InnerTrainer, LocalModel, StepStats

log = logging.getLogger(__name__)

Claims = dict[int, int]
"""For each block that seeded pages, how many of them were trained on."""

_PAGE_WAIT_SECONDS = 0.02


class LocalWork:
    """The steps that a miner has taken and can claim, whoever takes them."""

    def __init__(self, trainer: LocalModel) -> None:
        self.trainer = trainer
        self.claims: Claims = {}
        self.digests: dict[int, str] = {}
        """For each block, the `chain_pages` of its pages, against which a rebuild is checked."""
        self.dealt: dict[int, Stretches] = {}
        """For each block, the rows that its pages take in turn."""
        self.book: ReceiptBook | None = None
        """Set where the run has receipts."""
        self.max_steps: int | None = None
        """The run's `max_steps_per_round`."""
        self.carried_until = 0
        """Claims on earlier blocks came back from a skipped round, and count against its limit."""
        self.is_resting = False
        self.steps = 0
        self._block: int | None = None
        self._round_stats = self._recent_stats = NO_STEPS

    def begin(self, block: int, block_hash: str, rate_factor: float, rows: Stretches = ()) -> None:
        self._block = block
        if block not in self.claims:
            self.dealt[block] = rows

    def step(self) -> bool:
        """Whether there was a step for us to take."""
        return False

    def disclaim(self) -> None:
        """The steps so far are being thrown away, so their pages are neither claimed nor spent."""
        self.claims = {}

    def pause(self) -> None:
        self._block = None

    @property
    def is_training(self) -> bool:
        return self._block is not None

    @property
    def block(self) -> int | None:
        """The one whose pages it is training on."""
        return self._block

    def is_at_limit(self) -> bool:
        """Counted from the claims, which a boundary empties and a restart brings back."""
        steps = sum(pages for block, pages in self.claims.items() if block >= self.carried_until)
        return self.max_steps is not None and steps >= self.max_steps

    def is_seeded_before(self, block: int) -> bool:
        return self._block is not None and self._block < block

    def take_stats(self) -> StepStats:
        """Of the steps since the last call, for a manifest."""
        self._gather_stats()
        stats, self._round_stats = self._round_stats, NO_STEPS
        return stats

    def take_recent_stats(self) -> StepStats:
        """The same for the log, which keeps its own count."""
        self._gather_stats()
        stats, self._recent_stats = self._recent_stats, NO_STEPS
        return stats

    def _gather_stats(self) -> None:
        stats = self.trainer.take_stats()
        self._round_stats += stats
        self._recent_stats += stats

    def claimable(self) -> tuple[Claims, bytes]:
        """As much of the work so far as one manifest can claim, and its receipts."""
        claims = dict(sorted(self.claims.items())[-MAX_BLOCK_LIST:])
        if self.book is None:
            return claims, b""
        claims = within(claims, self.book.max_pages)
        return claims, self.book.read(claims)

    def take_claims(self) -> tuple[Claims, bytes]:
        taken = self.claimable()
        if self.book and sum(self.claims.values()) > self.book.max_pages:
            log.warning(
                "a claim holds %d steps at most, and the rest are not paid; spread these GPUs over "
                "more hotkeys, or ask the owner for shorter rounds",
                self.book.max_pages,
            )
        self.claims = {}
        if self.book:
            self.book.keep(())
        return taken

    def return_claims(self, claims: Mapping[int, int], receipts: bytes) -> None:
        if self.book:
            self.book.restore(claims, receipts, but=self.claims)
        self.claims = {**claims, **self.claims}

    def drop_claims_before(self, block: int) -> None:
        self.claims = {seed: pages for seed, pages in self.claims.items() if seed >= block}
        self.digests = {seed: digest for seed, digest in self.digests.items() if seed >= block}
        self.dealt = {seed: rows for seed, rows in self.dealt.items() if seed >= block}

    def close(self) -> None:
        self.trainer.close()


class InnerLoop(LocalWork):
    """Takes the steps itself, on the run's pages."""

    trainer: InnerTrainer

    def __init__(self, trainer: InnerTrainer, pages: PageStream) -> None:
        super().__init__(trainer)
        self.pages = pages
        self._block_hash = ""
        self._salt: str | None = None
        self._rate_factor = 0.0

    def begin(self, block: int, block_hash: str, rate_factor: float, rows: Stretches = ()) -> None:
        super().begin(block, block_hash, rate_factor, rows)
        self._block_hash, self._rate_factor = block_hash, rate_factor
        self._salt = self.book.salt(block_hash) if self.book else None
        self._reseed(block)

    def disclaim(self) -> None:
        super().disclaim()
        if self._block is not None:
            self._reseed(self._block)

    def step(self) -> bool:
        was_resting, self.is_resting = self.is_resting, self.is_training and self.is_at_limit()
        if self.is_resting and not was_resting:
            log.info("we have taken a round's %d step(s), and rest until the next", self.max_steps)
        if self._block is None or self.is_resting:
            return False
        try:
            ready = self.pages.next(_PAGE_WAIT_SECONDS)
        except UnavailableError as error:
            log.error("training has no data: %s", error)
            return False
        # A page left over from the last seed could not be claimed, so it is not trained on.
        if ready and ready[0] == self._block:
            receipts = self._train(ready[1])
            count = self.claims.get(self._block, 0)
            if self.book and receipts is not None:
                self.book.add(self._block, count, receipts)
            so_far = self.digests.get(self._block, "") if count else ""
            self.digests[self._block] = chain_pages(so_far, ready[1])
            self.claims[self._block] = count + 1
            self.steps += 1
        return True

    def close(self) -> None:
        self.pages.close()
        super().close()

    def _reseed(self, block: int) -> None:
        start, rows = self.claims.get(block, 0), self.dealt.get(block, ())
        self.pages.reseed(block, self._block_hash, start, rows)

    def _train(self, page: Tensor) -> Tensor | None:
        return self.trainer.step(page, self._rate_factor, self._salt)


def within(claims: Claims, most: int) -> Claims:
    """The newest blocks' pages, up to so many."""
    kept = Claims()
    for block in sorted(claims, reverse=True):
        if pages := min(claims[block], most - sum(kept.values())):
            kept[block] = pages
    return dict(sorted(kept.items()))


def chain_pages(so_far: str, page: Tensor) -> str:
    return digest_of(so_far.encode() + page.numpy().astype("<i8").tobytes())
