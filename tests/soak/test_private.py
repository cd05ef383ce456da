"""One private run, with each machine in a network namespace, lives through these in their order."""

import json
import re
from contextlib import closing, suppress
from http.client import HTTPConnection
from signal import SIGKILL, SIGTERM

import pytest

from node import api
from node.owner.data.folder import read_manifest
from node.owner.data.prepare import prepare
from tests.rig.forks import inside
from tests.rig.netns import Network, lacking
from tests.rig.private import PrivateRun
from tests.rig.runs import write_small_spec

pytestmark = pytest.mark.soak

MINERS = ("nat", "killed", "late")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if reason := lacking():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("private")
    write_small_spec(folder)
    with Network() as network, PrivateRun(folder) as run:
        for name in ("host", *MINERS, "eve", "gone", "second"):
            machine = network.host_behind_nat() if name == "nat" else network.host()
            run.namespaces[name] = machine.namespace.name
        run.start("host", "host", "--run", folder / "run.yaml", "--bind", "0.0.0.0:7000")
        run.invitations = {name: run.command("host", "invite", name) for name in (*MINERS, "gone")}
        yield run


def join(run, name, role="miner"):
    return run.start(name, "run", "--role", role, "--join", run.invitations[name])


def wait_for_success(run, *names):
    after = run.status("host").get("round") or 0
    run.wait(lambda: all(run.succeeded(name, after) for name in names), f"SUCCESS for {names}")


def test_miners_need_only_their_invitation_even_behind_nat(run):
    for name in ("nat", "killed", "gone"):
        join(run, name)
    wait_for_success(run, "nat", "killed", "gone")

    assert "cannot be reached from outside, so we do without" in run.log("nat")
    assert "from /ip4/10.77.0.3/tcp/7575" in run.log("killed")
    states = {each["name"]: each["state"] for each in run.get("host", "/api/now")["guests"]}
    assert states == {"nat": "joined", "killed": "joined", "gone": "joined", "late": "invited"}


def test_a_stranger_and_a_used_invitation_are_refused(run):
    used = ("--join", run.invitations["nat"])
    for command in (("run", "--role", "miner"), ("download", "--out", run.folder / "stolen")):
        assert "already used" in run.command("eve", *command, *used, code=1)
    assert "already used" in run.command("eve", "dashboard", *used, code=1)
    assert "no login" in run.command("nat", "dashboard", "--http-host", "0.0.0.0", code=1)
    with inside(run.namespaces["eve"]), pytest.raises(ConnectionError):
        connection = HTTPConnection("10.77.0.1", 7000, timeout=10)
        connection.request("GET", "/")
        connection.getresponse()


def test_a_revoked_member_is_stopped_and_is_in_no_later_round(run):
    uid, round = run.status("gone")["uid"], run.status("host")["next_round"]
    run.command("host", "revoke", "gone")

    run.wait(lambda: run.processes["gone"].exit_code is not None, "the revoked miner to stop")
    assert run.processes["gone"].exit_code == 1
    assert "membership of gone was revoked" in run.log("gone").splitlines()[-1]
    for command in (("run", "--role", "miner"), ("verify",), ("explain", "1"), ("dashboard",)):
        assert "was revoked" in run.command("gone", *command, code=1)
    run.wait(lambda: run.succeeded("nat", round), "the next round")
    with inside(run.namespaces["host"]), api.open_run(home=run.folder / "host") as reader:
        assert uid not in [each.uid for each in reader.round(reader.last_round()).verdicts]


def test_one_miner_joins_late_and_one_is_killed_and_resumes(run):
    uid = run.status("killed")["uid"]
    run.processes["killed"].signal(SIGKILL)
    join(run, "late")
    run.wait(lambda: not run.processes["killed"].family(), "the miner's end")
    run.start("killed", "run", "--role", "miner")

    wait_for_success(run, *MINERS)

    assert run.status("killed")["uid"] == uid


def test_miners_train_on_without_a_killed_host_and_go_on_when_it_returns(run):
    run.processes["host"].signal(SIGKILL)
    run.wait(lambda: all("host does not answer" in run.log(name) for name in MINERS), "the loss")
    run.wait(lambda: not run.processes["host"].family(), "the host's end")
    steps = run.status("late")["steps"]
    run.wait(lambda: run.status("late")["steps"] > steps + 40, "more than a round's steps")

    run.start("host", "host")
    run.wait(lambda: run.status("host").get("round"), "the host")

    wait_for_success(run, *MINERS)


def test_an_invited_validator_can_be_made_a_coordinator(run):
    run.invitations["second"] = run.command("host", "invite", "second", "--role", "validator")
    join(run, "second", "validator")
    wait_for_success(run, "second")
    hotkey = run.status("second")["hotkey"]

    said = run.command("host", "amend", "--coordinators", hotkey)

    first = int(re.search(r"from round (\d+)", said)[1])
    run.wait(lambda: all(run.succeeded(name, first - 1) for name in MINERS), "its verdicts")
    assert run.json("nat", "explain", run.status("nat")["uid"])["rounds"][-1]["validator"] == hotkey


def test_the_host_amends_the_data_and_guests_fetch_it(run):
    (run.folder / "more.txt").write_text(" ".join(map(hex, range(40_000))))
    prepare([str(run.folder / "more.txt")], run.folder / "more")
    (shard,) = read_manifest(run.folder / "more").train

    said = run.command("host", "amend", "--data", run.folder / "more")

    first = int(re.search(r"from round (\d+)", said)[1])
    run.wait(lambda: all(run.succeeded(name, first - 1) for name in MINERS), "a round on it")
    fetched = [each.read_bytes() for each in (run.folder / "nat").rglob(shard.file)]
    assert (run.folder / "more" / shard.file).read_bytes() in fetched


def test_every_command_of_an_observer_works_in_a_guests_home(run):
    assert "is verified" in run.command("late", "verify")
    assert "SUCCESS" in run.command("late", "status")
    findings = run.json("nat", "doctor")["findings"]
    assert [each for each in findings if each["level"] in ("fail", "skip")] == []
    assert "only its host" in run.command("late", "amend", "--rounds", "99", code=1)
    members = {each["name"]: each for each in run.json("host", "members")["members"]}
    assert members["gone"]["state"] == "revoked"
    assert all(members[name]["share"] > 0 for name in MINERS)

    def rounds_shown():
        with inside(run.namespaces["late"]), suppress(ConnectionError), closing(page):
            page.request("GET", "/api/rounds")
            answer = page.getresponse()
            return answer.status == 200 and json.loads(answer.read())["rounds"]

    miner, page = run.processes["late"], HTTPConnection("127.0.0.1", 8000, timeout=10)
    run.start("late", "dashboard", "--http-port", 8000)
    run.processes["late"] = miner
    run.wait(rounds_shown, "the dashboard")


def test_all_end_on_one_state_which_any_member_can_download(run):
    run.command("host", "amend", "--rounds", run.sealed("host") + 2)
    names = ("host", "second", *MINERS)
    run.wait(lambda: all(run.status(name)["phase"] == "finished" for name in names), "the end")

    ends = {(status["round"], status["state_digest"]) for status in map(run.status, names)}
    verified = run.json("nat", "verify")
    assert ends == {(verified["round"], verified["state_digest"])}
    run.command("nat", "download", "--revision", "final", "--out", run.folder / "model")
    assert json.loads((run.folder / "model/config.json").read_text())["model_type"] == "llama"

    for name in names:
        run.processes[name].signal(SIGTERM)
    run.wait(lambda: all(run.processes[name].exit_code == 0 for name in names), "clean exits")
    run.command("host", "download", "--out", run.folder / "from-a-stopped-host")
    for name in (*names, "gone"):
        assert "Traceback" not in run.log(name)
        assert not any(line[7:] in run.log(name) for line in run.invitations.values())
