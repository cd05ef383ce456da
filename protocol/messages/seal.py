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
from protocol.messages.envelope import (
    BlobRef,
    ExplainedMessage,
    Message,
    Signed,
    derived_code,
)
from protocol.spec import MAX_SEATS
from protocol.training.data.stretches import Stretch

MAX_PARTS = 1024
MAX_BLOCK_LIST = 64
MAX_UIDS = 4096
MAX_STRETCHES = 32
"""Of one claim or hand. With `MAX_FREE`, it keeps a seal of 256 members within its limit."""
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

    round: Number
    base: Digest
    """The state digest that the training started from."""
    tokens: int = Field(ge=1, lt=2**53)
    inner_step: Number
    block_list: tuple[Number, ...] = Field(min_length=1, max_length=MAX_BLOCK_LIST)
    page_counts: tuple[Number, ...] = Field(min_length=1, max_length=MAX_BLOCK_LIST)
    parts: tuple[BlobRef, ...] = Field(max_length=MAX_PARTS)
    grad_norm: Amount | None = None
    """For the training log only; nothing is decided by it."""
    receipts: BlobRef | None = later_key()
    """Where the run has them: each claimed row's receipt, in the order of `block_list`."""
    uid: Uid | None = later_key()
    rows: Annotated[tuple[Rows, ...], Field(max_length=MAX_BLOCK_LIST)] | None = later_key()
    """Where the run deals its rows: for each block, those of that UID's hand that were read."""

    @property
    def blobs(self) -> tuple[BlobRef, ...]:
        """All that its miner must serve."""
        return (*self.parts, self.receipts) if self.receipts else self.parts


class Member(StrictModel):
    hotkey: Ss58
    manifest: BlobRef
    tokens: int = Field(ge=1, lt=2**53)
    weight: float = Field(gt=0)
    clip: float = Field(ge=0, le=1)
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
    hands: tuple[Hand, ...] = Field(max_length=MAX_SEATS)


class Rejection(StrictModel):
    hotkey: Ss58
    reason: Reason
    code: ReasonCode = derived_code()
    screened_out: bool = False
    """The contribution arrived and was refused, rather than late, missing or misdescribed."""
    manifest: BlobRef | None = later_key()
    """Since version 2, what was screened out, so that other validators can screen it again."""


class Seal(ExplainedMessage):
    """One round's result. Round 0's is signed by the owner, and so signs the run spec too."""

    KIND = "seal"
    LIMIT = 2_000_000
    ENTRIES = "rejections"

    round: Number
    block: Number
    """The finalized block at signing."""
    previous: Anchor | None
    roster: tuple[Member, ...] = Field((), max_length=MAX_SEATS)
    rejections: tuple[Rejection, ...] = Field((), max_length=MAX_UIDS)
    unseated: tuple[Ss58, ...] = Field((), max_length=MAX_UIDS)
    caps: tuple[Amount, ...] = Field((), max_length=50_000)
    """For each tensor, the largest size that one contribution's value may have."""
    reducers: tuple[Number | None, ...] = Field((), max_length=MAX_PARTS)
    """For each part, its reducer's place on the roster; None leaves it to the coordinator."""
    reduced: tuple[BlobRef, ...] = Field((), max_length=MAX_PARTS)
    pieces: tuple[Digest, ...] = Field(min_length=1, max_length=MAX_PARTS)
    """For each part, the digest of its weights and outer momentum after this round."""
    table: Table | None = later_key()
    last_table: Table | None = later_key()
    """The previous seal's, by which miners began the next round."""

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        if self.round == 0:
            return self
        if self.previous is None or self.previous.round >= self.round:
            raise ValueError("it does not follow an earlier round")
        if not self.roster or len(self.members) != len(self.roster):
            raise ValueError("its roster is empty or names a hotkey twice")
        if not len(self.reducers) == len(self.reduced) == len(self.pieces):
            raise ValueError("its lists of parts differ in length")
        if any(place is not None and place >= len(self.roster) for place in self.reducers):
            raise ValueError("it names a reducer that is not on the roster")
        return self

    @cached_property
    def members(self) -> frozenset[str]:
        return frozenset(member.hotkey for member in self.roster)

    @cached_property
    def state_digest(self) -> str:
        return digest_of(bytes.fromhex("".join(self.pieces)))

    def reducer_of(self, index: int) -> str:
        place = self.reducers[index]
        return self.hotkey if place is None else self.roster[place].hotkey

    def rejection_of(self, hotkey: str) -> Rejection | None:
        return next((each for each in self.rejections if each.hotkey == hotkey), None)


def anchor_of(seal: Signed[Seal]) -> Anchor:
    return Anchor(round=seal.message.round, digest=seal.ref.digest)
