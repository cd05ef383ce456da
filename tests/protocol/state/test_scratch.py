import torch

from protocol.state.scratch import Scratch


def test_copies_go_to_disk_beyond_the_allowance_until_others_are_dropped(tmp_path):
    scratch = Scratch(tmp_path, allowance=4000)
    first, second, third = scratch.empty(600), scratch.empty(600), scratch.empty(400)
    assert list(map(scratch.is_on_disk, (first, second, third))) == [False, True, False]
    assert second.copy_(torch.arange(600)).sum() == 599 * 300
    view, first = first[:5], None
    assert scratch.is_on_disk(scratch.empty(600))
    del view
    assert not scratch.is_on_disk(scratch.empty(600))
    assert not list(tmp_path.iterdir())


def test_a_copy_that_the_disk_refuses_stays_in_memory(tmp_path, caplog):
    scratch = Scratch(tmp_path / "gone", allowance=0)
    assert not scratch.is_on_disk(scratch.empty(10))
    assert "stays in memory" in caplog.text
