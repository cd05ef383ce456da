import pytest

from node.tools.card_receipts import check_receipts
from protocol.training import receipts
from protocol.training.config import LocalConfig
from tests.validator.miniature import TINY
from tests.validator.records import spec_with

SPEC, CPU = spec_with(version=2, model=TINY), LocalConfig(device="cpu")


def test_a_sound_card_passes():
    finding = check_receipts(SPEC, CPU)
    assert (finding.level, finding.text[-4:]) == ("ok", "1.00")


@pytest.mark.parametrize(("rows", "step"), [(1, 0), (0, 1)])
def test_a_card_that_computes_other_bits_fails_with_a_cure(monkeypatch, rows, step):
    pack = receipts.pack
    monkeypatch.setattr(receipts, "pack", lambda a, b: pack(a.roll(rows, -1), b.roll(step, -1)))
    finding = check_receipts(SPEC, CPU)
    assert finding.level == "fail"
    assert "another card" in finding.text
