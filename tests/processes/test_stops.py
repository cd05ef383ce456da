"""No step is lost or merged twice, whoever stops. Each step adds 1 to every weight, so the run's
weights count the steps that were merged."""

import sys
import time
from signal import SIGKILL

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch import nn

from node import api
from tests.rig.private import PrivateRun

pytestmark = [
    pytest.mark.swarm,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs Linux"),
]


def counter():
    return nn.ParameterDict({"count": torch.zeros(8, 64)})


def take_steps(model, member, count):
    for _ in range(count):
        model.count.data += 1
        member.step()
        time.sleep(0.005)


def holds(weights, least, most):
    return least - 0.2 < weights.min() <= weights.max() < most + 0.2


def test_a_lone_member_and_its_host_come_and_go(tmp_path):
    api.write_spec(counter(), spec := tmp_path / "run.yaml")
    plain_sum = {"bits": 16, "result_bits": 16, "result_norm": 0.0, "outer_momentum": 0.0}
    spec.write_text(yaml.safe_dump(yaml.safe_load(spec.read_text()) | {"update": plain_sum}))
    with PrivateRun(tmp_path) as run:
        run.host("host", "--run", spec)
        home = tmp_path / "ada"
        member = api.join(model := counter(), run.command("host", "invite", "ada"), home=home)
        take_steps(model, member, 50)
        member.leave(wait=False)

        member = api.join(model := counter(), home=home)
        assert holds(model.count, 50, 50), "they were handed over, and need no seal"
        run.processes["host"].signal(SIGKILL)
        run.wait(lambda: not run.processes["host"].family(), "the host's end")
        take_steps(model, member, 200)
        member.leave(wait=False)

        run.start("host", "host")
        member = api.join(model := counter(), home=home)
        resumed = model.count.detach().clone()
        assert holds(resumed, 200, 250), "only what was cut for the two open syncs is given up"
        assert holds(resumed.max(), 250, 250)
        member.leave(wait=False)

        with api.open_run(home=tmp_path / "host") as reader:
            run.wait(lambda: holds(reader.weights()["count"] - resumed, 0, 0), "a checkpoint", 60)
        run.command("ada", "download", "--out", tmp_path / "model")
        assert holds(load_file(tmp_path / "model/model.safetensors")["count"] - resumed, 0, 0)
        run.wait(lambda: "spends none of its rounds" in run.log("host"), "a word of the wait")
        (guest,) = run.get("host", "/api/now")["guests"]
        assert (guest["name"], guest["state"], guest["uid"]) == ("ada", "joined", 1)
