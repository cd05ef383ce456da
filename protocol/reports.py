"""A validator's signed account of one round."""

from pydantic import Field

from protocol.incentives import Audit
from protocol.messages import MAX_UIDS, Amount, Message, Number, Reason
from protocol.spec import Digest, Section
from protocol.verdicts import Verdict


class Quality(Section):
    loss: Amount
    entropy: Amount
    accuracy: Amount
    tokens: int
    seconds: Amount


class Report(Message):
    KIND = "report"
    LIMIT = 4_000_000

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

    @property
    def scores(self) -> dict[int, str]:
        return {verdict.uid: verdict.status.value for verdict in self.verdicts}
