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
from protocol.messages.envelope import Message
from protocol.messages.seal import MAX_UIDS
from protocol.training.data.shards import MAX_SOURCES, SOURCE_NAME

MAX_NAMED_ROWS = 8


class Audit(StrictModel):
    """One validator's look at one contribution. Gains are in nats a token."""

    hotkey: Ss58
    passed: bool
    reason: Reason
    rows: int = Field(0, ge=0)
    """How many of the miner's rows were tried."""
    gain: float = 0.0
    """On control rows."""
    extra_gain: float = 0.0
    """On the miner's rows, beyond `gain`."""
    fit: float = Field(0.0, ge=-1, le=1)
    """1 if the miner's rows always gain more than control rows; 0 if they are like any others."""
    error: float = Field(1.0, gt=0)
    """The standard error of `fit`."""
    expected: float = Field(0.0, ge=0, le=1)
    """The fit that the claim calls for, going by other miners; 0 while that is unknown."""

    @property
    def outcome(self) -> Literal["passed", "inconclusive", "failed"]:
        """`passed` only says that it did not fail. One that could show nothing proves nothing."""
        if not self.passed:
            return "failed"
        return "passed" if self.expected > self.error else "inconclusive"


class ClaimedRow(StrictModel):
    block: Number
    page: Number
    row: Number


class ReceiptCheck(StrictModel):
    """What one validator found of one member's receipts."""

    hotkey: Ss58
    outcome: Literal["proven", "unproven", "false"]
    reason: Reason
    rows: Number = 0
    """How many were tried; 0 if it was not checked."""
    cosine: float = Field(0.0, ge=-1, le=1)
    """The mean, with the validator's own pass over each row."""
    trace: float = Field(0.0, ge=-1, le=1)
    """The mean trace of a row's weight gradients in its step's receipt."""
    false: Number = 0
    """How many of the rows failed."""
    false_rows: tuple[ClaimedRow, ...] = Field((), max_length=MAX_NAMED_ROWS)
    """The first of those."""
    paid: float = Field(1.0, ge=0, le=1)
    """The share of its claim that the false rows leave."""


class Checks(StrictModel):
    """A round's receipts, and the work that the validator left undone."""

    block: Number
    """The block whose hash drew the rows."""
    receipts: tuple[ReceiptCheck, ...] = Field(max_length=MAX_UIDS)
    missed_audits: Number

    @property
    def missed(self) -> int:
        return self.missed_audits + sum(not each.rows for each in self.receipts)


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
    """It delivered a contribution, and the screening refused it."""
    tokens: int = 0
    """What it claimed, if it was merged, or wrongly left out."""


SourceName = Annotated[str, StringConstraints(pattern=f"^{SOURCE_NAME}$")]


class Quality(StrictModel):
    loss: Amount
    entropy: Amount
    accuracy: Amount
    tokens: int
    seconds: Amount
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
    shares: dict[int, Amount]
    """Each UID's share of this validator's weights, after the round."""
    held_out: Quality | None
    train: Quality | None
    """The new global model, on training pages that nobody was assigned."""
    grad_norm: Amount | None
    """The median of what the members declared."""
    disputes: tuple[Reason, ...] = Field((), max_length=16)
    """Where this validator found the seal's arithmetic wrong."""
    checks: Checks | None = later_key()
    """Since version 2."""

    @property
    def receipts(self) -> tuple[ReceiptCheck, ...]:
        return self.checks.receipts if self.checks else ()

    def receipts_of(self, hotkey: str) -> ReceiptCheck | None:
        return next((each for each in self.receipts if each.hotkey == hotkey), None)

    @property
    def scores(self) -> dict[int, str]:
        return {verdict.uid: verdict.status.value for verdict in self.verdicts}
