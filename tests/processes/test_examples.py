"""The examples and the API, against a real host."""

import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM

from examples import plain_loop
from node import api
from node.api.background import Background
from node.host.hosting import HostSettings, host
from node.host.members import invite
from node.host.start import open_premises
from node.system.home import Home
from node.system.settings import NodeSettings, RoleName
from protocol.training.model.causal_lm import parse_config
from tests.protocol.clients.p2p.peers import free_port
from tests.rig.private import PrivateRun
from tests.rig.runs import INNER, MODEL

pytestmark = [
    pytest.mark.swarm,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs Linux"),
]


@contextmanager
def host_in_this_process(folder, spec):
    """It needs no second import of torch, and may have shorter rounds than the command allows."""
    home = Home.open(folder)
    with open_premises(home, ("127.0.0.1", free_port()), None) as premises:
        settings = HostSettings(spec, round_seconds=6)
        running = Background(host(premises, settings, NodeSettings(RoleName.VALIDATOR, folder)))
        try:
            yield lambda name: invite(home, name, RoleName.MINER, 1).encode()
        finally:
            running.stop()
            running.outcome.result()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def test_a_plain_loop_joins_a_private_run_and_ends_on_its_weights(tmp_path, monkeypatch):
    first, model = plain_loop.build_model(), plain_loop.build_model()
    spec = api.write_spec(first, tmp_path / "run.yaml", rounds=1)
    with host_in_this_process(tmp_path / "host", spec) as invitation_for:
        monkeypatch.setenv("SWARM_JOIN", invitation_for("ada"))
        monkeypatch.setenv("SWARM_HOME", str(tmp_path / "ada"))

        plain_loop.train(model, rounds=5)

        with api.open_run() as reader:
            round, weights = wait_for(lambda: reader.round(1)), reader.weights()
    (verdict,) = [each for each in round.verdicts if each.tokens]
    assert (verdict.status, verdict.share) == ("SUCCESS", 1.0)
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert not torch.equal(model[0].weight, first[0].weight)


@pytest.mark.soak
def test_leaving_raises_what_kept_the_steps_from_being_saved(tmp_path):
    model = plain_loop.build_model()
    spec = api.write_spec(model, tmp_path / "run.yaml")
    with host_in_this_process(tmp_path / "host", spec) as invitation_for:
        member = api.join(model, invitation_for("ada"), home=tmp_path / "ada")
        member.step()
        model[2].bias.data = torch.zeros(3)
        with pytest.raises(api.OperatorError, match=r"'2\.bias' was given another shape"):
            member.leave(wait=False)


@pytest.mark.soak
def test_a_program_mines_until_it_says_stop_but_brings_no_loop_to_an_audited_run(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(40_000))))
    data, stop = {"path": str(tmp_path / "text.txt")}, threading.Event()
    spec = api.RunSpec(name="words", model=MODEL, inner=INNER, data=data)
    model = AutoModelForCausalLM.from_config(parse_config(MODEL))
    with host_in_this_process(tmp_path / "host", spec) as invitation_for:
        guest = {"join": invitation_for("ada"), "home": tmp_path / "ada"}
        with pytest.raises(api.OperatorError, match="this run audits"):
            api.join(model, guest["join"], home=guest["home"])

        with ThreadPoolExecutor() as pool, api.open_run(**guest) as reader:
            mining = pool.submit(api.run_miner, stop=stop, device="cpu", **guest)
            try:
                round = reader.round(wait_for(reader.last_round))
            finally:
                stop.set()
            assert mining.result() is None
            model.load_state_dict(reader.weights())
    assert round.held_out_loss < 5.5, "an untrained model has 5.55"


@pytest.mark.soak
def test_two_plain_loops_learn_together_and_another_model_is_refused(tmp_path):
    with PrivateRun(tmp_path) as run:
        spec = tmp_path / "run.yaml"
        assert run.script("spec", "", "examples/plain_loop.py", "--write-spec", spec).wait() == 0
        run.start("host", "host", "--run", spec)
        invitations = {name: run.command("host", "invite", name) for name in ("ada", "bob", "eve")}
        ada = run.script("ada", invitations["ada"], "examples/plain_loop.py", "--rounds", "999")
        run.wait(lambda: run.succeeded("ada"), "the first round")
        bob = run.script("bob", invitations["bob"], "examples/plain_loop.py", "--rounds", "1")

        other = plain_loop.build_model()
        other[2] = torch.nn.Linear(64, 32)
        with pytest.raises(api.OperatorError, match=r"'2.bias' has shape \[32\].*\[64\]"):
            api.join(other, invitations["eve"], home=tmp_path / "eve")

        run.wait(lambda: bob.poll() is not None, "bob to leave")
        run.command("host", "amend", "--rounds", run.sealed("host") + 2)
        run.wait(lambda: ada.poll() is not None, "the end of the run")
        assert (ada.returncode, bob.returncode) == (0, 0), run.log("ada") + run.log("bob")
        assert run.json("host", "verify")["outcome"] == "same"
        with api.open_run(home=tmp_path / "host") as reader:
            for name in ("ada", "bob"):
                left = re.search(r"left at round (\d+): accuracy ([0-9.]+)%, (\w+)", run.log(name))
                round = run.wait(lambda left=left: reader.round(int(left[1])), "the verdicts")
                assert round.state_digest.startswith(left[3])
                assert float(left[2]) > 80
            assert not re.search("joined at round 0", run.log("bob"))
            assert sum(each.tokens > 0 for each in round.verdicts) == 2


@pytest.mark.soak
def test_a_trainer_joins_through_its_callback(tmp_path):
    with PrivateRun(tmp_path) as run:
        spec, example = tmp_path / "run.yaml", "examples/trainer_callback.py"
        assert run.script("spec", "", example, "--write-spec", spec).wait() == 0, run.log("spec")
        run.start("host", "host", "--run", spec)
        script = run.script("ada", run.command("host", "invite", "ada"), example, "--steps", "300")
        run.wait(lambda: script.poll() is not None, "the example")
        assert script.returncode == 0, run.log("ada")
        left = re.search(r"left at round (\d+): loss ([0-9.]+)", run.log("ada"))

        with api.open_run(home=tmp_path / "ada") as reader:
            run.wait(lambda: reader.last_round() >= int(left[1]), "the verdicts")
            rounds = filter(None, map(reader.round, range(1, int(left[1]) + 1)))
            claimed = sum(each.tokens for round in rounds for each in round.verdicts)
    # Last steps that fall between a boundary and its seal are merged, but in no manifest.
    assert 200 < claimed <= 300
    assert float(left[2]) < 4, "an untrained model has 5.55"
