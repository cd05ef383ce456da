import os
import subprocess
import sys

import pytest
import torch
from torch.torch_version import TorchVersion

from node.system.torchrun import run_ranks
from protocol.base.errors import OperatorError

LAUNCHER = """
import sys
from node.system.signals import run_program
from node.system.torchrun import run_ranks

run_program(lambda: run_ranks(2, sys.argv[1:]))
"""
SLOW_TO_SAVE = """
import os, signal, time

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.write(1, b"training\\n")
signal.sigwait([signal.SIGTERM])
time.sleep(1)
os.write(1, b"saved\\n")
"""
REFUSING = """
import os, signal, sys

sys.exit(75) if os.environ["RANK"] == "1" else signal.pause()
"""


def launch(folder, rank, **variables):
    (folder / "rank.py").write_text(rank)
    return subprocess.Popen(
        [sys.executable, "-c", LAUNCHER, folder / "rank.py"],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_ranks_get_our_time_to_save_and_not_torchruns(tmp_path):
    with launch(tmp_path, SLOW_TO_SAVE, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="0") as process:
        assert [process.stdout.readline() for _ in range(2)] == ["training\n"] * 2
        process.terminate()
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (143, "saved\n" * 2)
    assert "Traceback" not in errors


def test_a_ranks_exit_code_is_the_programs(tmp_path):
    with launch(tmp_path, REFUSING) as process:
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 75
    assert "Traceback" not in errors


def test_a_torchrun_that_cannot_be_told_to_wait_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0+cu130"))
    with pytest.raises(OperatorError, match=r"install torch 2\.12 or later"):
        run_ranks(2, ["--version"])
