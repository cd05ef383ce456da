import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.base.errors import InvalidError
from protocol.base.schema import as_reason
from protocol.clients.wallet import create_throwaway
from protocol.messages import Anchor, Manifest, Pong, Rejection, Seal, open_signed, sign
from tests.protocol.runs import RUN_ID, address, key, member, seal_of

PONG = sign(Pong(run=RUN_ID, hotkey=key("a").ss58_address, nonce="1" * 64, head=None), key("a"))
quickly = settings(max_examples=200, derandomize=True, deadline=None)


def test_both_kinds_of_hotkey_sign(tmp_path):
    sr25519 = create_throwaway(tmp_path, "wallet", "hotkey").hotkey
    signed = sign(PONG.message.model_copy(update={"hotkey": sr25519.ss58_address}), sr25519)
    assert open_signed(Pong, signed.blob, RUN_ID) == signed
    assert open_signed(Pong, PONG.blob, RUN_ID) == PONG


@quickly
@given(place=st.integers(0, len(PONG.blob) - 1), flip=st.integers(1, 255))
def test_no_changed_byte_gives_another_message(place, flip):
    blob = bytearray(PONG.blob)
    blob[place] ^= flip
    with pytest.raises(InvalidError):
        open_signed(Pong, bytes(blob), RUN_ID)


@quickly
@given(st.binary(max_size=300))
def test_any_bytes_in_a_signed_envelope_are_only_ever_invalid(body):
    with pytest.raises(InvalidError):
        open_signed(Manifest, PONG.blob[:154] + body + b"}", RUN_ID)


@pytest.mark.parametrize(
    ("blob", "run", "reason"),
    [
        (PONG.blob, "2" * 64, "another run"),
        (sign(PONG.message, key("b")).blob, RUN_ID, "not its hotkey's"),
        (PONG.blob + b" " * Pong.LIMIT, RUN_ID, "the limit is"),
        (PONG.blob.replace(b'"version":1', b'"version":2'), RUN_ID, "version"),
    ],
)
def test_the_reason_names_what_is_wrong(blob, run, reason):
    with pytest.raises(InvalidError, match=reason):
        open_signed(Pong, blob, run)


def test_the_signed_bytes_of_a_message_do_not_change():
    assert PONG.ref.digest == "6a47a16071ff0f2016a9bc466e0750ac262a5336c313d3fe5563f0a2e120e119"


@pytest.mark.parametrize(
    "change",
    [
        {"previous": Anchor(round=1, digest="0" * 64)},
        {"roster": ()},
        {"roster": (member("a"), member("a"))},
        {"record": None},
        {"outer_steps": float("nan")},
    ],
)
def test_a_seal_must_hang_together(change):
    good = seal_of(["a"])
    with pytest.raises(ValueError, match="validation error"):
        Seal(**dict(good) | change)


def test_a_peers_text_cannot_forge_a_log_line_or_move_the_cursor():
    assert as_reason("a\nb\x1b[2J\u202e" + "c" * 999) == "a?b?[2J?" + "c" * 292


@pytest.mark.parametrize("code", ["late", "from_a_later_release"])
def test_a_rejection_carries_its_code_whatever_the_wording(code):
    rejection = Rejection(hotkey=address("b"), reason="in other words", code=code)
    blob = sign(seal_of(["a"], rejections=(rejection,)), key("first")).blob
    assert open_signed(Seal, blob, RUN_ID).message.rejections[0].code == code
