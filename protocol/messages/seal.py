"""A round's two signed messages: each miner's manifest, and the coordinator's seal."""

from functools import cached_property
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from protocol.base.schema import (
    Amount,
    Digest,
    Number,
    Reason,
    ReasonCode,
    Ss58,
    StrictModel,
    later_key,
)
from protocol.base.signing import digest_of
from protocol.messages.envelope import BlobRef, Message, Signed
from protocol.messages.records import Mark
from protocol.training.data.stretches import Stretch
from protocol.update.sizes import MAX_PIECES

MAX_BLOCK_LIST = 64
MAX_UIDS = 4096
MAX_STRETCHES = 32
"""Of one claim or hand. With `MAX_FREE`, it keeps a full roster's seal within its limit."""
MAX_FREE = 1024


def _rising(stretch: Stretch) -> Stretch:
    if not 0 <= stretch[0] < stretch[1] < 2**60:
        raise ValueError("a stretch of rows is empty or out of range")
    return stretch


_Stretch = Annotated[Stretch, AfterValidator(_rising)]
Rows = Annotated[tuple[_Stretch, ...], Field(max_length=MAX_STRETCHES)]
Uid = Annotated[int, Field(ge=0, lt=2**16)]


class Anchor(StrictModel):
    """Names one round's seal."""

    round: Number
    digest: Digest


class Manifest(Message):
    KIND = "manifest"
    LIMIT = 120_000

    version: int = Field(2, ge=2, le=2)
    round: Number
    base: Digest
    """The state digest that the training started from."""
    tokens: int = Field(ge=1, lt=2**53)
    inner_step: Number
    block_list: tuple[Number, ...] = Field(min_length=1, max_length=MAX_BLOCK_LIST)
    page_counts: tuple[Number, ...] = Field(min_length=1, max_length=MAX_BLOCK_LIST)
    grad_norm: Amount | None = None
    """For the training log only; nothing is decided by it."""
    held_out: tuple[float, float] | None = later_key()
    """Likewise: the first and the last held-out loss that an own loop reported for this round."""
    trace: BlobRef | None = later_key()
    """Where work is replayed: the `Trace` of these steps."""
    uid: Uid | None = later_key()
    rows: Annotated[tuple[Rows, ...], Field(max_length=MAX_BLOCK_LIST)] | None = later_key()
    """Where the run deals its rows: for each block, those of that UID's hand that were read."""


class Member(StrictModel):
    hotkey: Ss58
    manifest: BlobRef
    tokens: int = Field(ge=1, lt=2**53)
    share: float = Field(gt=0, le=1)
    """Of the fragments: those in which it was merged during the round."""
    reduced: bool
    """Whether a result of its own counted."""
    uid: Uid | None = later_key()
    rows: Rows | None = later_key()
    """Both are its manifest's, so that a peer with no manifests can check the table."""


class Hand(StrictModel):
    uid: Uid
    rows: Rows


class Table(StrictModel):
    """The rows that have not been trained on: see `protocol.dealing`."""

    origin: int = Field(ge=0, lt=2**60)
    """The first position of the corpus that it deals."""
    uids: int = Field(ge=1, le=2**16)
    """One more than the highest UID that has been merged."""
    free: tuple[_Stretch, ...] = Field(max_length=MAX_FREE)
    hands: tuple[Hand, ...] = Field(max_length=MAX_UIDS)


class Rejection(StrictModel):
    hotkey: Ss58
    reason: Reason
    code: ReasonCode
    screened_out: bool = False
    """What it sent was refused, rather than late, missing or misdescribed."""


class Seal(Message):
    """One round's end. The first is signed by the owner, and so signs the run spec too."""

    KIND = "seal"
    LIMIT = 8_000_000

    version: int = Field(3, ge=3, le=3)
    round: Number
    turn: Number = 0
    """How many rounds have been sealed, with this one. The budget and the schedule go by it."""
    tokens: Annotated[int, Field(ge=0)] | None = later_key()
    """In a run of `epochs`: those of all rosters so far, with this one's."""
    block: Number
    """The finalized block at signing."""
    previous: Anchor | None
    record: Mark | None = None
    """The record that closed the round."""
    outer_steps: Amount = 0.0
    """The round's syncs that moved the weights, over the number of fragments."""
    roster: tuple[Member, ...] = Field((), max_length=MAX_UIDS)
    """Those who were merged, and announced a manifest. None, if all who were merged have left."""
    rejections: tuple[Rejection, ...] = Field((), max_length=MAX_UIDS)
    unseated: tuple[Ss58, ...] = Field((), max_length=MAX_UIDS)
    pieces: tuple[Digest, ...] = Field(min_length=1, max_length=MAX_PIECES)
    """For each piece, the digest of its weights and outer momentum after that record."""
    table: Table | None = later_key()
    last_table: Table | None = later_key()
    """The previous seal's, by which miners began the next round."""

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        if self.previous is None:
            return self
        if self.previous.round >= self.round or self.record is None:
            raise ValueError("it does not follow an earlier round, or names no record")
        if not (self.roster or self.outer_steps) or len(self.members) != len(self.roster):
            raise ValueError("its roster is empty or names a hotkey twice")
        return self

    @cached_property
    def members(self) -> frozenset[str]:
        return frozenset(member.hotkey for member in self.roster)

    @cached_property
    def state_digest(self) -> str:
        return digest_of(bytes.fromhex("".join(self.pieces)))

    def rejection_of(self, hotkey: str) -> Rejection | None:
        return next((each for each in self.rejections if each.hotkey == hotkey), None)


def anchor_of(seal: Signed[Seal]) -> Anchor:
    return Anchor(round=seal.message.round, digest=seal.ref.digest)


def mark_of(seal: Signed[Seal]) -> Mark:
    """Where the records after it begin. The run's first seal stands in for a record."""
    return seal.message.record or Mark(digest=seal.ref.digest, hotkey=seal.message.hotkey)
