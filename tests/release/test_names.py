"""The release's commands, flags, variables, exit codes and Python names are all still here."""

import json
from pathlib import Path

import pytest

from tests.release import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_bytes())


@pytest.mark.parametrize(
    ("kind", "facts"),
    [
        ("commands", surface.command_facts),
        ("reference", surface.reference_facts),
        ("python", surface.python_facts),
    ],
)
def test_nothing_is_removed(kind, facts):
    assert set(RELEASED[kind]) - set(facts()) == set()
