"""What a run asks of a miner's machine and link, by arithmetic."""

from dataclasses import dataclass, replace

from rich.filesize import decimal

from node.owner.recipes import footprint
from node.owner.recipes.traffic import Traffic, closing_outer_steps
from protocol.spec import RunSpec
from protocol.training.config import LocalConfig
from protocol.training.memory import CONTEXT_BYTES, ModelSize, estimate, pass_bytes

BLOCK_SECONDS = 12
SHARDED_GPUS = 8
CPU_PARAMETERS = 100_000_000
"""From this size on, a CPU does too little in a round to earn."""


@dataclass(frozen=True)
class Needs:
    """Memory is for one sequence a pass. Traffic is for one outer step with every seat taken,
    and a link is the slowest on which the outer step that closes a round is in time.
    """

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
    def of(cls, spec: RunSpec, size: ModelSize, outer_steps: float | None = None) -> "Needs":
        """`outer_steps` are those of a round, if the fleet is known."""
        local, update = LocalConfig(), spec.update
        plain = estimate(size, spec.inner, local)
        thrifty = estimate(size, spec.inner, replace(local, activation_checkpointing=True))
        validators = len(spec.coordinators) or 1
        traffic = Traffic.of(update, size.parameters, spec.roster.seats, validators)
        seconds = spec.deadlines.collect * BLOCK_SECONDS / closing_outer_steps(update)
        return cls(
            gpu_bytes=plain.device,
            gpu_bytes_checkpointing=thrifty.device,
            gpu_bytes_sharded=estimate(size, spec.inner, local, gpus=SHARDED_GPUS).device,
            host_bytes=footprint.host_bytes(spec, size, outer_steps=outer_steps),
            host_bytes_cpu=footprint.host_bytes(spec, size, gpus=0, outer_steps=outer_steps),
            disk_bytes=footprint.miner_disk_bytes(spec, size, outer_steps),
            contribution_bytes=update.contribution_bytes(size.parameters),
            download_bytes=traffic.down,
            upload_bytes=traffic.up,
            link_bits_per_second=int(8 * traffic.up / seconds),
            coordinator_download_bytes=traffic.validator_down,
            coordinator_link_bits_per_second=int(8 * traffic.validator_down / seconds),
        )

    def describe(self) -> dict[str, str]:
        return {
            "GPU memory": f"{_memory(self.gpu_bytes)}; {_memory(self.gpu_bytes_checkpointing)} "
            f"with activation checkpointing; {_memory(self.gpu_bytes_sharded)} on each of "
            f"{SHARDED_GPUS} GPUs",
            "Host memory": f"{_memory(self.host_bytes)}; "
            f"{_memory(self.host_bytes_cpu)} with no GPU",
            "Disk": f"{_memory(self.disk_bytes)} at most, and the token shards",
            "An outer step": f"a miner moves {decimal(self.download_bytes)} down and "
            f"{decimal(self.upload_bytes)} up, and a validator "
            f"{decimal(self.coordinator_download_bytes)} down",
            "Slowest link": f"{_link(self.link_bits_per_second)} each way for a miner, and "
            f"{_link(self.coordinator_link_bits_per_second)} for a validator",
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


def validator_gpu_bytes(spec: RunSpec, size: ModelSize, gpus: int = 1) -> int:
    """On each GPU. To replay miners it needs what they do, and on several GPUs it is their trainer.
    Otherwise it only measures the loss."""
    if spec.is_replayed or gpus > 1:
        local = LocalConfig(activation_checkpointing=True)
        return estimate(size, spec.inner, local, gpus=gpus).device
    one_row = pass_bytes(size, 1, spec.inner.sequence_length, checkpointing=True)
    return 4 * size.parameters + size.base_bytes + one_row + CONTEXT_BYTES


def _memory(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"


def _link(bits_per_second: int) -> str:
    return f"{max(bits_per_second / 1e6, 0.1):,.1f} Mbit/s"
