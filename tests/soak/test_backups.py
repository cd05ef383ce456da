"""A private run of real processes is backed up and restored, as docs/private-runs.md says."""

import re
import shutil
import subprocess
from signal import SIGKILL, SIGTERM

import pytest

from tests.protocol.clients.p2p.peers import free_port
from tests.rig.private import PrivateRun
from tests.rig.runs import write_small_spec

pytestmark = pytest.mark.soak


def stop(run, name, signal=SIGTERM):
    run.processes[name].signal(signal)
    run.wait(lambda: not run.processes[name].family(), f"the end of {name}")


def states(run, name):
    return dict(re.findall(r"round (\d+) applied.*state (\w+)", run.log(name)))


def test_a_restored_host_goes_on_with_members_that_hold_later_seals(tmp_path):
    write_small_spec(tmp_path, rounds=40, incentives={"audits": 0, "check_rows": 0})
    with PrivateRun(tmp_path) as run:
        address = f"127.0.0.1:{free_port()}"
        run.start("host", "host", "--run", tmp_path / "run.yaml", "--bind", address)
        invited = {
            name: run.command("host", "invite", name) for name in ("ada", "bob", "eve", "cy")
        }
        for name in ("ada", "bob"):
            run.start(name, "run", "--role", "miner", "--join", invited[name])
        run.wait(lambda: run.succeeded("ada") and run.succeeded("bob"), "a first round")
        run.command("eve", "download", "--join", invited["eve"], "--out", tmp_path / "first")

        stop(run, "host")
        subprocess.run(
            ["tar", "-C", tmp_path / "host", "-cf", tmp_path / "b.tar", "host"], check=True
        )
        saved = max(map(int, states(run, "host")))
        run.start("host", "host")
        run.command("host", "revoke", "eve")
        run.wait(
            lambda: run.succeeded("ada", saved + 2) and run.succeeded("bob", saved + 2), "more"
        )
        run.command("cy", "download", "--join", invited["cy"], "--out", tmp_path / "second")
        stop(run, "bob", SIGKILL)
        stop(run, "host", SIGKILL)
        lost = max(map(int, states(run, "ada")))

        shutil.rmtree(tmp_path / "host")
        (tmp_path / "host").mkdir()
        subprocess.run(["tar", "-C", tmp_path / "host", "-xf", tmp_path / "b.tar"], check=True)
        assert "node restore" in run.command("host", "host", code=1)
        assert "ada, bob, eve" in run.command("host", "restore", code=1)
        said = run.command("host", "restore", "--keep", "ada,bob")
        first = int(re.search(r"goes on with round (\d+)", said)[1])
        assert first > lost
        run.start("host", "host")
        run.start("bob", "run", "--role", "miner")

        run.wait(lambda: run.succeeded("ada", first) and run.succeeded("bob", first), "the return")
        for name, invitation in (("eve", "eve"), ("thief", "cy")):
            out = ("--out", tmp_path / "stolen", "--join", invited[invitation])
            assert "was revoked" in run.command(name, "download", *out, code=1)
        last = str(run.succeeded("bob", first))
        run.wait(lambda: all(last in states(run, name) for name in ("host", "ada")), "one round")
        assert len({states(run, name)[last] for name in ("host", "ada", "bob")}) == 1
        assert not any("Traceback" in run.log(name) for name in ("host", "ada", "bob"))
