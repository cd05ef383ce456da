"""A contribution or a result counts for one signer, run, sync and part, as it was signed."""

import pytest

from protocol.base.errors import InvalidError
from protocol.messages import Signer
from protocol.messages import parts as wire
from protocol.spec import MAX_SEATS
from tests.protocol.runs import RUN_ID, address, key

SIGNER, WHERE = Signer(key("a"), RUN_ID), wire.PartId(RUN_ID, "2" * 64, 3)
CONTRIBUTION = wire.sign_contribution(SIGNER, WHERE, 7, 90, b"values")
INPUTS = wire.inputs_digest([CONTRIBUTION])
RESULT = wire.sign_result(SIGNER, WHERE, 7, INPUTS, [0, 9], b"means")
both_kinds = pytest.mark.parametrize(
    ("blob", "opened"),
    [(CONTRIBUTION.blob, wire.open_contribution), (RESULT.blob, wire.open_result)],
    ids=["contribution", "result"],
)


def test_both_read_back():
    sent = wire.open_contribution(CONTRIBUTION.blob, WHERE, address("a"))
    assert (sent.steps, sent.at, sent.payload) == (7, 90, b"values")
    result = wire.open_result(RESULT.blob, WHERE, address("a"))
    assert (result.steps, result.inputs, result.members) == (7, INPUTS, {0, 9})
    assert result.payload == b"means"


@both_kinds
def test_neither_counts_for_another_run_sync_part_or_hotkey(blob, opened):
    places = [WHERE._replace(run="3" * 64), WHERE._replace(plan="3" * 64), WHERE._replace(part=4)]
    for where, name in (*((each, "a") for each in places), (WHERE, "b")):
        with pytest.raises(InvalidError, match="not signed for this sync"):
            opened(blob, where, address(name))


@both_kinds
def test_no_byte_can_be_changed_cut_off_or_added(blob, opened):
    places = range(len(blob))
    changed = (blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :] for at in places)
    for damaged in (*changed, *(blob[:at] for at in places), blob + b"\0"):
        with pytest.raises(InvalidError):
            opened(damaged, WHERE, address("a"))


def test_a_result_is_no_contribution():
    with pytest.raises(InvalidError, match="not signed"):
        wire.open_contribution(RESULT.blob, WHERE, address("a"))


@pytest.mark.parametrize(
    ("steps", "members", "payload"), [(0, [1], b"x"), (1, [], b"x"), (1, [1], b""), (0, [], b"x")]
)
def test_a_result_has_members_steps_and_values_or_none_of_them(steps, members, payload):
    with pytest.raises(InvalidError, match="without the others"):
        wire.sign_result(SIGNER, WHERE, steps, INPUTS, members, payload)


def test_the_header_of_a_full_rosters_result_is_within_its_limit():
    result = wire.sign_result(SIGNER, WHERE, 2**32 - 1, INPUTS, range(MAX_SEATS), b"x")
    assert len(result.blob) - 1 <= wire.MAX_RESULT_HEADER
    assert result.members == set(range(MAX_SEATS))


def test_a_result_says_whom_its_reducer_waited_for():
    wait = wire.Wait(MAX_SEATS - 1, 2**32 - 1)
    blob = wire.sign_result(SIGNER, WHERE, 1, INPUTS, [1], b"x", wait).blob
    assert wire.open_result(blob, WHERE, address("a")).wait == wait
