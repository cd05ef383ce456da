"""The round benchmark's quick case, its stand-in trainer, and its processes."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from benchmarks import round_trainer
from benchmarks.round_hosts import Place, run_together
from benchmarks.round_setup import Setup
from protocol.training.config import InnerConfig
from protocol.training.model.causal_lm import parse_config
from tests.rig.netns import lacking


@pytest.mark.soak
@pytest.mark.skipif(bool(lacking()), reason="needs network namespaces")
def test_a_small_case_merges_every_miner_on_links_that_it_has_shaped():
    command = [sys.executable, "-m", "benchmarks.round", "--quick", "--fresh"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    row = next(line for line in printed.splitlines() if line.startswith("| 1-bit"))
    merged, up, down, training = map(float, row.strip("| ").split("|")[-4:])
    assert merged > 50 and 0 < down < up <= 100 and 0 < training <= 100


def test_sleeping_miners_move_their_weights_alike_but_not_the_same(monkeypatch):
    monkeypatch.setattr(round_trainer, "STEP_SECONDS", 0)
    setup = Setup("1M")
    moved = torch.empty(2, setup.parameters)
    for rank, out in enumerate(moved):
        trainer = round_trainer.SleepingTrainer(parse_config(setup.model), InnerConfig(), rank)
        for _ in range(round_trainer.SLICES):
            trainer.step(torch.zeros(1, 2, dtype=torch.long), 1.0)
        trainer.read_weights(out)
    assert moved.all()
    assert torch.cosine_similarity(*moved, dim=0) == pytest.approx(0.2, abs=0.05)


def test_what_a_job_started_ends_with_it():
    def job(tell):
        tell((os.getpid(), subprocess.Popen(["sleep", "600"]).pid))

    ((own, orphan),) = run_together([(Place(), job)], 60)
    assert not psutil.pid_exists(own)
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 30
        while psutil.Process(orphan).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_one_failed_job_ends_the_wait_for_the_others():
    jobs = [(Place(), lambda tell: time.sleep(600)), (Place(), lambda tell: 1 / 0)]
    with pytest.raises(RuntimeError, match="peers failed"):
        run_together(jobs, 60)
