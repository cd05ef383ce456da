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
    # FAIL, before the screening
    LATE = "late"
    MALFORMED = "malformed"
    STALE_BASE = "stale_base"
    NOT_SERVED = "not_served"
    WRONG_BYTES = "wrong_bytes"
    # FAIL, in the screening
    BARRED = "barred"
    DIVERGED = "diverged"
    ALL_ZERO = "all_zero"
    NORM_OUTLIER = "norm_outlier"
    USELESS = "useless"
    DUPLICATE = "duplicate"
    HARMFUL = "harmful"
    # FAIL, after the seal
    REDUCER_FAILED = "reducer_failed"
    OUTVOTED = "outvoted"

    UNKNOWN = "unknown"


class Cause(str):
    """The sentence, which carries its code to the rejection or verdict that will hold both."""

    code: Code

    def __new__(cls, code: Code, text: str) -> Self:
        cause = super().__new__(cls, text)
        cause.code = code
        return cause


def code_of(reason: str) -> Code:
    """Version 1 messages have no codes. Their wording is fixed, so it gives the code."""
    if isinstance(reason, Cause):
        return reason.code
    codes = (code for start, code in _VERSION_1_WORDING if reason.startswith(start))
    return next(codes, Code.UNKNOWN)


_NO_ANSWER = "no answer to the liveness probe: "
_NOT_SERVED = "it announced, but did not serve its contribution: "
_BAD_MESSAGE = ("the manifest", "block_list", "inner_step", "part ")
_BAD_PAYLOAD = ("wrong ", "bad ", "format version", *"0123456789")
# The first match wins. A reason may end in a peer's own words, so only its start is read.
_VERSION_1_WORDING: tuple[tuple[str | tuple[str, ...], Code], ...] = (
    ("its contribution was merged", Code.MERGED),
    ("a validator that sealed", Code.SEALED),
    ("a validator that followed", Code.FOLLOWED),
    (f"{_NO_ANSWER}it registered after", Code.JUST_REGISTERED),
    (f"{_NO_ANSWER}it has published no address", Code.NO_ADDRESS),
    (_NO_ANSWER, Code.NO_ANSWER),
    ("it is alive, but", Code.NO_MANIFEST),
    ("a validator that is alive, but", Code.NOT_FOLLOWING),
    ("it announced, but more joined", Code.NO_SEAT),
    ("its manifest reached us", Code.MISSED_COORDINATOR),
    ("this validator's own machine", Code.NOT_CHECKED),
    ("it is the subnet owner's", Code.OWNER),
    ("its manifest arrived", Code.LATE),
    ((*_BAD_MESSAGE, *_BAD_PAYLOAD), Code.MALFORMED),
    ("it trained from state", Code.STALE_BASE),
    (f"{_NOT_SERVED}it served bytes", Code.WRONG_BYTES),
    (_NOT_SERVED, Code.NOT_SERVED),
    ("it failed an audit", Code.BARRED),
    (("non-finite values", "values are too large"), Code.DIVERGED),
    ("all of its values are zero", Code.ALL_ZERO),
    ("its norm is", Code.NORM_OUTLIER),
    ("it shares no direction", Code.USELESS),
    ("it repeats", Code.DUPLICATE),
    ("the merged model was worse", Code.HARMFUL),
    ("it was a reducer", Code.REDUCER_FAILED),
)
