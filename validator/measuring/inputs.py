"""What screening and audit look at. Bytes are read part by part, so nothing is whole in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from protocol.messages import Manifest, Seal
from protocol.messages.reduction import payload_of
from protocol.state.blobs import BlobStore
from protocol.training.data.stretches import Stretches
from protocol.update.rule import UpdateRule


@dataclass(frozen=True)
class Contribution:
    hotkey: str
    tokens: int
    """Claimed, not proven."""
    payload: Callable[[int], bytes | memoryview]
    """One part's codec payload. Raises `InvalidError` if the part names somebody else."""

    @classmethod
    def of(cls, manifest: Manifest, store: BlobStore) -> Self:
        return cls(manifest.hotkey, manifest.tokens, partial(payload_of, manifest, read=store.get))


@dataclass(frozen=True)
class Claim:
    """The miner says that it trained on pages 0 to `pages` - 1 of this block."""

    block: int
    block_hash: str
    pages: int
    rows: Stretches = ()
    """Those that it was dealt for them."""


@dataclass(frozen=True)
class Base:
    """The global state that a round's contributions started from."""

    round: int
    piece: Callable[[int], bytes]
    result: Callable[[int], bytes] | None
    """The reduced parts that led to this state; None at round 0, or if we do not hold them."""
    next_piece: Callable[[int, bytes], bytes] | None = None
    """A coordinator's outer step of one part, which keeps its work for the seal."""

    @classmethod
    def of(cls, seal: Seal, store: BlobStore) -> Self:
        has_result = seal.round > 0 and all(store.has(ref.digest) for ref in seal.reduced)
        return cls(
            seal.round,
            lambda index: store.get(seal.pieces[index]),
            (lambda index: store.get(seal.reduced[index].digest)) if has_result else None,
        )

    def stepped(self, rule: UpdateRule, index: int, reduced: bytes) -> bytes:
        """The piece after the outer step with this reduced part."""
        if self.next_piece:
            return self.next_piece(index, reduced)
        return rule.step(index, self.piece(index), reduced)
