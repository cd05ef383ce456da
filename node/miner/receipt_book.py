"""A miner's receipts, from the step that made them until a manifest names them."""

import io
from collections.abc import Container, Mapping
from typing import Self

import torch
from torch import Tensor

from protocol.spec import RunSpec
from protocol.training.config import MAX_RECEIPTS_BYTES
from protocol.training.receipts import salt_of


class ReceiptBook:
    """For each block, its pages' receipts. They stay on the device until they are read, so that no
    step waits for them."""

    @classmethod
    def of(cls, spec: RunSpec, hotkey: str) -> Self | None:
        return cls(hotkey, spec.inner.receipts_bytes) if spec.has_receipts else None

    def __init__(self, hotkey: str, page_bytes: int) -> None:
        self.max_pages = MAX_RECEIPTS_BYTES // page_bytes
        self.page_bytes = page_bytes
        self._hotkey = hotkey
        self._settled: dict[int, bytes] = {}
        self._fresh: dict[int, list[Tensor]] = {}

    def salt(self, block_hash: str) -> str:
        return salt_of(self._hotkey, block_hash)

    def add(self, block: int, counter: int, receipts: Tensor) -> None:
        if not counter:
            self._settled[block], self._fresh[block] = b"", []
        self._fresh.setdefault(block, []).append(receipts)

    def read(self, claims: Mapping[int, int]) -> bytes:
        """Those of the claimed pages, in order."""
        while self._fresh:
            block, fresh = self._fresh.popitem()
            self._settled[block] += torch.cat(fresh).cpu().numpy().tobytes()
        return b"".join(self._settled[b][: pages * self.page_bytes] for b, pages in claims.items())

    def keep(self, blocks: Container[int]) -> None:
        self._settled = {block: each for block, each in self._settled.items() if block in blocks}
        self._fresh = {block: each for block, each in self._fresh.items() if block in blocks}

    def restore(self, claims: Mapping[int, int], receipts: bytes, but: Container[int]) -> None:
        """The reverse of `read`."""
        stream = io.BytesIO(receipts)
        for block, pages in claims.items():
            theirs = stream.read(pages * self.page_bytes)
            if block not in but:
                self._settled[block] = theirs
