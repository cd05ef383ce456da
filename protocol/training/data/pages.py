"""Which tokens a miner trains on: pages that anyone can rebuild, and a stream that reads ahead."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from protocol.base.errors import InvalidError, OperatorError, UnavailableError
from protocol.training.data.deck import GROUP_SHARDS, Deck, draw, stretch_at
from protocol.training.data.deck import Place as Place
from protocol.training.data.shards import Shard, ShardIndex, Source, without_flags
from protocol.training.data.stretches import Stretches, taken

WINDOW_BLOCKS = 2048
"""A hotkey's pages come from the same few shards for this many blocks: seven hours at 12 s."""
WINDOW_SHARDS = 8
VALIDATORS = "validator"
"""In place of a hotkey: the shards that validators try the model on."""


@dataclass(frozen=True)
class _Pool:
    """The train shards of one manifest, and the blocks from which pages come from them."""

    shards: list[Shard]
    ends: list[int]
    deck: Deck
    block: int
    validators_block: int


@dataclass(eq=False)
class Corpus:
    """Pages of `batch_size` rows, each `sequence_length` inputs and one more token to predict.

    `locate` gives a shard's verified file, and may block unless `has` says that it is on disk.
    A block's pages have the rows of the `deck` that their miner was `dealt`. Where those end, or
    the run deals none, rows are drawn with replacement: one of text starts anywhere, and one of
    examples where it was packed. Tokens keep their flags: see `batch`. Shards shorter than a row
    are left out. Safe to share between threads.
    """

    manifest: ShardIndex
    locate: Callable[[Shard], Path]
    _: KW_ONLY
    seed: int
    batch_size: int
    sequence_length: int
    has: Callable[[Shard], bool] = lambda shard: True

    def __post_init__(self) -> None:
        width = self.sequence_length + 1
        if self.manifest.row_tokens != (width if self.manifest.examples else None):
            raise OperatorError(
                f"the run's examples are not packed in rows of {width} tokens; launch it again"
            )
        self._pools: list[_Pool] = []
        self.train_on(self.manifest, block=0, validators_block=0)

    def train_on(self, manifest: ShardIndex, *, block: int, validators_block: int) -> None:
        """Pages that are seeded from that block on come from this manifest, and earlier ones stay
        what they were. Validators count their blocks from the run's start."""
        width, first = self.sequence_length + 1, self.manifest
        if (manifest.vocab_size, manifest.row_tokens) != (first.vocab_size, first.row_tokens):
            raise OperatorError(
                "the new data must have the vocabulary of the run's, and be of its kind (text or "
                "examples); prepare it as that was prepared"
            )
        shards = [shard for shard in manifest.train if shard.tokens >= width]
        if not shards:
            raise OperatorError(
                f"no train shard has the {width} tokens that one sequence needs; "
                "give more text, or lower sequence_length"
            )
        ends = list(accumulate(shard.tokens for shard in shards))
        deck = Deck(shards, width, self.seed)
        self._pools.insert(0, _Pool(shards, ends, deck, block, validators_block))

    def _pool(self, hotkey: str, block: int) -> _Pool:
        return next(
            pool
            for pool in list(self._pools)
            if block >= (pool.validators_block if hotkey == VALIDATORS else pool.block)
        )

    def shards_for(self, hotkey: str, block: int, dealt: Stretches = ()) -> list[Shard]:
        """The first shards that the dealt rows come from. With none, those that this hotkey's
        pages are drawn from, throughout the block's window."""
        pool = self._pool(hotkey, block)
        if len(pool.shards) <= WINDOW_SHARDS:
            return list(pool.shards)
        if dealt:
            needed = (shard for each in dealt for shard in pool.deck.shards_between(*each))
            return list(dict.fromkeys(islice(needed, 3 * GROUP_SHARDS)))
        draws = draw(WINDOW_SHARDS, "shards", self.seed, hotkey, block // WINDOW_BLOCKS)
        picked = {stretch_at(pool.ends, each % pool.ends[-1])[0] for each in draws}
        return [pool.shards[index] for index in sorted(picked)]

    def open(self, hotkey: str, block: int, dealt: Stretches = ()) -> None:
        """Locate the first page's shards now, which those that follow it share."""
        for shard in self.shards_for(hotkey, block, taken(dealt, 1)):
            self._checked(shard)

    def page(
        self, hotkey: str, block: int, block_hash: str, counter: int, dealt: Stretches = ()
    ) -> Tensor:
        return self.read(self.places(hotkey, block, block_hash, counter, dealt))

    def places(
        self, hotkey: str, block: int, block_hash: str, counter: int, dealt: Stretches = ()
    ) -> list[Place]:
        """Where that page's rows lie."""
        deck, size = self._pool(hotkey, block).deck, self.batch_size
        stretches = taken(dealt, size, after=counter * size)
        places = [deck.place(position) for each in stretches for position in range(*each)]
        if len(places) < size:
            drawn = self.drawn(self.shards_for(hotkey, block), hotkey, block, block_hash, counter)
            places += drawn[len(places) :]
        return places

    def dealt(self, hand: int, hands: int, number: int) -> Tensor:
        """Page `number` of one hand out of `hands`. Within an epoch no two pages share a row."""
        return self.read(self.dealt_places(hand, hands, number))

    def dealt_places(self, hand: int, hands: int, number: int) -> list[Place]:
        deck, first = self._pools[0].deck, number * self.batch_size
        rows = range(first, first + self.batch_size)
        return [deck.place(deck.position(hand, hands, row)) for row in rows]

    def fresh_page(self, purpose: str, block: int, entropy: str, counter: int) -> Tensor:
        """A page that no miner was assigned. It never waits for a download: without the
        validators' shards of this window, any that are on disk will do."""
        shards = list(filter(self.has, self.shards_for(VALIDATORS, block)))
        others = (shard for pool in list(self._pools) for shard in pool.shards)
        shards = shards or list(islice(filter(self.has, others), WINDOW_SHARDS))
        if not shards:
            raise UnavailableError("no shard of the corpus has been fetched yet")
        return self.read(self.drawn(shards, purpose, block, entropy, counter))

    def drawn(self, shards: Sequence[Shard], *key: str | int) -> list[Place]:
        """A page's places in these shards, at random and with replacement."""
        stride = self.manifest.row_tokens or 1
        starts = (len(range(0, shard.tokens - self.sequence_length, stride)) for shard in shards)
        ends = list(accumulate(starts))
        draws = draw(self.batch_size, "page", self.seed, *key)
        places = (stretch_at(ends, each % ends[-1]) for each in draws)
        return [(shards[index], start * stride) for index, start in places]

    def held_out(self, max_pages: int, source: Source | None = None) -> list[Tensor]:
        """Evenly spread held-out rows, of all sources or of one. The last page may be short.

        Cut each held-out shard into consecutive rows of `sequence_length + 1` tokens, dropping the
        rest; of those N rows take n = min(N, max_pages * batch_size): row i * N // n, for i < n.
        """
        shards = self.manifest.held_out_of(source) if source else self.manifest.held_out
        width = self.sequence_length + 1
        ends = list(accumulate(shard.tokens // width for shard in shards))
        if not ends or not ends[-1]:
            raise OperatorError(
                f"no held-out shard has the {width} tokens that one sequence needs; "
                "hold out more text, or lower sequence_length"
            )
        count = min(ends[-1], max_pages * self.batch_size)
        places = (stretch_at(ends, i * ends[-1] // count) for i in range(count))
        rows = [(shards[index], row * width) for index, row in places]
        return [self.read(rows[i : i + self.batch_size]) for i in range(0, count, self.batch_size)]

    def read(self, rows: Sequence[Place]) -> Tensor:
        """Not through a memory map, which would kill the process if its file were cut short."""
        size, contents = self.manifest.dtype.itemsize, {}
        length = (self.sequence_length + 1) * size
        for shard in dict.fromkeys(shard for shard, _ in rows):
            with self._checked(shard).open("rb", buffering=0) as file:
                for start in (start for each, start in rows if each == shard):
                    contents[shard, start] = os.pread(file.fileno(), length, start * size)
        if any(len(content) < length for content in contents.values()):
            raise UnavailableError("a shard was cut short while we read it")
        return self.decode(rows, (contents[row] for row in rows))

    def decode(self, rows: Sequence[Place], contents: Iterable[bytes]) -> Tensor:
        """A page from what its rows' shards hold at those places."""
        page = np.empty((len(rows), self.sequence_length + 1), np.int64)
        for row, content in zip(page, contents, strict=True):
            row[:] = np.frombuffer(content, self.manifest.dtype)
        # On a GPU an id beyond the embedding kills the CUDA context, with no useful message.
        ids = without_flags(page) if self.manifest.examples else page
        if ids.max() >= self.manifest.vocab_size:
            shard = rows[int(ids.max(axis=1).argmax())][0]
            raise InvalidError(f"shard {shard.file} holds a token beyond the vocabulary")
        return torch.from_numpy(page)

    def _checked(self, shard: Shard) -> Path:
        path = self.locate(shard)
        size, expected = path.stat().st_size, self.manifest.file_size(shard)
        if size != expected:
            raise InvalidError(f"shard {shard.file} has {size} bytes, and should have {expected}")
        return path


@dataclass
class _Seed:
    block: int
    block_hash: str
    counter: int
    dealt: Stretches


class PageStream:
    """One hotkey's pages, in order, read ahead.

    One thread reads the current block's pages. Another opens the next block's shards, which may
    take a download, and only then switches the stream over: so training never waits for a reseed.
    With `ahead=0` there are no threads, and `next` reads the page itself.
    """

    def __init__(self, corpus: Corpus, hotkey: str, *, ahead: int = 8) -> None:
        self._corpus = corpus
        self._hotkey = hotkey
        self._ahead = ahead
        self._changed = threading.Condition()
        self._coming: _Seed | None = None
        self._current: _Seed | None = None
        self._ready: deque[tuple[int, Tensor]] = deque()
        self._error: Exception | None = None
        self._closed = False
        if ahead:
            for job in ((self._hungry, self._refill), (lambda: self._coming, self._switch)):
                threading.Thread(target=self._work, args=job, name="pages", daemon=True).start()

    def reseed(self, block: int, block_hash: str, start: int = 0, dealt: Stretches = ()) -> None:
        with self._changed:
            self._coming = _Seed(block, block_hash, start, dealt)
            if self._current and self._current.block == block:
                # The caller counts this block's pages from `start`, so no older one may follow.
                self._current = None
                self._ready.clear()
            self._changed.notify_all()

    def next(self, timeout: float | None = None) -> tuple[int, Tensor] | None:
        """The next page and its block; none if the time ran out or the stream is closed.

        A thread's error is raised here once, and then what failed is tried again.
        """
        with self._changed:
            if not self._ahead and self._coming:
                self._switch(self._coming)
            elif not self._ahead and self._current:
                self._refill(self._current)
            self._changed.wait_for(lambda: self._ready or self._error or self._closed, timeout)
            self._changed.notify_all()
            error, self._error = self._error, None
            if error and not self._closed:
                raise error
            return self._ready.popleft() if self._ready and not self._closed else None

    def close(self) -> None:
        """Does not wait for the threads, which may be blocked in a download."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _hungry(self) -> _Seed | None:
        return self._current if len(self._ready) < self._ahead else None

    def _work(self, due: Callable[[], _Seed | None], do: Callable[[_Seed], None]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or (due() and not self._error))
                seed = due()
            if self._closed or seed is None:
                return
            try:
                do(seed)
            except Exception as error:  # noqa: BLE001  (it is `next` that raises it)
                with self._changed:
                    self._error = error
                    self._changed.notify_all()

    def _switch(self, seed: _Seed) -> None:
        self._corpus.open(self._hotkey, seed.block, seed.dealt)
        page = self._read(seed)
        with self._changed:
            if self._coming is seed:
                self._coming = None
            elif self._coming and self._coming.block == seed.block:
                return
            self._current = seed
            self._ready.clear()
            self._accept(seed, page)

    def _refill(self, seed: _Seed) -> None:
        page = self._read(seed)
        with self._changed:
            if self._current is seed:
                self._accept(seed, page)

    def _read(self, seed: _Seed) -> Tensor:
        return self._corpus.page(
            self._hotkey, seed.block, seed.block_hash, seed.counter, seed.dealt
        )

    def _accept(self, seed: _Seed, page: Tensor) -> None:
        self._ready.append((seed.block, page))
        seed.counter += 1
        self._changed.notify_all()
