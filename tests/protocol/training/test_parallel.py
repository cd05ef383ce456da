import multiprocessing
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from protocol.base.errors import OperatorError
from protocol.training.config import LocalConfig
from protocol.training.parallel import choose_transport, is_follower, open_trainer
from protocol.training.trainer import Trainer
from tests.protocol.training import rank_jobs, tiny

PATIENCE = 180
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def run_ranks(count, job):
    """As torchrun does, but forked from a server that imports torch once for all the tests."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([rank_jobs.__name__])
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    shared = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    shared |= {"WORLD_SIZE": str(count), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    ranks = [
        context.Process(target=rank_jobs.as_rank, args=(shared | {"RANK": n, "LOCAL_RANK": n}, job))
        for n in map(str, range(count))
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(PATIENCE)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0] * count


def assert_like_one_process(file, family, optimizer):
    sharded = load_file(file)
    alone = rank_jobs.exercise(tiny.trainer(family, rank_jobs.inner(optimizer)), family)
    assert sharded.keys() == alone.keys()
    assert torch.equal(sharded["written"], tiny.weights(family))
    torch.testing.assert_close(sharded["stats"], alone["stats"], rtol=1e-4, atol=0)
    for key in alone:
        assert tiny.distance(sharded[key], alone[key]) < 2e-3, key


@pytest.mark.parametrize(
    ("ranks", "family", "optimizer", "local"),
    [
        (2, "llama", "adamw", {}),
        (2, "llama-tied", "muon", {"micro_batch": 2, "activation_checkpointing": True}),
        (3, "gpt-neo", "muon", {"micro_batch": 1}),
        (2, "llama-tied", "kron", {"micro_batch": 2}),
        (2, "experts", "kron", {}),
    ],
)
def test_ranks_over_gloo_train_like_one_process(tmp_path, ranks, family, optimizer, local):
    run_ranks(ranks, partial(rank_jobs.run_rank, family, optimizer, tmp_path / "seen", **local))
    assert_like_one_process(tmp_path / "seen", family, optimizer)


def test_ranks_reduce_their_gradients_once_a_step():
    run_ranks(2, rank_jobs.run_counting_rank)


@pytest.mark.parametrize("optimizer", ["muon", "kron"])
def test_ranks_in_a_gpus_precision_train_nearly_like_one_process(tmp_path, optimizer):
    run_ranks(2, partial(rank_jobs.run_bfloat16_rank, optimizer, tmp_path / "seen"))
    sharded = load_file(tmp_path / "seen")
    alone = rank_jobs.exercise(tiny.trainer("llama", rank_jobs.inner(optimizer)), "llama")
    torch.testing.assert_close(sharded["stats"], alone["stats"], rtol=0.05, atol=0)
    assert 2e-3 < tiny.distance(sharded["change"], alone["change"]) < 0.3


def test_ranks_train_in_float32_where_bfloat16_spoils_the_gradients(tmp_path):
    run_ranks(2, partial(rank_jobs.run_spoilt_rank, tmp_path / "seen"))
    sharded, alone = load_file(tmp_path / "seen"), rank_jobs.step_on_huge_scores()
    assert tiny.distance(sharded["change"], alone["change"]) < 0.01


def test_ranks_tune_adapters_on_packed_examples_like_one_process(tmp_path):
    run_ranks(2, partial(rank_jobs.run_lora_rank, tmp_path))
    sharded, alone = load_file(tmp_path / "seen"), rank_jobs.tune(tmp_path)
    assert tiny.distance(sharded["change"], alone["change"]) < 2e-3


def test_a_validator_on_two_ranks_measures_and_replays_like_one_process(tmp_path):
    run_ranks(2, partial(rank_jobs.run_validating_rank, tmp_path / "seen"))
    sharded, alone = load_file(tmp_path / "seen"), rank_jobs.validate()
    for key in ("losses", "metrics", "usual"):
        assert tiny.distance(sharded[key], alone[key]) < 1e-4, key
    assert 1e-3 < tiny.distance(sharded["other"], sharded["usual"]) < 0.05


def test_followers_outlast_a_signal_so_that_rank_zero_can_save(tmp_path):
    run_ranks(2, partial(rank_jobs.run_interrupted_rank, tmp_path))
    assert torch.equal(load_file(tmp_path / "saved")["weights"], tiny.weights())


def test_followers_that_were_never_needed_go_home():
    run_ranks(2, rank_jobs.run_idle_rank)


@pytest.mark.soak
def test_the_same_under_torchrun_itself(tmp_path):
    subprocess.run(
        [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
            *("-m", rank_jobs.__name__, "llama", "muon", tmp_path / "seen"),
        ],
        cwd=Path(__file__).parents[3],
        env=os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"},
        check=True,
        timeout=PATIENCE,
    )
    assert_like_one_process(tmp_path / "seen", "llama", "muon")


def test_without_torchrun_the_trainer_is_a_plain_one(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert not is_follower()
    assert type(open_trainer(tiny.config(), tiny.inner(), LocalConfig())) is Trainer


def test_ranks_cannot_share_one_named_gpu(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(OperatorError, match="CUDA_VISIBLE_DEVICES"):
        open_trainer(tiny.config(), tiny.inner(), LocalConfig(device="cuda:0"))


@pytest.mark.parametrize(("ranks", "disabled"), [(2, None), (8, "1")])
def test_shared_memory_is_used_where_there_is_enough(monkeypatch, tmp_path, ranks, disabled):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2**29))
    choose_transport(environment := {"WORLD_SIZE": str(ranks)}, tmp_path)
    assert environment.get("NCCL_SHM_DISABLE") == disabled
