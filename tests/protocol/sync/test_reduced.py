from protocol.sync.reduced import ReducedPlans

OLD, NEW = "a" * 64, "b" * 64


def test_a_restart_signs_for_an_open_sync_only_if_it_had_not(tmp_path):
    assert ReducedPlans(tmp_path / "notes").note(OLD, is_inherited=True)
    again = ReducedPlans(tmp_path / "notes")
    again.has_run_before = True
    assert not again.note(OLD, is_inherited=True)
    assert again.note(NEW, is_inherited=True)


def test_one_that_has_lost_its_notes_signs_only_for_later_syncs(tmp_path):
    notes = ReducedPlans(tmp_path / "notes")
    notes.has_run_before = True
    assert not notes.note(OLD, is_inherited=True)
    assert notes.note(NEW, is_inherited=False)
