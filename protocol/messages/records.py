"""What a coordinator writes to put syncs in order: rosters, plans and records."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, StringConstraints, ValidationError, model_validator

from protocol.base.errors import InvalidError
from protocol.base.schema import Digest, Number, Ss58, StrictModel, first_problem
from protocol.base.signing import digest_of
from protocol.messages.envelope import BlobRef, Message, Signed
from protocol.spec import MAX_SEATS

OPEN_SYNCS = 2
"""While one sync's results travel, so do the next one's contributions, and the link never rests."""
MAX_SHARE = 1000
FAN_OUT = 16
LIST_LIMIT = 200 * MAX_SEATS
"""The bytes of a roster or a listing."""

Bitmap = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]+$", max_length=MAX_SEATS // 4)]
"""Places in a list, as the bits of one number in hex."""
Count = Annotated[int, Field(ge=0, lt=2**53)]
Term = tuple[Number, Number]
"""The first block of the slot in which a coordinator took over, and the block at which it last
started afresh. Of two records, the one with the later term counts."""
L = TypeVar("L", "Roster", "Listing")


def bitmap(places: Iterable[int]) -> str:
    return f"{sum(1 << place for place in set(places)):x}"


def places_in(bits: str, count: int) -> list[int]:
    number = int(bits, 16)
    return [place for place in range(count) if number >> place & 1]


class Seat(StrictModel):
    hotkey: Ss58
    share: int = Field(ge=0, le=MAX_SHARE)
    """How large a part it reduces, beside the others. It follows the bandwidth that it offers."""


class Roster(StrictModel):
    """Whose contributions the reducers take. Plans name it by digest."""

    version: Literal[1] = 1
    seats: tuple[Seat, ...] = Field(max_length=MAX_SEATS)
    standby: Ss58
    """A coordinator, which reduces a whole fragment when no member can."""

    @model_validator(mode="after")
    def _names_each_once(self) -> Self:
        if len(self.places) != len(self.seats):
            raise ValueError("it seats a hotkey twice")
        return self

    @cached_property
    def places(self) -> dict[str, int]:
        return {seat.hotkey: place for place, seat in enumerate(self.seats)}

    @cached_property
    def blob(self) -> bytes:
        return self.model_dump_json().encode()

    def relay_of(self, hotkey: str) -> str | None:
        """Rosters and seals grow with the members, so they spread down a tree of those that can be
        called. The first `FAN_OUT` members get them from the coordinator."""
        place = self.places.get(hotkey, 0)
        earlier = [seat.hotkey for seat in self.seats[:place] if seat.share]
        return earlier[rank - 1] if 0 < (rank := place // FAN_OUT) <= len(earlier) else None

    def hotkeys(self, bits: str) -> list[str]:
        return [self.seats[place].hotkey for place in places_in(bits, len(self.seats))]


class Plan(StrictModel):
    """One sync, before it has happened."""

    sync: Count
    """How many came before it. Fragments take turns by this number."""
    roster: Digest
    reducers: Bitmap
    expected: Bitmap
    """The members whom reducers wait for. The others count if they come in time."""
    salt: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]

    @cached_property
    def id(self) -> str:
        """Contributions and results are signed for it, and count in no other sync."""
        return digest_of(self.model_dump_json().encode())


class Listed(BlobRef):
    start: Count
    stop: Count


class Listing(StrictModel):
    """The results of one sync, and where each belongs in the flat weights."""

    version: Literal[1] = 1
    results: tuple[Listed, ...] = Field(max_length=MAX_SEATS)

    @cached_property
    def blob(self) -> bytes:
        return self.model_dump_json().encode()


def open_list(kind: type[L], blob: bytes) -> L:
    try:
        found = kind.model_validate_json(blob, strict=True)
    except ValidationError as error:
        raise InvalidError(f"a record's list is malformed ({first_problem(error)})") from None
    if found.blob != blob:
        raise InvalidError("a record's list is not written in the one way that is allowed")
    return found


class Record(Message):
    """One link of the chain that leads from a seal to the next.

    It stays short at any size of roster, since its coordinator sends it to everybody. Followers get
    the results from the reducers, and need the listing only if theirs do not add up to its digest.
    """

    KIND = "sync"
    LIMIT = 8192

    era: Number
    """How often the owner has rolled the run back."""
    term: Term
    number: Count
    previous: Digest
    syncs: Count
    steps: Count
    """Over all syncs so far: the inner steps that a usual member put into each."""
    done: Plan | None = None
    """The sync that it ends, if any."""
    missing: Bitmap = "0"
    """The parts of that sync that have no result."""
    listing: Digest | None = None
    open: tuple[Plan, ...] = Field(max_length=OPEN_SYNCS)
    refresh: bool = False
    """Miners measure the linear step's factors at the weights after it."""
    closes: Number | None = None
    """A round, whose seal will name the state after it."""

    def body(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        if (self.done is None) != (self.listing is None):
            raise ValueError("it names a sync without results, or results without a sync")
        numbers = [plan.sync for plan in (self.done, *self.open) if plan]
        first = self.syncs - (self.done is not None)
        if numbers != list(range(first, first + len(numbers))):
            raise ValueError("its syncs are out of order")
        return self


class Mark(StrictModel):
    """A place in the chain of records, with all that the next record must agree with."""

    digest: Digest
    hotkey: Ss58
    term: Term = (0, 0)
    number: Count = 0
    syncs: Count = 0
    steps: Count = 0

    @classmethod
    def of(cls, signed: Signed[Record]) -> Self:
        record = signed.message
        return cls(
            digest=signed.ref.digest,
            hotkey=record.hotkey,
            term=record.term,
            number=record.number,
            syncs=record.syncs,
            steps=record.steps,
        )

    @property
    def rank(self) -> tuple[Term, int]:
        return self.term, self.number
