"""This machine against a run's needs, which are known by arithmetic alone."""

import math
import resource
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from node.app.checks.findings import Finding, fail, ok, warn
from node.owner.planning.fleet import cpu_flops
from node.owner.recipes.footprint import disk_bytes, host_bytes
from node.owner.recipes.needs import CPU_PARAMETERS, validator_gpu_bytes
from node.system import quotas
from node.system.settings import NodeSettings, RoleName
from protocol.base.platform import gpu
from protocol.base.progress import duration
from protocol.spec import RunSpec
from protocol.state.frozen_base import model_config
from protocol.training.devices import choose_device
from protocol.training.memory import ModelSize, estimate
from protocol.training.model.causal_lm import size_of

CPU_SECONDS = 12 * 3600
"""A run of `epochs` that a CPU gets through in a night needs no GPU."""
OPEN_FILES = 4096
"""Enough for 256 seats."""
_FILES_A_SEAT = 8
"""A contribution and a result go each way, in each of two open syncs."""


@dataclass(frozen=True)
class Machine:
    card: str | None
    """The GPU that the node would use."""
    card_bytes: int
    cards: int
    memory_bytes: int
    disk_bytes: int
    """Free, or taken by this node's own state for the run."""
    open_files: int = OPEN_FILES
    """The hard limit, to which the node raises its own."""
    maker: str = "NVIDIA"
    """The card's."""

    @classmethod
    def survey(cls, device_name: str, home: Path, state: Path | None) -> Self:
        device = choose_device(device_name)
        return cls(
            None if device.type == "cpu" else gpu.name(device),
            gpu.total_bytes(device),
            torch.accelerator.device_count(),
            quotas.memory_bytes(),
            shutil.disk_usage(home).free + (_size_of(state) if state else 0),
            resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            gpu.maker(device),
        )


def size_of_model(spec: RunSpec) -> ModelSize:
    return size_of(model_config(spec))


def check_machine(
    machine: Machine, spec: RunSpec, size: ModelSize, settings: NodeSettings
) -> list[Finding]:
    return [
        _check_gpu(machine, spec, size, settings),
        _check_memory(machine, spec, size, settings),
        _check_disk(machine, spec, size, settings),
        _check_files(machine, spec),
    ]


def _check_files(machine: Machine, spec: RunSpec) -> Finding:
    needed = OPEN_FILES + _FILES_A_SEAT * max(spec.roster.seats - 256, 0)
    facts = f"{machine.open_files:,} may be open, and a full roster needs {needed:,}"
    if machine.open_files < needed:
        cure = "raise the hard limit: `ulimit -Hn`, Docker's --ulimit nofile, or LimitNOFILE"
        return warn("files", f"{facts}; {cure}")
    return ok("files", facts)


def _check_gpu(machine: Machine, spec: RunSpec, size: ModelSize, settings: NodeSettings) -> Finding:
    model = f"a model of {size.total:,} parameters"
    if spec.has_custom_model:
        return ok("gpu", "the node needs none: only the members' own code runs this model")
    if machine.card is None:
        if size.total < CPU_PARAMETERS:
            return ok("gpu", f"none is used; the CPU will do for {model}")
        if (seconds := _seconds_on_cpu(spec, size)) < CPU_SECONDS:
            return ok("gpu", f"none is used; this CPU alone would take about {duration(seconds)}")
        if settings.local.device == "cpu":
            return warn("gpu", f"a CPU is too slow for {model}; drop --device cpu")
        return fail(
            "gpu",
            f"torch {torch.__version__} sees no GPU, and a CPU is too slow for {model}; check "
            "nvidia-smi, give a container `--gpus all`, and use a CUDA build of torch",
        )
    if settings.gpus > machine.cards:
        return fail("gpu", f"this machine has {machine.cards} GPU(s); lower --gpus")
    has = f"{machine.card} has {_gib(machine.card_bytes)}"
    plain, least = _gpu_bytes(spec, size, settings)
    if machine.card_bytes < least:
        cure = "use a larger card, or shard the model over more with --gpus"
        return fail("gpu", f"{has}, and this run needs about {_gib(least)}; {cure}")
    if machine.maker != "NVIDIA":
        untried = f"{machine.maker}'s GPUs have never been tested"
        return warn("gpu", f"{has}, but {untried}; if it fails, use --device cpu")
    if spec.sharding and settings.role is RoleName.MINER and settings.gpus == 1 < machine.cards:
        return warn(
            "gpu",
            f"this run is meant to be sharded, and one of {machine.cards} GPUs is used; "
            f"add --gpus {machine.cards}, unless the others have their own miners",
        )
    if machine.card_bytes < plain:
        return ok("gpu", f"{has}: enough with activation checkpointing, which starts by itself")
    return ok("gpu", f"{has}; this run needs about {_gib(plain)}")


def _seconds_on_cpu(spec: RunSpec, size: ModelSize) -> float:
    """For the whole run, at six operations for each weight and token. Only a run of `epochs` has a
    set amount of work."""
    if not (spec.epochs and spec.data.rows):
        return math.inf
    tokens = spec.epochs * spec.data.rows * spec.inner.sequence_length
    return 6 * size.total * tokens / cpu_flops(torch.get_num_threads())


def _gpu_bytes(spec: RunSpec, size: ModelSize, settings: NodeSettings) -> tuple[int, int]:
    """The memory needed at full speed, and with the most frugal settings."""
    if settings.role is RoleName.VALIDATOR:
        needed = validator_gpu_bytes(spec, size, settings.gpus)
        return needed, needed
    thrifty = replace(settings.local, micro_batch=None, activation_checkpointing=True)
    plain = estimate(size, spec.inner, settings.local, gpus=settings.gpus)
    return plain.device, estimate(size, spec.inner, thrifty, gpus=settings.gpus).device


def _check_memory(
    machine: Machine, spec: RunSpec, size: ModelSize, settings: NodeSettings
) -> Finding:
    needed = host_bytes(spec, size, settings.role, gpus=settings.gpus if machine.card else 0)
    needed += 2 * 4 * size.parameters if settings.publish_weights else 0
    facts = f"{_gib(machine.memory_bytes)} here, and this run needs about {_gib(needed)}"
    if machine.memory_bytes < needed:
        return fail("memory", f"{facts}; use a machine with more, or raise the container's limit")
    return ok("memory", facts)


def _check_disk(
    machine: Machine, spec: RunSpec, size: ModelSize, settings: NodeSettings
) -> Finding:
    needed, cache = disk_bytes(spec, size, settings.role), int(settings.data_cache_gb * 2**30)
    needed += 4 * size.parameters if settings.publish_weights else 0
    facts = (
        f"{_gib(machine.disk_bytes)} for us in {settings.home}, and this run needs about "
        f"{_gib(needed)}, and up to {_gib(cache)} for data"
    )
    if machine.disk_bytes < needed:
        return fail("disk", f"{facts}; free some space, rent a larger disk, or change --home")
    if machine.disk_bytes < needed + cache:
        return warn("disk", f"{facts}; lower --data-cache-gb, or free some space")
    return ok("disk", facts)


def _size_of(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # a running node removes files as we go
            total += path.stat().st_size
    return total


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
