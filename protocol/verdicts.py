"""What a validator says of every UID after a round, as it is published."""

from enum import StrEnum

from protocol.messages import Number, Reason
from protocol.spec import Section, Ss58


class Status(StrEnum):
    SUCCESS = "SUCCESS"
    FAIL = "FAIL"
    NON_PARTICIPATING = "NON_PARTICIPATING"
    NOT_ALIVE = "NOT_ALIVE"


class Verdict(Section):
    uid: Number
    hotkey: Ss58
    registered_at: Number
    status: Status
    reason: Reason
    merged: bool = False
    """Its contribution went into the model."""
    reduced: bool = False
    """It served the parts that it had to reduce."""
    rejected: bool = False
    """It delivered a contribution, and the screening refused it."""
    tokens: int = 0
    """What its merged contribution claimed."""
