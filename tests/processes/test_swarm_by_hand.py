"""One swarm, started as an operator would, lives through these tests in their order."""

import json
import sys
from signal import SIGKILL, SIGSTOP, SIGTERM

import pytest
from safetensors import safe_open

from protocol.spec import LATEST_VERSION
from tests.rig.faults import Fault, play
from tests.rig.forks import run_program
from tests.rig.runs import Plan
from tests.rig.swarm import Swarm

pytestmark = [
    pytest.mark.swarm,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs Linux"),
]


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("swarm"), Plan()) as swarm:
        miners = [swarm.add("a"), swarm.add("b"), swarm.add("closed", "miner", "--no-inbound")]
        swarm.start(*miners)
        swarm.wait(lambda: all("waiting for a devnet" in each.log for each in miners), "the miners")
        swarm.start_devnet()
        swarm.start(swarm.add("first", "validator"), swarm.add("second", "validator"))
        yield swarm


def status_of(swarm, name):
    done = run_program("status", "--json", "--wallet-hotkey", name, "--home", swarm.home)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_miners_that_were_started_first_join_and_all_succeed(swarm):
    outcome = play(swarm)

    assert swarm.run.spec.version == LATEST_VERSION
    assert outcome.sealer == "first"
    assert outcome.statuses == dict.fromkeys(swarm.nodes, "SUCCESS")
    status = status_of(swarm, "a")
    assert status["uid"] == outcome.verdicts["a"].uid
    assert status["round"] == outcome.round.number
    assert status["state_digest"] == outcome.seal.state_digest
    assert status["repo"] and status["url"].startswith("http://127.0.0.1:")
    reducers = {name for name, verdict in outcome.verdicts.items() if verdict.reduced}
    assert reducers == {"a", "b"}
    assert outcome.verdicts["closed"].merged


def test_a_killed_miner_alone_is_blamed_and_resumes(swarm):
    uid = swarm["a"].status()["uid"]

    outcome = play(swarm, Fault("a", "seal", SIGKILL))

    assert outcome.statuses == dict.fromkeys(swarm.nodes, "SUCCESS") | {"a": "NOT_ALIVE"}
    assert outcome.seal.outer_steps >= 1
    status = swarm["a"].status()
    assert status["uid"] == uid
    assert status["state_digest"] == swarm.seals[status["round"]].message.state_digest


def test_a_frozen_miner_alone_is_blamed_and_catches_up(swarm):
    outcome = play(swarm, Fault("b", "contribute", SIGSTOP))

    assert outcome.statuses == dict.fromkeys(swarm.nodes, "SUCCESS") | {"b": "NOT_ALIVE"}
    assert swarm["b"].status()["round"] >= outcome.round.number


def test_the_second_coordinator_takes_over_from_a_killed_one(swarm):
    outcome = play(swarm, Fault("first", "anchoring", SIGKILL))

    assert outcome.sealer == "second"
    assert outcome.seal.members == {miner.hotkey for miner in swarm.having("miner")}


def test_the_first_coordinator_returns_and_every_miner_is_paid(swarm):
    outcome = play(swarm)

    assert outcome.sealer == "first"
    assert outcome.all_succeeded
    first, miners = outcome.verdicts["first"].uid, swarm.having("miner")
    uids = {outcome.verdicts[miner.name].uid for miner in miners}
    swarm.wait(lambda: set(swarm.outside.ledger().weights().get(first, ())) == uids, "weights")


def test_a_second_node_on_the_same_hotkey_is_refused(swarm):
    swarm.recover()
    log = swarm.folder / "twin.txt"
    orders = str(swarm.folder / "twin.order")

    twin = swarm.forks.start("node", swarm["a"].arguments, log, orders=orders)
    swarm.wait(lambda: twin.exit_code is not None, "the second node to end")

    assert twin.exit_code == 1
    assert f"hotkey {swarm['a'].hotkey} already runs" in log.read_text()
    assert "Traceback" not in log.read_text()
    assert swarm["a"].status()


def test_another_process_rebuilds_the_batches_that_a_miner_published(swarm):
    swarm.recover()

    def published():
        config = json.loads(swarm.outside.file(swarm["b"].repo, "config.json") or "{}")
        return config if config.get("inner_step") else None

    config = swarm.wait(published, "a config with steps in it")
    source, out = swarm.folder / "config.json", swarm.folder / "batches.safetensors"
    source.write_text(json.dumps(config))

    done = run_program("pages", source, "--out", out, "--home", swarm.home)

    assert done.returncode == 0, done.stderr
    assert f"Rebuilt {config['inner_step']} batches" in done.stdout
    with safe_open(out, "np") as batches:
        shapes = [batches.get_tensor(str(block)).shape for block in config["block_list"]]
    assert shapes == [(count, 2, 17) for count in config["page_counts"]]


def test_sigterm_ends_everything_within_ten_seconds(swarm):
    swarm.recover()
    everyone = [swarm.devnet, *swarm.nodes.values()]
    assert all("p2pd" in [p.name() for p in n.process.family()] for n in swarm.nodes.values())

    for node in everyone:
        node.may_end = True
        node.process.signal(SIGTERM)
    swarm.wait(lambda: not any(each.family() for each in swarm.forks.started), "the end", 10)

    swarm.wait(lambda: all(node.process.exit_code is not None for node in everyone), "exit codes")
    assert [node.process.exit_code for node in everyone] == [0] * len(everyone)
    assert not [node.name for node in everyone if "Traceback" in node.log]
