"""Specs that were written for earlier releases, as their owners still have them."""

from dataclasses import replace

import pytest
import yaml

from node.owner.launching.launch import check_replayable, with_linear_rule
from node.owner.spec_file import load_spec, validate_spec
from protocol.base.errors import OperatorError
from protocol.update.config import OWN_LOOP, PLAIN_MEAN, UpdateConfig
from protocol.upgrade.spec import is_same_run, upgrade_spec

BASE = {"name": "old", "model": {"model_type": "llama"}}
CUSTOM = {
    "model": {"model_type": "custom"},
    "start_from": "./weights",
    "incentives": {"audits": 0, "check_rows": 0},
    "publish": {"eval_pages": 0},
}
SPARSE = {
    **{"codec": "sparse", "bits": 1, "k": 160, "feedback_decay": 1.0, "outer_momentum": 0.0},
    **{"mean": "roster", "unsent": "weights", "result_norm": 0.7, "orthogonalise": True},
}
DENSE = {"codec": "dense", "bits": 2, "result_bits": 4, "outer_rate": 1.0, "outer_momentum": 0.6}


def read(**keys):
    return validate_spec(BASE | keys, "run.yaml")


@pytest.mark.parametrize("version", [{}, {"version": 1}, {"version": 2}, {"version": "2"}])
@pytest.mark.parametrize("update", [SPARSE, DENSE, {"codec": "sparse"}])
def test_settings_for_one_sync_a_round_give_way_to_todays(version, update):
    spec = read(**version, update=update | {"parts": 4})
    assert (spec.version, spec.update) == (3, UpdateConfig(parts=4))


def test_what_an_owner_chose_for_its_links_or_for_plain_averaging_stays():
    update = {"bits": 8, "result_bits": 4, "outer_momentum": 0.0}
    assert read(version=2, update=update).update == UpdateConfig(**update)


def test_every_key_that_is_gone_is_named_in_one_line(caplog):
    incentives = {"audit_rows": 2, "receipt_rows": 0, "receipt_cosine": 0.4, "audits": 3}
    incentives |= {"false_receipt_cost": 2, "doubt_limit": 5}
    spec = read(version=2, update=SPARSE, incentives=incentives, publish={"keep_contributions": 0})
    (line,) = caplog.messages
    named = {*SPARSE, *incentives, "keep_contributions", "version 2"} - {"audits"}
    assert "\n" not in line and all(key in line for key in named)
    assert spec.incentives.audits == 3


def test_a_current_spec_is_left_alone_and_nothing_is_said(caplog):
    for version in ({}, {"version": 3}):
        assert read(**version, update={"outer_momentum": 0.6}).update.outer_momentum == 0.6
    assert not caplog.messages


def test_a_key_that_is_gone_does_not_undo_a_current_specs_tuning():
    assert read(version=3, update={"k": 8, "outer_momentum": 0.6}).update.outer_momentum == 0.6


def test_muon_by_default_becomes_the_linear_rule_at_its_rate():
    spec = read(version=1, inner={"learning_rate": 0.003, "muon_momentum": 0.6})
    assert spec.is_replayed and spec.inner.learning_rate == 0.003


def test_muon_by_name_stays_with_a_momentum_that_needs_no_error_buffer():
    inner = {"optimizer": "muon", "muon_momentum": 0.6}
    assert read(update=SPARSE, inner=inner).inner == replace(read().inner, optimizer="muon")


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("update", [SPARSE, DENSE])
def test_the_bits_and_the_outer_step_follow_the_optimizer(optimizer, update):
    spec = read(version=2, update=update | {"parts": 4}, inner={"optimizer": optimizer})
    assert spec.update == replace(OWN_LOOP, parts=4)
    assert with_linear_rule(spec).update == UpdateConfig(parts=4)


@pytest.mark.parametrize(
    ("update", "preset"), [({}, OWN_LOOP), ({"outer_momentum": 0}, PLAIN_MEAN)]
)
def test_an_own_loop_gets_the_settings_that_write_spec_gives_today(update, preset):
    assert read(version=2, **CUSTOM, update=update).update == preset


def test_the_callers_document_is_not_changed():
    document = BASE | {"version": 1, "update": dict(SPARSE)}
    upgrade_spec(document)
    assert document == BASE | {"version": 1, "update": SPARSE}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"version": 2, "update": "sparse"}, "update is"),
        ({"version": 2, "update": {"bits": [1], "result_bits": 4}}, "update.bits"),
        ({"version": 1, "update": {"codecs": "sparse"}}, "unknown key update.codecs"),
        ({"version": 4}, "version is 4"),
        ({"version": True}, "version is true"),
    ],
)
def test_a_mistake_in_an_old_spec_is_still_explained(tmp_path, keys, words):
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(BASE | keys))
    with pytest.raises(OperatorError, match=words):
        load_spec(path)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_subnet_takes_an_optimizer_that_cannot_be_replayed_only_on_trust(optimizer):
    with pytest.raises(OperatorError, match=f"cannot replay {optimizer}.*`optimizer: kron`"):
        check_replayable(read(inner={"optimizer": optimizer}))
    check_replayable(read(inner={"optimizer": optimizer}, incentives={"audits": 0}))


def test_an_owners_file_is_told_from_another_runs():
    launched = read(version=2, update=SPARSE, inner={"optimizer": "muon"}, blocks_per_round=600)
    assert is_same_run(read(), launched)
    assert not is_same_run(read(seed=1), launched)
    assert not is_same_run(read(model={"model_type": "llama", "hidden_size": 8}), launched)
