"""A coordinator's records, and the lists that they name."""

import pytest

from protocol.base.errors import InvalidError
from protocol.messages import Seal, open_signed, sign
from protocol.messages.records import (
    LIST_LIMIT,
    MAX_SHARE,
    Listed,
    Listing,
    Mark,
    Plan,
    Record,
    Roster,
    Seat,
    bitmap,
    open_list,
    places_in,
)
from protocol.spec import MAX_SEATS
from tests.protocol.runs import RUN_ID, address, key

EVERYBODY = bitmap(range(MAX_SEATS))
ROSTER = Roster(seats=(Seat(hotkey=address("a"), share=1),), standby=address("first"))


def plan(sync, salt="0" * 16):
    return Plan(sync=sync, roster="2" * 64, reducers=EVERYBODY, expected=EVERYBODY, salt=salt)


RECORD = Record(
    run=RUN_ID,
    hotkey=address("first"),
    era=0,
    term=(150, 151),
    number=9,
    previous="3" * 64,
    syncs=8,
    steps=40,
    done=plan(7),
    missing=EVERYBODY,
    listing="4" * 64,
    open=(plan(8), plan(9)),
)


def signed(signer="first", **changes):
    return sign(RECORD.model_copy(update=changes), key(signer))


def test_a_full_rosters_record_reads_back():
    assert open_signed(Record, signed().blob, RUN_ID).message == RECORD


@pytest.mark.parametrize(
    ("blob", "cause"),
    [
        (signed("second").blob, "not its hotkey's"),
        (signed().blob.replace(b'"steps":40', b'"steps":41'), "not its hotkey's"),
        (signed(run="2" * 64).blob, "another run"),
        (signed().blob[:-40], "not a signed message|malformed"),
        (signed().blob + b" " * Record.LIMIT, "the limit is"),
        (signed(missing=EVERYBODY + "f").blob, "missing"),
        (signed(listing=None).blob, "a sync without results"),
        (signed(done=None).blob, "results without a sync"),
        (signed(done=plan(6)).blob, "out of order"),
        (signed(open=(plan(9), plan(8))).blob, "out of order"),
        (signed(open=tuple(map(plan, range(8, 16)))).blob, "open"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_record_that_is_forged_damaged_or_senseless_is_refused(blob, cause):
    with pytest.raises(InvalidError, match=cause):
        open_signed(Record, blob, RUN_ID)


def test_a_record_is_no_seal():
    with pytest.raises(InvalidError):
        open_signed(Seal, signed().blob, RUN_ID)


def test_a_sync_that_is_planned_anew_takes_none_of_the_old_plans_signatures():
    assert len({plan(7).id, plan(8).id, plan(7, "1" * 16).id}) == 3


def test_a_later_term_outranks_a_longer_chain():
    ranks = [Mark.of(signed(**each)).rank for each in ({}, {"number": 99}, {"term": (150, 152)})]
    assert ranks[0] < ranks[1] < ranks[2]


def test_a_bitmap_names_no_place_beyond_its_list():
    assert places_in(bitmap([0, 5, 5, 64]), 64) == [0, 5]


def test_a_full_rosters_lists_are_within_their_limit():
    seats = tuple(Seat(hotkey=address(str(n)), share=MAX_SHARE) for n in range(MAX_SEATS))
    result = Listed(digest="4" * 64, length=2**31, start=2**53 - 2, stop=2**53 - 1)
    for full in (Roster(seats=seats, standby=address("a")), Listing(results=(result,) * MAX_SEATS)):
        assert len(full.blob) <= LIST_LIMIT
        assert open_list(type(full), full.blob).blob == full.blob


@pytest.mark.parametrize(
    ("blob", "cause"),
    [
        (ROSTER.blob[:-1], "malformed"),
        (ROSTER.blob + b" ", "the one way"),
        (ROSTER.blob.replace(b'"share":1', b'"share":-1'), "share"),
        (Roster.model_construct(seats=ROSTER.seats * 2, standby=ROSTER.standby).blob, "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_roster_has_one_spelling_and_seats_nobody_twice(blob, cause):
    with pytest.raises(InvalidError, match=cause):
        open_list(Roster, blob)
