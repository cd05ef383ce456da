import json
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


@pytest.mark.parametrize(("flavour", "index"), [("cuda", ""), ("cuda12", "cu126"), ("cpu", "cpu")])
def test_each_flavour_takes_torch_from_its_own_index(flavour, index, tmp_path):
    script = (IMAGE / "install.sh").read_text().replace("/opt/swarm-node", str(tmp_path))
    (tmp_path / "bin").mkdir()
    for name in ("python3", "pip"):
        (tmp_path / "bin" / name).write_text('#!/bin/sh\necho "$*"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    calls = subprocess.check_output(
        ["sh", "-c", script, IMAGE / "install.sh", "dependencies", flavour],
        env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"},
        text=True,
    ).splitlines()
    indexes = [call.rpartition("/whl/")[2] for call in calls if "torch==" in call]
    assert "".join(indexes) == index
    assert calls[-1].endswith("requirements.txt")


def test_the_providers_offer_only_hosts_whose_driver_runs_the_image():
    vast, runpod = (
        json.loads((ROOT / "deploy/providers" / name).read_text())
        for name in ("vast.json", "runpod-pod.json")
    )
    assert vast["extra_filters"]["cuda_max_good"]["gte"] >= 13
    assert min(map(float, runpod["allowedCudaVersions"])) >= 13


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


def test_a_guests_templates_are_a_miners_with_one_variable():
    for name, variables in (
        ("vast", "-p 7575:7575 -e SWARM_JOIN=INVITATION"),
        ("runpod", {"SWARM_JOIN": "{{ RUNPOD_SECRET_swarm_join }}"}),
    ):
        miner, guest = (
            json.loads((ROOT / "deploy/providers" / f"{name}{kind}.json").read_text())
            for kind in ("", "-guest")
        )
        assert guest == miner | {"name": "swarm-node guest", "env": variables}
