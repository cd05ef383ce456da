"""The release's commands, flags, variables, exit codes and Python names are all still here, except
what went with the round of one sync."""

import json
from pathlib import Path

import pytest

from tests.release import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_bytes())
GONE = (
    "protocol.update.config.PRESETS['sparse",
    "protocol.update.config.UpdateConfig(codec",
    "protocol.update.config.UpdateConfig.max_",
    "protocol.update.config.UpdateConfig.result_bytes(self, parameters, members)",
    "protocol.update.feedback.",
    "validator.admission.assign_reducers",
    "validator.admission.check_manifest(run, rule,",
)


@pytest.mark.parametrize(
    ("kind", "facts"),
    [
        ("commands", surface.command_facts),
        ("reference", surface.reference_facts),
        ("python", surface.python_facts),
    ],
)
def test_nothing_is_removed(kind, facts):
    assert {fact for fact in RELEASED[kind] if not fact.startswith(GONE)} - set(facts()) == set()
