"""What `torch.accelerator` does not say about a device. Each function takes the CPU too.

To torch, AMD's cards are `cuda` devices. Only NVIDIA's have been run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

_AMPERE = (8, 0)
_MAKERS = {"cuda": "NVIDIA", "mps": "Apple", "xpu": "Intel"}


def maker(device: torch.device) -> str:
    is_rocm = device.type == "cuda" and torch.version.hip
    return "AMD" if is_rocm else _MAKERS.get(device.type, device.type.upper())


def name(device: torch.device) -> str:
    if device.type == "mps":
        return "Apple's GPU"
    ask = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(ask(device)) if ask else device.type.upper()


def build() -> str:
    """Such as "torch 2.13.0 for CUDA 13.0"."""
    kind = torch.accelerator.current_accelerator()
    toolkits = {"ROCm": torch.version.hip, "CUDA": torch.version.cuda}
    named = (f"{toolkit} {version}" for toolkit, version in toolkits.items() if version)
    return f"torch {torch.__version__} for {next(named, kind.type.upper() if kind else 'CPUs')}"


def has_bfloat16(device: torch.device) -> bool:
    """Cards before Ampere only emulate it, more slowly than they compute in float32."""
    if device.type == "xpu":
        return bool(torch.xpu.is_bf16_supported(including_emulation=False))
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _AMPERE


def has_flash_attention(device: torch.device) -> bool:
    """The kernel behind `varlen_attn`, which takes only 16-bit values."""
    is_built = torch.backends.cuda.is_flash_attention_available()
    return maker(device) == "NVIDIA" and is_built and has_bfloat16(device)


def compiles_by_default(device: torch.device) -> bool:
    return device.type == "cuda"


def total_bytes(device: torch.device) -> int:
    """Of the device's own memory; 0 for the CPU. It opens no context on the card."""
    if device.type == "cpu":
        return 0
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return int(torch.get_device_module(device).get_device_properties(device).total_memory)


def free_bytes(device: torch.device) -> int:
    """What new tensors can take on a GPU, with what the allocator holds in reserve."""
    if device.type == "mps":
        return total_bytes(device) - torch.mps.current_allocated_memory()
    held = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + held


def empty_cache(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy from the host. From memory that is not pinned, CUDA may wait for the card."""
    if device.type != "cuda":
        return tensor.to(device)
    with torch.accelerator.device_index(device.index):  # Or pinning opens a context on card 0.
        return tensor.pin_memory().to(device, non_blocking=True)


@contextmanager
def beside_training(device: torch.device) -> Iterator[None]:
    """For work that shares no tensor with training. On training's stream, each copy to or from the
    host would wait for all the passes that are queued there."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(_second_stream(device)):
        yield


@cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since the allocator keeps what a stream has freed for that stream."""
    return torch.cuda.Stream(device, priority=-1)
