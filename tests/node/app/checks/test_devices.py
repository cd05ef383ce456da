from types import SimpleNamespace

import pytest
import torch

from node.app.checks import devices
from node.app.checks.findings import Level
from node.system.settings import NodeSettings, RoleName
from protocol.training.config import LocalConfig


def test_the_doctor_lists_the_cards_and_what_each_computes_in(monkeypatch):
    cards = [SimpleNamespace(name="H100", total_memory=80 * 2**30, major=9, minor=0)] * 2
    cards.append(SimpleNamespace(name="T4", total_memory=15 * 2**30, major=7, minor=5))
    monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert devices.check_devices().text.endswith(
        "for CUDA 13.0 finds 2 x H100 (80 GiB, bfloat16, flash attention), "
        "and 1 x T4 (15 GiB, float32)"
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.check_devices().text.endswith("for CUDA 13.0 finds no GPU")


@pytest.mark.parametrize(
    ("role", "device", "compile", "level"),
    [
        (RoleName.MINER, "cuda", None, Level.WARN),
        (RoleName.MINER, "cpu", True, Level.FAIL),
        (RoleName.MINER, "cpu", None, Level.OK),
        (RoleName.MINER, "cuda", False, Level.OK),
        (RoleName.VALIDATOR, "cuda", None, Level.OK),
    ],
)
def test_a_missing_compiler_matters_only_to_who_would_compile(
    monkeypatch, role, device, compile, level
):
    monkeypatch.setattr(devices, "why_not", lambda device: "no gcc")
    settings = NodeSettings(role, local=LocalConfig(compile=compile))
    finding = devices.check_compiler(torch.device(device), settings)
    assert finding.level is level and ("no gcc" in finding.text) == (level is not Level.OK)
