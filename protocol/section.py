"""The base of every document's sections, and the strings that several of them hold."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints

MAX_REASON = 300

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
RepoId = Annotated[
    str, StringConstraints(pattern=r"^[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*$", max_length=96)
]
Ss58 = Annotated[str, StringConstraints(pattern=r"^[1-9A-HJ-NP-Za-km-z]{46,48}$")]
Reason = Annotated[str, StringConstraints(pattern=r"^[ -~]*$", max_length=MAX_REASON)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
