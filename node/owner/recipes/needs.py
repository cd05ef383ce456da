"""What a run asks of a miner's machine and link, by arithmetic."""

from dataclasses import dataclass, replace

from rich.filesize import decimal

from node.owner.recipes import footprint
from node.system.settings import RoleName
from protocol.spec import RunSpec
from protocol.training.config import LocalConfig
from protocol.training.memory import ModelSize, estimate

BLOCK_SECONDS = 12
SHARDED_GPUS = 8
CPU_PARAMETERS = 100_000_000
"""From this size on, a CPU does too little in a round to earn."""


@dataclass(frozen=True)
class Needs:
    """Memory is for one sequence a pass. Traffic is for one round with every seat taken."""

    gpu_bytes: int
    gpu_bytes_checkpointing: int
    gpu_bytes_sharded: int
    """On each of `SHARDED_GPUS`."""
    host_bytes: int
    host_bytes_cpu: int
    """With no GPU."""
    disk_bytes: int
    contribution_bytes: int
    download_bytes: int
    upload_bytes: int
    link_bits_per_second: int
    coordinator_download_bytes: int
    coordinator_link_bits_per_second: int

    @classmethod
    def of(cls, spec: RunSpec, size: ModelSize) -> "Needs":
        local, update, seats = LocalConfig(), spec.update, spec.roster.seats
        plain = estimate(size, spec.inner, local)
        thrifty = estimate(size, spec.inner, replace(local, activation_checkpointing=True))
        contribution = update.contribution_bytes(size.parameters)
        # A reducer pulls its share of every contribution, which adds up to one; then the result.
        all_reduce = contribution + update.result_bytes(size.parameters)
        collect, reduce = spec.deadlines.collect, spec.deadlines.reduce
        return cls(
            gpu_bytes=plain.device,
            gpu_bytes_checkpointing=thrifty.device,
            gpu_bytes_sharded=estimate(size, spec.inner, local, gpus=SHARDED_GPUS).device,
            host_bytes=footprint.host_bytes(spec, size),
            host_bytes_cpu=footprint.host_bytes(spec, size, gpus=0),
            disk_bytes=footprint.miner_disk_bytes(spec, size),
            contribution_bytes=contribution,
            download_bytes=all_reduce,
            upload_bytes=contribution + all_reduce,
            link_bits_per_second=max(_rate(contribution, collect), _rate(all_reduce, reduce)),
            coordinator_download_bytes=seats * contribution,
            coordinator_link_bits_per_second=_rate(seats * contribution, collect),
        )

    def describe(self) -> dict[str, str]:
        return {
            "GPU memory": f"{_memory(self.gpu_bytes)}; {_memory(self.gpu_bytes_checkpointing)} "
            f"with activation checkpointing; {_memory(self.gpu_bytes_sharded)} on each of "
            f"{SHARDED_GPUS} GPUs",
            "Host memory": f"{_memory(self.host_bytes)}; "
            f"{_memory(self.host_bytes_cpu)} with no GPU",
            "Disk": f"{_memory(self.disk_bytes)} at most, and the token shards",
            "Contribution": decimal(self.contribution_bytes),
            "A miner's round": f"{decimal(self.download_bytes)} down, "
            f"{decimal(self.upload_bytes)} up; "
            f"needs {_link(self.link_bits_per_second)} each way",
            "A coordinator's": f"{decimal(self.coordinator_download_bytes)} down from a full "
            f"roster; needs {_link(self.coordinator_link_bits_per_second)}",
        }


def describe_trainable(spec: RunSpec, size: ModelSize) -> dict[str, str]:
    if not size.frozen:
        return {}
    adapters = f", in LoRA adapters of rank {spec.lora.r}" if spec.lora else ""
    return {
        "Trained": f"{size.parameters:,} parameters ({size.parameters / size.total:.2%}){adapters}",
        "Frozen": f"{size.frozen:,} in {spec.base.dtype}: {decimal(size.base_bytes)}, which each "
        "node fetches once",
    }


def validator_gpu_bytes(spec: RunSpec, size: ModelSize) -> int:
    """It replays miners, and so needs what they do."""
    return estimate(size, spec.inner, LocalConfig(activation_checkpointing=True)).device


def disk_bytes(spec: RunSpec, size: ModelSize, role: RoleName) -> int:
    """Without the data."""
    is_miner = role is RoleName.MINER
    return (footprint.miner_disk_bytes if is_miner else footprint.validator_disk_bytes)(spec, size)


def _rate(size: int, blocks: int) -> int:
    return 8 * size // (blocks * BLOCK_SECONDS)


def _memory(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"


def _link(bits_per_second: int) -> str:
    return f"{max(bits_per_second / 1e6, 0.1):,.1f} Mbit/s"
