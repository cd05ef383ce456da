"""A validator's signed account of one round."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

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
from protocol.messages.envelope import BlobRef, Message
from protocol.messages.records import Count
from protocol.messages.seal import MAX_UIDS
from protocol.training.data.shards import MAX_SOURCES, SOURCE_NAME


class Stretch(StrictModel):
    """What a replay compared: one part of one contribution."""

    record: Count
    """The number of the record that merged it."""
    start: Count
    stop: Count
    """Where the part lies in the flat weights."""
    first_step: Count
    last_step: Count
    """The steps that it holds, by the miner's count."""


class Audit(StrictModel):
    """How one draw of a miner's work ended."""

    hotkey: Ss58
    passed: bool
    """It only says that it did not fail: see `outcome`."""
    reason: Reason
    round: Number = 0
    """Whose claim was drawn."""
    lapsed: bool = False
    """The validator could not make the replay. What it `covers` waits for the next."""
    score: float | None = Field(None, ge=-1, le=1)
    """1 if the miner sent what the replay gave, and 0 if the two have nothing in common."""
    bar: float | None = Field(None, ge=-1, le=1)
    stretch: Stretch | None = None
    covers: float = Field(1.0, ge=0, le=1)
    """The share of the round's earnings that it stands for."""
    stands_in: Amount = 0.0
    """For how many lapsed replays it stands as well."""
    credit: float = Field(1.0, ge=0, le=1)
    """The share of all that which is paid. It is less where the work was hard to repeat."""
    evidence: BlobRef | None = None
    """Of a failed replay: the file from which anybody can repeat it."""

    @property
    def outcome(self) -> Literal["passed", "inconclusive", "failed"]:
        if not self.passed:
            return "failed"
        return "inconclusive" if self.lapsed or self.credit < 1 else "passed"


class Account(StrictModel):
    """What a validator owes one miner, in tokens. docs/incentives.md explains the rule."""

    uid: Number | None
    registered_at: Number
    """Both stay as they are when the hotkey is swapped."""
    waiting: dict[Number, Amount] = Field(default_factory=dict)
    """By round: earnings that are too large for its stake to vouch for, and wait for a replay."""
    unvested: Amount = 0.0
    """Its stake. A fixed share of it vests in each sealed round, and weights follow that."""
    vested: Amount = 0.0
    pace: Amount = 0.0
    """What it earned in the last round in which it delivered."""
    barred: Number = 0
    """For so many more sealed rounds it is neither seated nor paid."""
    held: Number = 0
    """A replay that its stake relied on has lapsed. Nothing vests until it has passed one, or for
    so many more sealed rounds."""

    @property
    def vesting(self) -> float:
        return 0.0 if self.held else self.unvested


class Status(StrEnum):
    SUCCESS = "SUCCESS"
    FAIL = "FAIL"
    NON_PARTICIPATING = "NON_PARTICIPATING"
    NOT_ALIVE = "NOT_ALIVE"


class Verdict(StrictModel):
    uid: Number
    hotkey: Ss58
    registered_at: Number
    status: Status
    reason: Reason
    code: ReasonCode
    merged: bool = False
    """Its contribution went into the model."""
    reduced: bool = False
    """It served the parts that it had to reduce."""
    rejected: bool = False
    """What it sent was malformed, not finite or all zeros."""
    tokens: int = 0
    """What it claimed, if it was merged, or wrongly left out."""
    earned: int | None = later_key()
    """Where work is replayed: the tokens that its trace and the records show merged. A claim's last
    steps are merged after it is made, and count in the next round."""


SourceName = Annotated[str, StringConstraints(pattern=f"^{SOURCE_NAME}$")]


class Quality(StrictModel):
    """What a validator measured. Of a figure that members reported, it knows only the loss."""

    loss: float
    entropy: Amount = 0.0
    accuracy: Amount = 0.0
    tokens: int = 0
    seconds: Amount = 0.0
    sources: Annotated[dict[SourceName, Amount], Field(max_length=MAX_SOURCES)] | None = later_key()
    """The loss on each source of a mixture. The other figures then weigh them as training does."""


class Report(Message):
    KIND = "report"
    LIMIT = 4_000_000

    version: int = Field(3, ge=3, le=3)
    round: Number
    seal: Digest
    verdicts: tuple[Verdict, ...] = Field(max_length=MAX_UIDS)
    audits: tuple[Audit, ...] = Field(max_length=MAX_UIDS)
    """Those that have ended since its last report."""
    shares: dict[int, Amount]
    """Each UID's share of this validator's weights, after the round."""
    accounts: dict[int, Account] = Field(default_factory=dict, max_length=MAX_UIDS)
    held_out: Quality | None
    train: Quality | None
    """The new global model, on training pages that nobody was assigned."""
    grad_norm: Amount | None
    """The median of what the members declared."""
    disputes: tuple[Reason, ...] = Field((), max_length=16)
    """Where this validator found the seal's arithmetic wrong."""

    def audit_of(self, hotkey: str) -> Audit | None:
        """A failure, or else a pass, or else a lapse."""
        own = (each for each in self.audits if each.hotkey == hotkey)
        return min(own, key=lambda each: (each.passed, each.lapsed), default=None)

    @property
    def scores(self) -> dict[int, str]:
        return {verdict.uid: verdict.status.value for verdict in self.verdicts}
