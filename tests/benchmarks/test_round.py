"""The round benchmark's accounting, its stand-in trainer, and its processes."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
import torch

from benchmarks import round_trainer
from benchmarks.round_hosts import Place, run_together
from benchmarks.round_setup import Setup
from benchmarks.round_timeline import CHAIN_WAITS, COMPUTING, TRANSFER, Timeline, stages
from protocol.training.config import InnerConfig
from protocol.training.model.causal_lm import parse_config

MINER_MARKS = ("contribute", "seal", "arrived", "anchor", "settled", "train")
COORDINATOR = Timeline({"collect": 6, "screen": 8, "all-reduce": 11}, 2, "state", 0)


def miner(*times):
    return Timeline(dict(zip(MINER_MARKS, times, strict=True)), 2, "state", 0)


def test_the_stages_add_up_to_all_the_time_from_the_boundary_to_the_last_apply():
    seconds = stages(-1, COORDINATOR, [miner(0, 1, 12, 13, 18, 19), miner(1, 2, 14, 15, 17, 20)])
    assert sorted(seconds) == sorted(TRANSFER + COMPUTING + CHAIN_WAITS)
    assert sum(seconds.values()) == 21
    assert [seconds[name] for name in CHAIN_WAITS] == [2, 2]
    assert [seconds[name] for name in TRANSFER] == [4, 2, 3]


def test_an_anchor_that_overtakes_a_miner_takes_nothing_off_the_round():
    seconds = stages(-1, COORDINATOR, [miner(0, 1, 12, 13, 14, 15), miner(0, 1, 16, 17, 14, 18)])
    assert seconds["anchor"] == 0
    assert sum(seconds.values()) == 19


@pytest.mark.parametrize("flaw", [{"members": 1}, {"state_digest": "another"}])
def test_a_round_that_did_not_merge_every_miner_gives_no_figure(flaw):
    sound = miner(0, 1, 12, 13, 14, 15)
    with pytest.raises(RuntimeError, match="did not merge"):
        stages(-1, COORDINATOR, [sound, replace(sound, **flaw)])


def test_sleeping_miners_move_their_weights_alike_but_not_the_same(monkeypatch):
    monkeypatch.setattr(round_trainer, "STEP_SECONDS", 0)
    setup = Setup("1M", None, 1)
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
