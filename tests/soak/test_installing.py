"""What a user installs runs the demo, far from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest

from tests.rig.netns import Network, lacking

pytestmark = pytest.mark.soak

CHECKOUT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--quiet")


ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    # From a clone, since a stale build/ in the checkout could supply what the package lacks.
    run("git", "clone", "--quiet", CHECKOUT, "source", cwd=folder)
    run(*PIP, "wheel", "--no-deps", "./source", cwd=folder)
    return next(folder.glob("*.whl"))


def git(folder):
    return f"git+file://{CHECKOUT}"


def install(source, tmp_path):
    scratch = tmp_path / "venv"
    venv.create(scratch)
    python = scratch / "bin" / "python"
    run(*PIP, "--python", python, "install", "--no-deps", source(tmp_path), cwd=tmp_path)
    # Lends our dependencies. The .pth files among them, and so the checkout, stay out of sight.
    (packages,) = scratch.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return scratch, packages


@pytest.mark.parametrize("source", [wheel, git])
def test_the_last_commit_installs_and_runs_the_demo(source, tmp_path):
    scratch, packages = install(source, tmp_path)
    python = scratch / "bin" / "python"

    found = run(python, "-c", "import node; print(node.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(scratch)
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=CHECKOUT).splitlines()
    ours = [name for name in tracked if name.startswith(("node/", "validator/", "protocol/"))]
    assert [name for name in ours if not (packages / name).exists()] == []

    demo = ("demo", "--rounds", "1", "--miners", "1", "--home", "home")
    run(scratch / "bin" / "node", *demo, cwd=tmp_path)
    (round,) = json.loads((tmp_path / "home" / "summary.json").read_text())["rounds"]
    assert [peer["status"] for peer in round["peers"].values()] == ["SUCCESS", "SUCCESS"]


def test_a_second_machine_goes_from_its_invitation_to_success_with_one_command(tmp_path):
    if reason := lacking():
        pytest.skip(reason)
    node, log = install(wheel, tmp_path)[0] / "bin" / "node", tmp_path / "guest.log"

    def start(machine, home, *arguments):
        with (tmp_path / f"{home}.log").open("w") as output:
            command = [*machine.prefix, node, *arguments, "--home", home]
            return subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stderr=output)

    run(node, "init", "demo", cwd=tmp_path)
    with Network() as network:
        first, second = network.host(), network.host_behind_nat()
        host = start(first, "host", "host", "--run", "run.yaml", "--bind", "0.0.0.0:7000")
        (invitation,) = run(node, "invite", "ada", "--home", "host", cwd=tmp_path).splitlines()
        guest = start(second, "guest", "run", "--role", "miner", "--join", invitation)

        deadline = time.monotonic() + 240
        while "SUCCESS" not in log.read_text():
            is_going = host.poll() is None and guest.poll() is None and time.monotonic() < deadline
            assert is_going, (tmp_path / "host.log").read_text() + log.read_text()
            time.sleep(0.2)
        for process in (guest, host):
            process.terminate()
            assert process.wait() == 0
