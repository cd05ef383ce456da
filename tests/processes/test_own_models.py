"""What a run publishes is the model that its members trained, however they come and go."""

import math
import re
import sys
import time
from contextlib import ExitStack

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from node import api
from protocol.training.model.causal_lm import parse_config
from tests.node.miner.test_own_model import Everything
from tests.processes.classifier import Classifier, accuracy, draw
from tests.processes.test_examples import host_in_this_process, wait_for
from tests.rig.private import PrivateRun
from tests.rig.runs import MODEL, write_small_spec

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


def llama():
    return AutoModelForCausalLM.from_config(parse_config(MODEL | {"tie_word_embeddings": True}))


def adapted():
    return get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def next_token_loss(model):
    rows = torch.arange(16).expand(2, 16) + torch.randint(4, (2, 1))
    return model(rows, labels=rows).loss


MODELS = {
    "two values": (lambda: nn.Linear(1, 1), lambda m: (m(torch.ones(1)) - 5).square().sum()),
    "tied and frozen": (Everything, lambda m: (m(torch.randn(64, 3)) - 5).square().mean()),
    "lora": (adapted, next_token_loss),
    "the run's own llama": (llama, next_token_loss),
}


@pytest.mark.soak
@pytest.mark.parametrize("kind", MODELS)
def test_two_members_end_on_the_checkpoint_which_has_learnt(tmp_path, kind):
    build, loss_of = MODELS[kind]
    if build is llama:
        model, trusting = MODEL | {"tie_word_embeddings": True}, {"audits": 0}
        spec = api.load_spec(write_small_spec(tmp_path, rounds=1, model=model, incentives=trusting))
    else:
        spec = api.write_spec(build(), tmp_path / "run.yaml", rounds=1)
    with host_in_this_process(tmp_path / "host", spec) as invitation_for, ExitStack() as stack:
        members = {}
        for name in ("ada", "bob"):
            member = api.join(model := build(), invitation_for(name), home=tmp_path / name)
            optimizer = torch.optim.AdamW(model.parameters(), 0.01)
            members[stack.enter_context(member)] = model, optimizer
        before = loss_of(model).item()
        while training := [member for member in members if not member.is_over]:
            for member in training:
                model, optimizer = members[member]
                optimizer.zero_grad()
                loss_of(model).backward()
                optimizer.step()
                member.step()
                time.sleep(0.02)
        with api.open_run(home=tmp_path / "ada") as reader:
            round, weights = wait_for(lambda: reader.round(member.round)), reader.weights()
        assert [each.status for each in round.verdicts if each.tokens] == ["SUCCESS"] * 2
        for member, (model, _) in members.items():
            assert member.state_digest == round.state_digest
            own = model.state_dict()
            torch.testing.assert_close({key: own[key] for key in weights}, weights, rtol=0, atol=0)
            assert build is llama or own.keys() == weights.keys()
        assert loss_of(model).item() < before - 0.02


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

        def resume(expected=None):
            member = api.join(model := Classifier(), home=tmp_path / "ada")
            assert all(each.isfinite().all() for each in model.state_dict().values())
            if expected:  # they have been through a sync or two, at 8 bits
                torch.testing.assert_close(model.state_dict(), expected, rtol=1e-3, atol=2e-3)
            take_steps(model, member, 5)
            return model, member

        sound, member = resume(load_file(file))
        with pytest.raises(KeyError), member:
            raise KeyError

        model, member = resume(sound.state_dict())
        model.body[1].bias.data[0] = math.nan
        with pytest.raises(api.OperatorError, match="diverged"), member:
            member.step()

        model, member = resume()
        model.body[1].bias.data[0] = math.nan
        with pytest.raises(KeyError), member:
            raise KeyError
        resume()[1].leave(wait=False)
