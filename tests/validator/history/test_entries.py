import pytest
from pydantic import ValidationError

from protocol.messages import Audit
from tests.validator.records import absent, audit, key, merged, played, spec_with, verdict
from validator.history import HISTORY_PERIODS, History
from validator.history.standing import DOUBT_LIMIT, barred_for, doubt, grade_audits, support


def test_it_survives_a_restart_as_json():
    history = played([merged(0), merged(1, reduced=True)], [audit(0)], rounds=3)
    assert History.model_validate_json(history.model_dump_json()) == history


def test_another_version_is_refused():
    with pytest.raises(ValidationError):
        History.model_validate_json('{"version": 2}')


def test_a_round_counts_once():
    history = played([merged(0)], rounds=2)
    assert history.after(2, [merged(0, 5000)], []) is history
    assert history.after(1, [merged(0, 5000)], []) is history


def test_it_is_bounded_and_forgets_who_left():
    history = played([merged(0), merged(1), merged(2)], [audit(0)])
    history = played([merged(0), absent(1)], rounds=2 * HISTORY_PERIODS, start=history)
    assert list(history.miners) == [key(0)]
    assert len(history.miners[key(0)].entries) == HISTORY_PERIODS


def test_a_new_registration_inherits_nothing():
    history = played([merged(0)], [audit(0, passed=False)])
    assert not played([verdict(0, registered_at=9)], start=history).miners


def expected_fit(history, hotkey, tokens):
    measured = Audit(hotkey=hotkey, passed=True, reason="", rows=32, fit=0.7, error=0.08)
    return grade_audits(history, [measured], {hotkey: tokens})[0].expected


def test_the_expected_fit_comes_from_two_or_more_others():
    roster = [merged(uid) for uid in range(3)]
    assert expected_fit(played(roster, [audit(0), audit(1)]), key(0), 1000) == 0
    assert 0.6 < expected_fit(played(roster, [audit(1), audit(2)]), key(0), 1000) < 0.7


def test_a_third_of_the_miners_cannot_move_the_expected_fit():
    roster = [merged(uid) for uid in range(10)]

    def expected(third):
        audits = [audit(uid, third if uid < 4 else 0.7) for uid in range(1, 10)]
        return expected_fit(played(roster, audits), key(0), 1000)

    assert expected(-1) == expected(1) == expected(0.7)


def test_a_larger_claim_is_expected_to_fit_less_and_a_smaller_no_better():
    history = played([merged(1), merged(2)], [audit(1), audit(2)], rounds=2)
    small, usual, large = (expected_fit(history, key(0), tokens) for tokens in (250, 1000, 4000))
    assert small == usual > large > usual / 2


def test_a_fast_miner_is_expected_to_show_little_from_fresh_weights():
    history = played([merged(1), merged(2)], [audit(1, 0.3), audit(2, 0.3)])
    assert expected_fit(history, key(0), 2000) < expected_fit(history, key(0), 1000) / 3


def test_a_miner_that_slowed_down_sharply_is_expected_to_show_little():
    history = played([merged(uid) for uid in range(3)], [audit(1), audit(2)])
    assert expected_fit(history, key(0), 10) < expected_fit(history, key(0), 1000) / 5


def test_fits_that_are_lost_in_noise_set_no_expectation():
    history = played([merged(uid) for uid in range(3)], [audit(u, 0.2, error=0.5) for u in (1, 2)])
    assert expected_fit(history, key(0), 1000) == 0


def test_faint_audits_add_up_and_good_ones_clear_the_doubt():
    faint = [audit(0, fit=0, expected=0.2)]
    once = played([merged(0)], faint)
    often = played([merged(0)], faint, rounds=5)
    cleared = played([merged(0)], [audit(0)], start=often)
    assert 0 < doubt(once.miners[key(0)]) < DOUBT_LIMIT < doubt(often.miners[key(0)])
    assert doubt(cleared.miners[key(0)]) == 0


def test_an_audit_that_could_show_nothing_does_not_dilute_the_others():
    before = played([merged(0)], [audit(0, fit=0.35)])
    after = played([merged(0)], [audit(0, fit=0.9, expected=0)], rounds=5, start=before)
    assert support(after.miners[key(0)]) == support(before.miners[key(0)])
    assert support(after.miners[key(0)]).share == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("version", "blocks", "rounds"),
    [(2, 500, [4, 8, 16]), (2, 25, [16, 32, 64]), (1, 25, [4, 8, 16])],
)
def test_each_failed_audit_bars_for_longer_and_short_rounds_for_more_of_them(
    version, blocks, rounds
):
    spec = spec_with(version=version).model_copy(update={"blocks_per_round": blocks})
    history, lengths = History().for_run(spec), []
    for _ in range(3):
        history = played([merged(0)], [audit(0, passed=False)], start=history)
        lengths.append(0)
        while barred_for(history, history.miners[key(0)]):
            history = played([absent(0)], start=history)
            lengths[-1] += 1
    assert lengths == rounds
