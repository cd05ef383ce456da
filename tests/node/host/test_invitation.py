from dataclasses import replace

import pytest

from node.host.invitation import Invitation
from node.system.redaction import redact
from protocol.base.errors import OperatorError

INVITATION = Invitation(("lab.example:7000", "[2001:db8::1]:7000"), "ab" * 32, "cd" * 16)
LINE = INVITATION.encode()


@pytest.mark.parametrize(
    "pasted",
    [
        LINE,
        f"  {LINE}\r\n",
        f'"{LINE}"',
        f"\u201c{LINE}\u201d",
        f"`{LINE}`.",
        f"\ufeff{LINE[:70]}\n  {LINE[70:]}",
    ],
)
def test_it_survives_being_pasted(pasted):
    assert Invitation.parse(pasted) == INVITATION


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LINE[:-1], "cut short or mistyped"),
        (LINE[:40] + ("a" if LINE[40] != "a" else "b") + LINE[41:], "cut short or mistyped"),
        (LINE + "é", "cut short or mistyped"),
        (replace(INVITATION, addresses=("a/b?c:1",)).encode(), "cut short or mistyped"),
        (LINE.replace("swarm1_", "swarm2_"), "newer swarm-node"),
        ("ada", "no invitation"),
    ],
)
def test_a_damaged_one_is_named_but_not_quoted(text, cause):
    with pytest.raises(OperatorError, match=cause) as caught:
        Invitation.parse(text)
    assert LINE[7:30] not in str(caught.value)


def test_it_is_one_word_for_a_shell_and_stays_out_of_logs():
    assert LINE.replace("_", "").isalnum()
    assert redact(f"node run --join={LINE} failed") == "node run --join=[redacted] failed"
    assert INVITATION.secret not in repr(INVITATION)
