"""Where a model computes, and in which precision."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from protocol.base.errors import OperatorError
from protocol.base.platform import drivers, gpu
from protocol.base.platform.gpu import has_bfloat16 as has_bfloat16
from protocol.training.memory import CPU_PASS_BYTES, SYNC_BYTES, ModelSize, largest_micro_batch

Precision = Callable[[torch.device], AbstractContextManager[object]]

_NAME = re.compile(r"auto|(?P<kind>cuda|mps|xpu)(:(?P<index>[0-9]{1,9}))?")
_PRODUCTS = [
    getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "_grouped_mm")
]


def choose_device(name: str) -> torch.device:
    """`auto` is the first of whichever GPUs torch was built for and finds, or else the CPU."""
    if name == "cpu":
        return torch.device("cpu")
    if not (parts := _NAME.fullmatch(name)):
        raise OperatorError(
            f"device {name!r} is unknown; choose auto, cpu, cuda, cuda:N, mps or xpu"
        )
    kind, index = parts["kind"], int(parts["index"] or 0)
    found = torch.accelerator.current_accelerator(check_available=True)
    if not found and kind in (None, "cuda"):
        drivers.refuse_idle_gpu()
        if not kind:
            return torch.device("cpu")
    cards = torch.accelerator.device_count() if found and kind in (None, found.type) else 0
    if not found or index >= cards:
        raise OperatorError(
            f"device {name!r} is absent: {gpu.build()} sees {cards} GPU(s) of that kind; check "
            "the driver (nvidia-smi, for NVIDIA's) and torch's build, or choose cpu"
        )
    device = torch.device(found.type, index)
    drivers.check_kernels(device)
    return device


def holds_bfloat16(device: torch.device) -> bool:
    """Whether a frozen base that is stored in bfloat16 stays so. Otherwise it is widened."""
    if device.type != "cpu":
        return has_bfloat16(device)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def autocast(device: torch.device, half_base: bool = False) -> AbstractContextManager[object]:
    """A CPU computes in float32, unless it holds a base in bfloat16."""
    return bfloat16(device) if half_base or has_bfloat16(device) else float32(device)


def float32(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext()


def bfloat16(device: torch.device) -> AbstractContextManager[object]:
    # The cache would hold a cast of every weight for the whole pass, even when checkpointing.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


class QuickBfloat16(TorchDispatchMode):
    """A product of bfloat16 matrices as cards take it, summed in float32 and then rounded. A device
    without bfloat16 is ten times slower at torch's own."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and args[0].dtype == torch.bfloat16:
            wide = (x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in args)
            return func(*wide, **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


def room_for_passes(device: torch.device, reserve: int) -> int:
    return CPU_PASS_BYTES if device.type == "cpu" else gpu.free_bytes(device) - reserve - SYNC_BYTES


def guess_micro_batch(
    device: torch.device, size: ModelSize, sequence_length: int, checkpointing: bool, reserve: int
) -> int:
    """The sequences that should fit in a pass, if `reserve` bytes are still to be allocated."""
    room, half = room_for_passes(device, reserve), has_bfloat16(device)
    fit = largest_micro_batch(size, sequence_length, room, checkpointing=checkpointing, half=half)
    return max(fit, 1)


def out_of_memory(device: torch.device) -> OperatorError:
    return OperatorError(
        f"{device} has too little memory for this model; stop other programs that use it, use a "
        "larger card, or shard the model over several with --gpus"
    )
