"""Why a peer got its verdict: a stable code for programs, and a sentence for people."""

from enum import StrEnum
from typing import Self


class Code(StrEnum):
    """Codes are published, so one never changes its meaning. A reader must allow for new ones."""

    # SUCCESS
    MERGED = "merged"
    SEALED = "sealed"
    FOLLOWED = "followed"
    LEFT_OUT = "left_out"
    # NOT_ALIVE
    JUST_REGISTERED = "just_registered"
    NO_ADDRESS = "no_address"
    NO_ANSWER = "no_answer"
    # NON_PARTICIPATING
    NO_MANIFEST = "no_manifest"
    NOT_FOLLOWING = "not_following"
    NO_SEAT = "no_seat"
    MISSED_COORDINATOR = "missed_coordinator"
    NOT_CHECKED = "not_checked"
    OWNER = "owner"
    # FAIL, for its manifest or its silence
    LATE = "late"
    MALFORMED = "malformed"
    STALE_BASE = "stale_base"
    NOT_SERVED = "not_served"
    WRONG_BYTES = "wrong_bytes"
    # FAIL, for what it sent
    BARRED = "barred"
    DIVERGED = "diverged"
    ALL_ZERO = "all_zero"
    NORM_OUTLIER = "norm_outlier"
    USELESS = "useless"
    DUPLICATE = "duplicate"
    HARMFUL = "harmful"
    # FAIL, after the seal
    REDUCER_FAILED = "reducer_failed"
    FALSE_SUM = "false_sum"
    OUTVOTED = "outvoted"

    UNKNOWN = "unknown"


class Cause(str):
    """The sentence, which carries its code to the rejection or verdict that will hold both."""

    code: Code

    def __new__(cls, code: Code, text: str) -> Self:
        cause = super().__new__(cls, text)
        cause.code = code
        return cause
