"""Cutting a sample from each round that we seal, and keeping the one that the chain then draws."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from protocol.base.errors import InvalidError, NotFoundError
from protocol.messages import Seal
from protocol.state.blobs import BlobStore
from protocol.state.samples import SampleDraw
from validator.publishing.outbox import Outbox
from validator.publishing.packing import Packer

log = logging.getLogger(__name__)

MOST_WAITING = 8
"""Drawn samples that we keep while the Hub does not take them."""


class Sampler:
    """A sample waits in `cut` until its period's round is drawn. If that is its own, it moves to
    `drawn`, and `on_drawn` is called."""

    def __init__(
        self,
        draw: SampleDraw,
        store: BlobStore,
        packer: Packer,
        cut: Outbox,
        drawn: Outbox,
        on_drawn: Callable[[], None],
    ) -> None:
        self._draw = draw
        self._store = store
        self._packer = packer
        self._cut = cut
        self._drawn = drawn
        self._on_drawn = on_drawn
        self._sealed: asyncio.Queue[tuple[Seal, Seal]] = asyncio.Queue()

    def add(self, seal: Seal, base: Seal) -> None:
        """Call it while the store still has the round's contributions and the base's pieces."""
        self._store.hold(("sample", seal.round), [*base.pieces, *self._packer.contributions(seal)])
        self._sealed.put_nowait((seal, base))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as waiting:
            for number in self._cut.rounds():
                waiting.create_task(self._keep_if_drawn(number))
            while True:
                seal, base = await self._sealed.get()
                parts = await self._draw.parts(seal.round)
                write = partial(self._packer.write_sample, seal, base, parts)
                try:
                    await self._cut.add(seal.round, write)
                    waiting.create_task(self._keep_if_drawn(seal.round))
                except (NotFoundError, InvalidError, OSError) as error:
                    log.error("round %d: could not cut its sample: %s", seal.round, error)
                self._store.release(("sample", seal.round))

    async def _keep_if_drawn(self, number: int) -> None:
        if await self._draw.round(number) == number:
            try:
                self._cut.move(number, self._drawn)
            except OSError as error:
                log.error("round %d: could not keep its sample: %s", number, error)
            self._drawn.remove(*self._drawn.rounds()[:-MOST_WAITING])
            self._on_drawn()
        self._cut.remove(number)
