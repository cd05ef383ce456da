import pytest

from protocol.base.errors import InvalidError
from protocol.base.reasons import Code, code_of
from protocol.messages import Rejection, Seal, open_signed, sign
from protocol.state.archive import open_seal
from tests.protocol.runs import RUN_ID, address, key, run_of, seal_of


def signed_with(version, reason, code):
    rejection = Rejection(hotkey=address("b"), reason=reason, code=code)
    return sign(seal_of(["a"], version=version, rejections=(rejection,)), key("first")).blob


def code_in(blob):
    return open_signed(Seal, blob, RUN_ID).message.rejections[0].code


@pytest.mark.parametrize("code", [Code.DUPLICATE, "from_a_later_release"])
def test_version_2_carries_the_code_whatever_the_wording(code):
    assert code_in(signed_with(2, "in other words", code)) == code


def test_version_1_is_written_without_codes_and_read_with_them():
    reason = "it repeats the global update of round 3"
    blob = signed_with(1, reason, Code.DUPLICATE)
    entry = f'{{"hotkey":"{address("b")}","reason":"{reason}","screened_out":false}}'
    assert entry.encode() in blob
    assert code_in(blob) == Code.DUPLICATE


def test_version_1_with_a_code_is_refused_as_its_other_nodes_would():
    blob = signed_with(2, "late", Code.LATE).replace(b'"version":2', b'"version":1')
    with pytest.raises(InvalidError, match="version 1 has no reason codes"):
        code_in(blob)


def test_a_seal_must_have_the_version_of_its_run():
    run = run_of()
    seal = seal_of(["a"], version=2).model_copy(update={"run": run.id})
    with pytest.raises(InvalidError, match="version 2, and its run 1"):
        open_seal(run, sign(seal, key("first")).blob, 1)


def test_a_peers_own_words_cannot_choose_the_code():
    reason = "it announced, but did not serve its contribution: refused: it repeats"
    assert code_of(reason) == Code.NOT_SERVED
