"""Seals and reports of versions 1 and 2, read as today's. Their signatures are over the old bytes.

What only the old round had is passed over: caps, reduced parts, receipts and the audits' figures.
"""

from typing import Self

from pydantic import ConfigDict, Field, model_validator

from protocol.base.reasons import Code
from protocol.base.schema import Amount, Number, ReasonCode
from protocol.messages import Audit, BlobRef, Member, Rejection, Report, Seal, Verdict

_LENIENT = ConfigDict(extra="ignore")
_NO_ANSWER = "no answer to the liveness probe: "
_NOT_SERVED = "it announced, but did not serve its contribution: "
# Version 1 has no codes, but fixed wording. The first match wins.
_FIRST_WORDS: dict[Code, str | tuple[str, ...]] = {
    Code.MERGED: "its contribution was merged",
    Code.SEALED: "a validator that sealed",
    Code.FOLLOWED: "a validator that followed",
    Code.JUST_REGISTERED: f"{_NO_ANSWER}it registered after",
    Code.NO_ADDRESS: f"{_NO_ANSWER}it has published no address",
    Code.NO_ANSWER: _NO_ANSWER,
    Code.NO_MANIFEST: "it is alive, but",
    Code.NOT_FOLLOWING: "a validator that is alive, but",
    Code.NO_SEAT: "it announced, but more joined",
    Code.MISSED_COORDINATOR: "its manifest reached us",
    Code.NOT_CHECKED: "this validator's own machine",
    Code.OWNER: "it is the subnet owner's",
    Code.LATE: "its manifest arrived",
    Code.MALFORMED: (
        *("the manifest", "block_list", "inner_step", "part ", "wrong ", "bad ", "format version"),
        *"0123456789",
    ),
    Code.STALE_BASE: "it trained from state",
    Code.WRONG_BYTES: f"{_NOT_SERVED}it served bytes",
    Code.NOT_SERVED: _NOT_SERVED,
    Code.BARRED: "it failed an audit",
    Code.DIVERGED: ("non-finite values", "values are too large"),
    Code.ALL_ZERO: "all of its values are zero",
    Code.NORM_OUTLIER: "its norm is",
    Code.USELESS: "it shares no direction",
    Code.DUPLICATE: "it repeats",
    Code.HARMFUL: "the merged model was worse",
    Code.REDUCER_FAILED: "it was a reducer",
}


def _code(fields: dict[str, str]) -> str:
    reason = fields.get("reason", "")
    codes = (code for code, words in _FIRST_WORDS.items() if reason.startswith(words))
    return next(codes, Code.UNKNOWN).value


class _Member(Member):
    model_config = _LENIENT
    share: float = 1.0
    reduced: bool = False


class _Rejection(Rejection):
    model_config = _LENIENT
    code: ReasonCode = Field(default_factory=_code)


class OldSeal(Seal):
    model_config = _LENIENT
    version: int = Field(ge=1, le=2)
    turn: Number = Field(default_factory=lambda fields: fields.get("round", 0))
    """A skipped round spent its part of the budget too."""
    outer_steps: Amount = 1.0
    roster: tuple[_Member, ...] = ()
    rejections: tuple[_Rejection, ...] = ()
    reduced: tuple[BlobRef, ...] = ()
    """For each piece, the round's result."""

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        if self.previous and self.previous.round >= self.round:
            raise ValueError("it does not follow an earlier round")
        return self


class _Verdict(Verdict):
    code: ReasonCode = Field(default_factory=_code)


class _Audit(Audit):
    model_config = _LENIENT


class OldReport(Report):
    model_config = _LENIENT
    version: int = Field(ge=1, le=2)
    verdicts: tuple[_Verdict, ...]
    audits: tuple[_Audit, ...]
