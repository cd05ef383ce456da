"""The installed program, as a shell starts it."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from node.cli.nodejs import is_for_nodejs

BIN = Path(sys.executable).parent
ECOSYSTEM = Path(__file__).parents[3] / "deploy" / "pm2" / "ecosystem.config.js"


def shell(*command, path=(), **variables):
    environment = {"PATH": os.pathsep.join(map(str, [BIN, *path])), "SWARM_CONFIG": "none"}
    environment["SWARM_PROGRESS"] = "none"
    return subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, timeout=60
    )


def program_in(folder, body):
    folder.mkdir()
    (folder / "node").write_text(f"#!/bin/sh\n{body}\n")
    (folder / "node").chmod(0o755)
    return folder


def test_help_imports_nothing_heavy():
    done = shell("node", "run", "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--role" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "bittensor", "aiohttp", "huggingface_hub", "rich"}


def test_flags_complete_under_the_long_name():
    words = {"COMP_WORDS": "swarm-node doctor --wallet-h", "COMP_CWORD": "2"}
    done = shell("swarm-node", _SWARM_NODE_COMPLETE="complete_bash", **words)
    assert done.stdout.split() == ["--wallet-hotkey"]


@pytest.mark.parametrize(
    ("line", "is_theirs"),
    [
        *((line, True) for line in ("app.js", "-e 1", "--max-old-space-size=9 a", "tool", "pkg")),
        *((line, False) for line in ("", "rnu", "--version", "--role miner", "run.yaml", ".")),
        ("inspect app.js", False),
    ],
)
def test_only_what_is_plainly_for_nodejs_is_handed_on(line, is_theirs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tool").write_text("#!/usr/bin/env node\n")
    Path("run.yaml").write_text("name: node\n")
    Path("pkg").mkdir()
    Path("pkg/package.json").touch()
    assert is_for_nodejs(line.split(), ["run", "inspect"]) is is_theirs


def test_nodejs_gets_the_arguments_past_a_shim_that_leads_back_to_us(tmp_path):
    shim = program_in(tmp_path / "shims", f'exec {BIN}/node "$@"')
    nodejs = program_in(tmp_path / "nodejs", 'echo "$2"; exit 7')
    done = shell("node", "app.js", "two words", path=[shim, nodejs])
    assert (done.returncode, done.stdout) == (7, "two words\n")


def test_a_mistyped_command_gets_our_own_error(tmp_path):
    done = shell("node", "doctr", path=[program_in(tmp_path / "nodejs", "exit 7")])
    assert done.returncode == 2
    assert "doctor" in done.stderr


def test_without_nodejs_a_script_gets_an_explanation():
    done = shell("node", "app.js")
    assert done.returncode == 1
    assert "install Node.js" in done.stderr


@pytest.mark.skipif(not shutil.which("pm2"), reason="needs pm2")
def test_real_pm2_starts_our_file_while_we_shadow_nodejs(tmp_path):
    """With no run named the node refuses at once, which shows that pm2 started it."""

    def pm2(*arguments):
        homes = {"PM2_HOME": str(tmp_path / "pm2"), "HOME": str(tmp_path)}
        done = shell("pm2", *arguments, path=os.get_exec_path(), **homes, **offline)
        assert done.returncode == 0, done.stderr
        return done.stdout

    offline = {"PM2_DISABLE_VERSION_CHECK": "true", "PM2_DISCRETE_MODE": "true"}
    try:
        pm2("start", shutil.copy(ECOSYSTEM, tmp_path))
        (app,) = json.loads(pm2("jlist"))
        log, deadline = Path(app["pm2_env"]["pm_err_log_path"]), time.monotonic() + 30
        while "no run is named" not in log.read_text():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
    finally:
        pm2("kill")
