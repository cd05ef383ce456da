"""With no GPU to test on, a script plays nvidia-smi, and torch is told what it would find."""

import re
from pathlib import Path

import pytest
import torch

from protocol.base.errors import OperatorError
from protocol.base.platform import gpu
from protocol.training.devices import choose_device

CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


def built_for(monkeypatch, kind):
    monkeypatch.setattr(
        torch._C, "_accelerator_getAccelerator", lambda: kind and torch.device(kind)
    )


@pytest.fixture
def host(tmp_path, monkeypatch):
    def make(script, cuda="13.0"):
        if script:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        built_for(monkeypatch, "cuda" if cuda else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # It asks the driver, not CUDA.

    return make


@pytest.mark.parametrize("name", ["auto", "cuda", "cuda:0"])
@pytest.mark.parametrize(
    ("driver", "complaint"),
    [
        ("550.54.15", r"RTX 4090, driver 550\.54\.15.*driver 580 or later.*cuda12 image"),
        ("470.82", r"driver 470\.82.*another host\. To leave"),
        ("580.65.06", r"cannot start CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_refused_with_its_driver(host, name, driver, complaint):
    host(f"echo 'NVIDIA GeForce RTX 4090, {driver}'")
    with pytest.raises(OperatorError, match=complaint):
        choose_device(name)
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize("script", [None, "echo 'No devices were found'; exit 6", "true"])
def test_a_machine_with_no_gpu_takes_the_cpu(host, script):
    host(script)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(OperatorError, match="sees 0 GPU"):
        choose_device("cuda")


def test_the_cpu_build_or_hidden_cards_are_a_choice(host, monkeypatch):
    host("echo 'H100, 550.54'", cuda=None)
    assert choose_device("auto").type == "cpu"
    host("echo 'H100, 550.54'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("built", "card", "cure"),
    [
        (CUDA_13, (7, 0), "cuda12 image"),
        (CUDA_12, (12, 0), "the cuda image"),
        (CUDA_13, (8, 9), None),
        (CUDA_13, (13, 0), None),
        (CUDA_12, (7, 0), None),
    ],
)
def test_a_card_needs_kernels_in_this_build(host, monkeypatch, built, card, cure):
    host(None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    if cure is None:
        assert choose_device("auto") == torch.device("cuda:0")
    else:
        with pytest.raises(OperatorError, match=cure):
            choose_device("auto")


@pytest.mark.parametrize(("kind", "maker"), [("cuda", "AMD"), ("mps", "Apple"), ("xpu", "Intel")])
def test_any_makers_gpu_is_found_and_never_taken_for_another(host, monkeypatch, kind, maker):
    host(None, cuda=None)
    built_for(monkeypatch, kind)
    monkeypatch.setattr(torch.version, "hip", "7.1" if maker == "AMD" else None)
    monkeypatch.setattr(torch.get_device_module(kind), "is_available", lambda: True)
    monkeypatch.setattr(torch.get_device_module(kind), "device_count", lambda: 1)
    assert choose_device("auto") == choose_device(kind) == torch.device(kind, 0)
    assert gpu.maker(choose_device("auto")) == maker
    assert not gpu.has_flash_attention(choose_device("auto"))
    for absent in {f"{kind}:1", "cuda", "mps", "xpu"} - {kind}:
        with pytest.raises(OperatorError, match="is absent"):
            choose_device(absent)


def test_only_the_platform_package_makes_calls_that_one_system_has():
    calls = re.compile(
        r"torch\.(backends\.)?(cuda|mps|xpu)\b|(import|from) ctypes|os\.sched_|proc/self|sys/fs"
    )
    root = Path(gpu.__file__).parents[3]
    sources = (f for each in ("node", "validator", "protocol") for f in (root / each).rglob("*.py"))
    folders = {path.parent for path in sources if calls.search(path.read_text())}
    assert folders == {root / "protocol/base/platform"}
