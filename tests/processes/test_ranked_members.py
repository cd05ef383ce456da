"""`api.join` and a validator on two ranks, against a real host."""

import re
import sys
from functools import partial

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from node import api
from node.miner import unmerged
from tests.node.miner import ranked_jobs
from tests.processes.classifier import Classifier, accuracy
from tests.processes.test_examples import host_in_this_process, wait_for
from tests.protocol.training.test_parallel import run_ranks
from tests.rig.private import PrivateRun
from tests.rig.runs import write_small_spec

pytestmark = [
    pytest.mark.swarm,
    pytest.mark.skipif(sys.platform != "linux", reason="the rig needs Linux"),
]


@pytest.mark.parametrize("kind", ["fsdp", pytest.param("ddp", marks=pytest.mark.soak)])
def test_two_ranks_are_one_member_and_both_end_on_the_checkpoint(tmp_path, kind):
    spec = api.write_spec(model := Classifier(), tmp_path / "run.yaml", rounds=1)
    with host_in_this_process(tmp_path / "host", spec) as invitation_for:
        run_ranks(2, partial(ranked_jobs.train, kind, invitation_for("ada"), tmp_path))
        with api.open_run(home=tmp_path / "ada") as reader:
            round, weights = wait_for(lambda: reader.round(1)), reader.weights()
    assert [each.status for each in round.verdicts if each.tokens] == ["SUCCESS"]
    for file in (tmp_path / "rank0", tmp_path / "rank1"):
        torch.testing.assert_close(load_file(file), weights, rtol=0, atol=0)
        assert safe_open(file, "pt").metadata() == {"state": round.state_digest}
    before = accuracy(model)
    model.load_state_dict(weights)
    assert accuracy(model) > before + 0.2


@pytest.mark.soak
@pytest.mark.parametrize(
    ("kind", "failing", "is_kept"),
    [("fsdp", {0, 1}, True), ("ddp", {0}, True), ("ddp", {1}, True), ("fsdp", {0}, False)],
)
def test_an_exception_in_some_ranks_hangs_none_and_keeps_what_can_be_kept(
    tmp_path, kind, failing, is_kept
):
    spec = api.write_spec(first := Classifier(), tmp_path / "run.yaml")
    with host_in_this_process(tmp_path / "host", spec) as invitation_for:
        run_ranks(2, partial(ranked_jobs.fail, kind, invitation_for("ada"), tmp_path, failing))
        is_saved = any(tmp_path.rglob(unmerged.FILE))
        with api.join(model := Classifier(), home=tmp_path / "ada"):
            has_moved = not torch.equal(model.body[1].weight, first.body[1].weight)
    assert has_moved if is_kept else not is_saved


@pytest.mark.soak
def test_a_shard_that_diverges_on_another_rank_is_not_sent_and_every_rank_raises(tmp_path):
    spec = api.write_spec(Classifier(), tmp_path / "run.yaml")
    with host_in_this_process(tmp_path / "host", spec) as invitation_for:
        run_ranks(2, partial(ranked_jobs.diverge, "fsdp", invitation_for("ada"), tmp_path))


@pytest.mark.soak
def test_a_validator_on_two_ranks_replays_a_miner_and_its_ranks_end_with_it(tmp_path):
    with PrivateRun(tmp_path) as run:
        run.host("host", "--run", write_small_spec(tmp_path), "--round-seconds", "10")
        invitation = run.command("host", "invite", "val", "--role", "validator")
        command = ("-m", "node", "run", "--role", "validator", "--device", "cpu", "--gpus", "2")
        validator = run.script("val", invitation, *command)
        run.wait(lambda: "held-out loss" in run.log("val"), "the validator")
        run.start("ada", "run", "--role", "miner", "--join", run.command("host", "invite", "ada"))
        audit = run.wait(lambda: re.search(r"audit of .* score (\S+)", run.log("val")), "a replay")
        validator.terminate()
        assert validator.wait(60) == 0

        starts = run.log("val").count("at round")
        validator = run.script("val", invitation, *command)
        run.wait(lambda: run.log("val").count("at round") > starts, "its second start")
        ranks = psutil.Process(validator.pid).children()
        validator.kill()
        assert len(ranks) == 2 and not psutil.wait_procs(ranks, 60)[1]
    assert float(audit[1]) > 0.99
    assert "Traceback" not in run.log("val")
