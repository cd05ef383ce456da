"""A miner's account of what happened to its weights, from which a validator repeats its work.

Everything that it names is public: pages by block and counter, and weights by a record's digest.
`at` is the miner's count of its steps when the event happened.
"""

from typing import Annotated, Literal

from pydantic import Field

from protocol.base.schema import Amount, Digest, Number, StrictModel
from protocol.messages.records import Count
from protocol.messages.seal import Rows

MAX_EVENTS = 2**16
TRACE_LIMIT = 2**24


class Steps(StrictModel):
    """So many steps, on the pages of one block from `first` on."""

    kind: Literal["steps"] = "steps"
    at: Count
    block: Number
    first: Number
    count: Annotated[Number, Field(ge=1)]
    rate_factor: Amount
    rows: Rows = ()
    """The dealt rows that these pages take in turn."""


class Cut(StrictModel):
    """The fragment's progress was read. A contribution names it by `at`."""

    kind: Literal["cut"] = "cut"
    at: Count
    fragment: Number


class Shift(StrictModel):
    """The weights moved by as much as the public ones had, up to that record.

    Where a cut was merged, its progress left the weights.
    """

    kind: Literal["shift"] = "shift"
    at: Count
    fragment: Number
    record: Digest
    merged: Count | None = None
    """The `at` of the cut that was sent in that record's sync, if any part of it was merged."""


class Refresh(StrictModel):
    """The factors were measured at that record's public weights."""

    kind: Literal["refresh"] = "refresh"
    at: Count
    record: Digest
    block: Number
    """With the record, it names the rows: see `factor_rows`."""
    fresh: bool
    """Their earlier samples were forgotten."""
    forgets: bool = False
    """The momentum became zero. A slow miner's reaches back beyond the records that are kept."""


class Reset(StrictModel):
    """The weights became that record's public ones, and the momentum zero."""

    kind: Literal["reset"] = "reset"
    at: Count
    record: Digest


class Restart(StrictModel):
    """The process began again, with no weights and no factors. A `Reset` follows."""

    kind: Literal["restart"] = "restart"
    at: Count


Event = Annotated[Steps | Cut | Shift | Refresh | Reset | Restart, Field(discriminator="kind")]


class Trace(StrictModel):
    """A manifest names it by digest. It reaches back some rounds, for a replay's early start."""

    version: Literal[1] = 1
    tip: Digest
    """The last record that the miner had applied."""
    events: tuple[Event, ...] = Field(min_length=1, max_length=MAX_EVENTS)
