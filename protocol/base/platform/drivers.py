"""Why torch cannot use an NVIDIA GPU that the machine has. Torch says only that there is none."""

import os
import subprocess

import torch

from protocol.base.errors import OperatorError
from protocol.base.platform import gpu

OLDEST_DRIVERS = {"12": 525, "13": 580}
"""By CUDA's major version."""
_CUDA_12 = "use the cuda12 image, or install torch's CUDA 12.6 build (docs/deploy.md)"
_NVIDIA_SMI_SECONDS = 20


def refuse_idle_gpu() -> None:
    """Where torch finds no GPU, raise `OperatorError` if the machine has one.

    Whoever installs torch's CPU build, or hides the cards from CUDA, has chosen the CPU.
    """
    cuda = torch.version.cuda
    if cuda is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        cards = subprocess.check_output(query, text=True, timeout=_NVIDIA_SMI_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return
    card, _, driver = cards.partition("\n")[0].rpartition(", ")
    if not (series := driver.partition(".")[0]).isdecimal():
        return
    oldest = OLDEST_DRIVERS.get(cuda.partition(".")[0], 0)
    cause, cure = "cannot start CUDA", "check CUDA_VISIBLE_DEVICES, or restart the machine"
    if int(series) < oldest:
        cause = f"is built for CUDA {cuda}, which needs driver {oldest} or later"
        cure = "update the driver or rent another host"
        if int(series) >= OLDEST_DRIVERS["12"]:
            cure += f", or {_CUDA_12}"
    raise OperatorError(
        f"this machine has a GPU ({card}, driver {driver}), but torch {torch.__version__} {cause}; "
        f"{cure}. To leave the GPU idle, give --device cpu"
    )


def check_kernels(device: torch.device) -> None:
    """A card outside the range that torch was built for fails only at its first kernel."""
    if gpu.maker(device) != "NVIDIA":
        return
    names = [name.partition("_") for name in torch.cuda.get_arch_list()]
    built = [(kind, int(number.rstrip("af"))) for kind, _, number in names if number]
    major, minor = torch.cuda.get_device_capability(device)
    card = 10 * major + minor
    # Machine code runs on later cards of the same generation, and PTX on all later cards.
    if not built or any(
        arch <= card and (kind == "compute" or arch // 10 == major) for kind, arch in built
    ):
        return
    too_old = card < min(arch for _, arch in built)
    raise OperatorError(
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} "
        f"(compute capability {major}.{minor}); "
        + (_CUDA_12 if too_old else "use the cuda image, or install PyPI's newest torch")
    )
