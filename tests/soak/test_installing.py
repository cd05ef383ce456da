"""What a user installs runs the demo, far from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.soak

CHECKOUT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--quiet")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    # From a clone, since a stale build/ in the checkout could supply what the package lacks.
    run("git", "clone", "--quiet", CHECKOUT, "source", cwd=folder)
    run(*PIP, "wheel", "--no-deps", "./source", cwd=folder)
    return next(folder.glob("*.whl"))


def git(folder):
    return f"git+file://{CHECKOUT}"


@pytest.mark.parametrize("source", [wheel, git])
def test_the_last_commit_installs_and_runs_the_demo(source, tmp_path):
    scratch = tmp_path / "venv"
    venv.create(scratch)
    python = scratch / "bin" / "python"
    run(*PIP, "--python", python, "install", "--no-deps", source(tmp_path), cwd=tmp_path)
    # Lends our dependencies. The .pth files among them, and so the checkout, stay out of sight.
    (packages,) = scratch.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    found = run(python, "-c", "import node; print(node.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(scratch)
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=CHECKOUT).splitlines()
    ours = [name for name in tracked if name.startswith(("node/", "validator/", "protocol/"))]
    assert [name for name in ours if not (packages / name).exists()] == []

    demo = ("demo", "--rounds", "1", "--miners", "1", "--home", "home")
    run(scratch / "bin" / "node", *demo, cwd=tmp_path)
    (round,) = json.loads((tmp_path / "home" / "summary.json").read_text())["rounds"]
    assert [peer["status"] for peer in round["peers"].values()] == ["SUCCESS", "SUCCESS"]
