"""The base class of every stored or signed model, and the field types that several share."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

MAX_REASON = 300

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
RepoId = Annotated[
    str, StringConstraints(pattern=r"^[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*$", max_length=96)
]
Ss58 = Annotated[str, StringConstraints(pattern=r"^[1-9A-HJ-NP-Za-km-z]{46,48}$")]
Reason = Annotated[str, StringConstraints(pattern=r"^[ -~]*$", max_length=MAX_REASON)]
ReasonCode = Annotated[str, StringConstraints(pattern=r"^[a-z_]{1,40}$")]
"""A `protocol.base.reasons.Code`, or one that a later release has added."""


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


Number = Annotated[int, Field(ge=0, lt=2**32)]
DeckRows = Annotated[int, Field(ge=1, le=2**46)]
Amount = Annotated[float, Field(ge=0)]


def later_key() -> Any:
    """An optional key, which is not written while it is None."""
    return Field(None, exclude_if=lambda value: value is None)


def as_reason(text: object) -> str:
    """Any text as one short line of printable ASCII, safe in a log, a table or a seal."""
    return "".join(char if " " <= char <= "~" else "?" for char in str(text)[:MAX_REASON])


def first_problem(error: ValidationError) -> str:
    problem = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(str(key) for key in problem["loc"])
    return as_reason(f"{place}: {problem['msg']}" if place else problem["msg"])
