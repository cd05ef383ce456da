"""What a run's owner may change after the launch, and from which round."""

import json
from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, model_validator

from protocol.base.schema import DeckRows, Digest, Number, RepoId, Ss58, StrictModel, later_key
from protocol.messages.envelope import Message
from protocol.messages.seal import Anchor
from protocol.spec import MAX_COORDINATORS, MAX_SEATS
from protocol.training.config import RateSchedule

MAX_AMENDMENTS = 256
Version = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,6}\.[0-9]{1,6}\.[0-9]{1,6}$")]


class NewData(StrictModel):
    """Another corpus to train on, named as in a spec's `data`. The held-out text stays."""

    repo: RepoId
    manifest: Digest
    chunks: Digest
    rows: DeckRows | None = later_key()


class Amendment(StrictModel):
    """Fields left at None stay as they were. A withdrawal leaves entries that change nothing."""

    from_round: Number
    coordinators: tuple[Ss58, ...] | None = Field(None, min_length=1, max_length=MAX_COORDINATORS)
    schedule: RateSchedule | None = None
    rounds: Number | None = None
    min_version: Version | None = None
    successor: RepoId | None = None
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = later_key()
    """The peak, of which the schedule takes its shares."""
    seats: Annotated[int, Field(ge=1, le=MAX_SEATS)] | None = later_key()
    data: NewData | None = later_key()
    rollback: Anchor | None = later_key()
    """The seal that the run goes on from. Rounds between it and `from_round` are void at once."""

    @property
    def changes(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True, exclude={"from_round"})

    def describe(self) -> str:
        return ", ".join(f"{name} {json.dumps(value)}" for name, value in self.changes.items())


class Amendments(Message):
    """All of a run's amendments so far. The owner's chain commitment names the current list."""

    KIND = "amendments"
    LIMIT = 200_000

    entries: tuple[Amendment, ...] = Field(min_length=1, max_length=MAX_AMENDMENTS)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        rounds = [entry.from_round for entry in self.entries]
        if rounds != sorted(rounds):
            raise ValueError("an amendment takes effect before an earlier one")
        return self


def version_key(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in version.split(".")[:3])
