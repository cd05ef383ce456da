"""A subscription to the finalized blocks, which costs no request while it lasts.

An endpoint answers a new subscription with its current block at once. So whenever there is doubt
about the old one, we subscribe again: after an error, after silence, and after we were frozen.
"""

import asyncio
from contextlib import suppress
from typing import Any

import bittensor as bt

Header = dict[str, Any]

PATIENCE_BLOCKS = 2
"""One block may be late. The clock takes three that pass unseen for a leap."""


class Heads:
    def __init__(self) -> None:
        self._listener: asyncio.Task[None] | None = None
        self._headers: asyncio.Queue[Header | Exception] = asyncio.Queue()
        self._patience = self._due = 0.0

    async def subscribe(self, substrate: bt.Substrate) -> Header:
        """Returns the current header. 2 RPCs, of which one ends the old subscription."""
        self.close()
        self._patience = self._patience or PATIENCE_BLOCKS * await substrate.block_time()
        self._headers = asyncio.Queue()
        self._listener = asyncio.create_task(_listen(substrate, self._headers))
        if isinstance(header := await self._headers.get(), Exception):
            raise header
        self._due = _now() + self._patience
        return header

    async def next(self) -> Header | None:
        """None if it is time to subscribe again."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._due):
                header = await self._headers.get()
            # After a freeze, old headers are waiting, and would hide how long we were away.
            if _now() <= self._due and not isinstance(header, Exception):
                self._due = _now() + self._patience
                return header
        self._due = 0.0
        return None

    def close(self) -> None:
        """Does not wait: the request that ends a subscription may never be answered."""
        if self._listener:
            self._listener.cancel()


async def _listen(substrate: bt.Substrate, headers: asyncio.Queue[Header | Exception]) -> None:
    try:
        async for block in substrate.blocks(finalized=True):
            await headers.put(block["header"])
        await headers.put(ConnectionError("the endpoint ended our subscription"))
    except Exception as error:  # noqa: BLE001  (as in `Connection.attempt`, which gets it)
        await headers.put(error)


def _now() -> float:
    return asyncio.get_running_loop().time()
