"""A home, a run spec and a data folder that the release wrote open whole, and the run goes on
after `node upgrade`.

One swarm lives through these tests in their order.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.release import surface
from tests.rig.faults import play
from tests.rig.runs import Plan
from tests.rig.swarm import Swarm

pytestmark = [
    pytest.mark.swarm,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs Linux"),
]

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_bytes())
LAST = RELEASED["last"]
GONE = {
    f".rounds[].audit.{key}" for key in ["rows", "gain", "extra_gain", "fit", "error", "expected"]
}
"""The figures of the audits that replays have replaced."""


def unpack(folder):
    shutil.unpack_archive(Path(__file__).with_name("files.tar.xz"), folder)
    for path in (folder / "home/devnet/state.json", *folder.glob("home/devnet/specs/*")):
        path.write_text(path.read_text().replace("FOLDER", str(folder)))


def stored(swarm, node, name):
    return json.loads((swarm.state_of(swarm[node]) / name).read_bytes())


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    unpack(folder)
    with Swarm(folder, Plan()) as swarm:
        yield swarm


@pytest.mark.parametrize("command", [["devnet"], ["run", "--role", "miner"], ["verify"]])
def test_what_would_play_or_check_the_old_run_names_the_upgrade(swarm, command):
    code, output = surface.run_node(swarm, *command, "--home", swarm.home)

    assert code == 1 and "`node upgrade`" in output


def test_the_upgrade_needs_no_flag_and_the_devnet_starts_as_it_did(swarm):
    code, output = surface.run_node(swarm, "upgrade", "--home", swarm.home)
    assert code == 0 and f"weights of round {LAST['round']}" in output and "kron" in output

    surface.start_devnet(swarm)


def test_the_last_round_verifies(swarm):
    result = surface.printed_json(swarm, "verify", "--home", swarm.home)

    assert swarm.run.spec.upgraded_from == LAST["run"]
    assert {check["outcome"] for check in result["checks"]} == {"same"}
    assert (result["round"], result["state_digest"]) == (LAST["round"], LAST["state_digest"])


def test_the_nodes_resume_with_all_their_state_and_seal_further_rounds(swarm):
    before = [json.loads(path.read_bytes()) for path in swarm.home.glob("nodes/*/*/history.json")]

    surface.start_nodes(swarm)
    outcome = play(swarm)

    assert outcome.all_succeeded
    assert outcome.round.number > LAST["round"]
    assert swarm.run.genesis.message.state_digest == LAST["state_digest"]
    assert {name: verdict.uid for name, verdict in outcome.verdicts.items()} == LAST["uids"]
    assert not list(swarm.home.rglob("*.corrupt"))
    for name, node in swarm.nodes.items():
        assert "corrupt" not in node.log
        assert "downloading the checkpoint" not in node.log
        assert f"at round {LAST['round']}, state {LAST['state_digest'][:12]}" in node.log
        assert stored(swarm, name, "journal.json")["entries"][0]["round"] == 1
    assert not list(swarm.home.glob("nodes/*/*/*miner.safetensors*"))
    [history] = before
    assert len(history["miners"]) == 2
    accounts = stored(swarm, "v", "history.json")["miners"]
    for hotkey, record in history["miners"].items():
        assert accounts[hotkey]["unvested"] > 2 * record["entries"][-1]["tokens"]
        assert accounts[hotkey]["vested"] > 0


def test_no_route_metric_or_key_is_removed_from_the_http_api(swarm):
    def missing():
        found = surface.http_facts(swarm["a"].status()["url"], LAST["round"], LAST["uids"]["a"])
        return set(RELEASED["http"]) - set(found)

    with suppress(AssertionError):  # the dashboard reads its rounds once it is first asked
        swarm.wait(lambda: not missing(), "the dashboard", 30)
    assert missing() == set()


@pytest.mark.parametrize("name", surface.json_commands(Path(), 0, 0))
def test_no_key_is_removed_from_a_commands_json(swarm, name):
    arguments = surface.json_commands(swarm.folder, LAST["round"], LAST["uids"]["a"])[name]

    printed = surface.printed_json(swarm, *arguments)

    assert set(RELEASED[name]) - GONE - set(surface.key_facts(printed, "")) == set()


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["status"], 0), (["status", "--wallet-hotkey", "nobody"], 1), (["status", "--no-such"], 2)],
)
def test_exit_codes_keep_their_meaning(swarm, arguments, code):
    assert surface.run_node(swarm, *arguments, "--home", swarm.home)[0] == code
