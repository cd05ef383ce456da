"""What a run publishes is the model that its members trained, however they come and go."""

import math
import re
import sys

import pytest
import torch
from safetensors.torch import load_file

from node import api
from tests.processes.classifier import Classifier, accuracy, draw
from tests.processes.test_examples import host_in_this_process, wait_for
from tests.rig.private import PrivateRun

pytestmark = [
    pytest.mark.swarm,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs Linux"),
]


def take_steps(model, member, count):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(count):
        points, labels = draw(64)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
        member.step()


def test_the_checkpoint_has_the_frozen_stem_and_the_statistics(tmp_path):
    model, fresh = Classifier(), Classifier()
    spec = api.write_spec(Classifier(), tmp_path / "run.yaml", rounds=1)
    with host_in_this_process(tmp_path / "host", spec) as invitation_for:
        with api.join(model, invitation_for("ada"), home=tmp_path / "ada") as member:
            take_steps(model, member, 100)
        with api.open_run(home=tmp_path / "ada") as reader:
            wait_for(lambda: reader.round(1))
            fresh.load_state_dict(reader.weights(), strict=True)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert accuracy(fresh) > 0.95


@pytest.mark.soak
def test_two_members_publish_a_model_as_good_as_their_own_and_a_latecomer_gets_it(tmp_path):
    api.write_spec(Classifier(), tmp_path / "run.yaml", rounds=3)
    with PrivateRun(tmp_path) as run:
        run.start("host", "host", "--run", tmp_path / "run.yaml")
        invitations = {name: run.command("host", "invite", name) for name in ("ada", "bob", "eve")}
        program = "-m", "tests.processes.classifier", "3"
        members = {name: run.script(name, invitations[name], *program) for name in ("ada", "bob")}
        run.wait(lambda: all(each.poll() is not None for each in members.values()), "the end", 300)
        assert [each.returncode for each in members.values()] == [0, 0], run.log("ada")
        with api.open_run(home=tmp_path / "host") as reader:
            last = run.wait(lambda: reader.round(3), "the last verdicts")
        assert sum(each.tokens > 0 for each in last.verdicts) == 2
        assert run.json("host", "verify")["outcome"] == "same"
        run.command("host", "download", "--out", tmp_path / "model")
        late, model = Classifier(), Classifier()
        api.join(late, invitations["eve"], home=tmp_path / "eve").leave(wait=False)

    model.load_state_dict(load_file(tmp_path / "model/model.safetensors"), strict=True)
    assert (tmp_path / "model/outer_state.safetensors").exists()
    own = [float(re.search(r"left at round 3 with (\S+)", run.log(name))[1]) for name in members]
    assert accuracy(model) > max(own) - 0.01 > 0.95
    torch.testing.assert_close(late.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.soak
def test_steps_outlive_a_fork_an_exit_an_exception_and_a_divergence(tmp_path):
    api.write_spec(Classifier(), tmp_path / "run.yaml")
    with PrivateRun(tmp_path) as run:
        run.start("host", "host", "--run", tmp_path / "run.yaml", "--round-seconds", "600")
        invitation, file = run.command("host", "invite", "ada"), tmp_path / "last.safetensors"
        script = run.script("ada", invitation, "-m", "tests.processes.leaver", file)
        run.wait(lambda: script.poll() is not None, "the program")
        assert script.returncode == 0, run.log("ada")
        assert "Traceback" not in run.log("ada")

        def resume(expected):
            member = api.join(model := Classifier(), home=tmp_path / "ada")
            torch.testing.assert_close(model.state_dict(), expected)
            take_steps(model, member, 5)
            return model, member

        sound, member = resume(load_file(file))
        with pytest.raises(KeyError), member:
            raise KeyError

        model, member = resume(sound.state_dict())
        model.body[1].bias.data[0] = math.nan
        with pytest.raises(api.OperatorError, match="diverged"), member:
            member.step()

        model, member = resume(sound.state_dict())
        model.body[1].bias.data[0] = math.nan
        with pytest.raises(KeyError), member:
            raise KeyError
        resume(sound.state_dict())[1].leave(wait=False)
