import json
import os
import re
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from node.system.torchrun import SHUTDOWN_SECONDS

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


def services(name):
    return yaml.safe_load((ROOT / f"deploy/compose/{name}.yml").read_text())["services"].values()


@pytest.mark.parametrize("name", ["guest", "miner", "validator", "swarm"])
def test_one_service_builds_each_tag_and_the_tag_names_the_flavour(name):
    [builder] = (each for each in services(name) if "build" in each)
    assert f"swarm-node:{builder['build']['args']['FLAVOUR']}" in builder["image"]
    for each in services(name):
        assert each["image"] == builder["image"]
        assert each["user"] == "1000:1000", "with no capabilities, root cannot become that user"


def test_every_supervisor_waits_for_a_miner_to_save():
    unit = (ROOT / "deploy/systemd/swarm-node@.service").read_text()
    pm2 = (ROOT / "deploy/pm2/ecosystem.config.js").read_text()
    waits = [
        int(re.search(r"TimeoutStopSec=(\d+)", unit)[1]),
        int(re.search(r"kill_timeout: (\d+)", pm2)[1]) / 1000,
        *(
            60 * int(each["stop_grace_period"].removesuffix("m"))
            for name in ("guest", "miner", "validator")
            for each in services(name)
        ),
    ]
    assert min(waits) > SHUTDOWN_SECONDS


@pytest.fixture
def container():
    """A folder that stands for the container's root, which UID 1000 can enter."""
    if os.geteuid():
        pytest.skip("only root can change its user")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        root.chmod(0o755)
        for name in ("state", "workspace", "bin"):
            (root / name).mkdir()
            (root / name).chmod(0o755)
        script = (IMAGE / "as-user.sh").read_text().replace("/opt/swarm-node", folder)
        (root / "node").write_text(script.replace("/workspace", f"{folder}/workspace"))
        (root / "bin/node").write_text('#!/bin/sh\nid -u && mkdir "$1"\n')
        (root / "bin/node").chmod(0o755)
        yield root


def make_folder_in(container, path, **variables):
    variables |= {"PATH": f"{container}/bin:/usr/bin:/bin", "HOME": f"{container}/state"}
    command = ["sh", container / "node", container / path]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_the_node_runs_as_uid_1000_and_can_write_to_volumes_that_were_roots(container):
    for path, variables in (
        ("state/.swarm-node", {}),
        ("workspace/swarm-node", {"RUNPOD_POD_ID": "x"}),
        ("data/home/nodes", {"SWARM_HOME": f"{container}/data/home"}),
    ):
        done = make_folder_in(container, path, **variables)
        assert (done.returncode, done.stdout) == (0, "1000\n"), done.stderr


def test_another_users_folder_stays_theirs(container):
    os.chown(container / "state", 1234, 1234)
    assert make_folder_in(container, "state/.swarm-node").returncode
    assert (container / "state").stat().st_uid == 1234


def test_a_volume_that_cannot_change_hands_is_written_as_root(container):
    (container / "bin/chown").symlink_to("/bin/false")
    done = make_folder_in(container, "workspace/swarm-node", RUNPOD_POD_ID="x")
    assert (done.returncode, done.stdout) == (0, "0\n")
