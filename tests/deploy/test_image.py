import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
IMAGE = ROOT / "deploy" / "image"


def pins(path):
    lines = (line for line in path.read_text().splitlines() if "==" in line)
    return {canonicalize_name(line.split("==")[0]): line.split("==")[1] for line in lines}


def test_the_image_pins_every_dependency_at_the_version_that_we_test():
    image = pins(IMAGE / "requirements.txt")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(Requirement, project["dependencies"]):
        assert image[canonicalize_name(wanted.name)] in wanted.specifier
    for name, version in pins(ROOT / "constraints.txt").items():
        assert image.get(name, version) == version, name


@pytest.mark.parametrize(
    ("arguments", "variables", "started"),
    [
        ("", {}, "miner: run"),
        ("--repo a/b", {}, "miner: run --repo a/b"),
        ("", {"SWARM_ROLE": "validator"}, "validator: run"),
        ("--config a.yaml", {}, ": run --config a.yaml"),
        ("", {"SWARM_CONFIG": "a.yaml"}, ": run"),
        ("doctor --json", {}, "miner: doctor --json"),
        ("--version", {}, "miner: --version"),
    ],
)
def test_the_entrypoint_runs_a_miner_unless_told_otherwise(arguments, variables, started, tmp_path):
    (tmp_path / "swarm-node").write_text('#!/bin/sh\necho "$SWARM_ROLE: $*"\n')
    (tmp_path / "swarm-node").chmod(0o755)
    output = subprocess.check_output(
        [IMAGE / "entrypoint.sh", *arguments.split()],
        cwd=tmp_path,
        env={"PATH": str(tmp_path), **variables},
        text=True,
    )
    assert output.strip() == started
