"""What a planned run takes, by arithmetic. The fields are the keys of `node plan --json`."""

from dataclasses import dataclass
from typing import Self

from node.owner.planning.planner import Plan
from node.owner.recipes.needs import BLOCK_SECONDS, disk_bytes, validator_gpu_bytes
from node.system.settings import RoleName
from protocol.spec.hub_plan import DAY_BLOCKS, hub_plan


@dataclass(frozen=True)
class Corpus:
    tokens: float
    """Those to train on."""
    size: int
    """Bytes of all shards."""
    shard_tokens: int
    """In the largest shard."""


@dataclass(frozen=True)
class Forecast:
    """With every seat taken and no round skipped. Up and down are bytes in one round."""

    parameters: int
    trainable_parameters: int
    miners: int
    gpu: str | None
    tokens_per_second: float
    """One miner's."""
    codec: str
    blocks_per_round: int
    rounds: int | None
    steps_per_round: int
    global_batch_tokens: int
    tokens: int | None
    days: float | None
    epochs: float | None
    overlap: float
    """The share of a round that has passed when the last round's result is applied."""
    efficiency: float
    gpu_hours: float | None
    """Of the miners and one coordinator."""
    cost: float | None

    miner_down_bytes: int
    miner_up_bytes: int
    miner_gpu_bytes: int
    miner_host_bytes: int
    miner_disk_bytes: int
    coordinator_down_bytes: int
    coordinator_up_bytes: int
    validator_down_bytes: int
    validator_gpu_bytes: int
    validator_host_bytes: int
    validator_disk_bytes: int
    hub_bytes_per_day: int
    hub_bytes_stored: int
    """With the frozen base; and the corpus, if its size is known."""
    corpus_bytes: int | None

    @classmethod
    def of(cls, plan: Plan, corpus: Corpus | None = None, price: float | None = None) -> Self:
        spec, size, fleet = plan.spec, plan.request.size, plan.request.fleet
        needs, hub = plan.needs, hub_plan(spec, size.parameters)
        seats, blocks = spec.roster.seats, spec.blocks_per_round
        days = spec.rounds * blocks / DAY_BLOCKS if spec.rounds else None
        gpu_hours = days and 24 * days * (plan.miners * fleet.gpus_per_miner + 1)
        audited = min(spec.incentives.audits, seats) * needs.contribution_bytes
        checkpointing = not fleet.holds(spec, size, checkpointing=False)
        return cls(
            parameters=size.total,
            trainable_parameters=size.parameters,
            miners=plan.miners,
            gpu=card.name if (card := fleet.card_for(size)) else None,
            tokens_per_second=plan.tokens_per_second,
            codec="dense",
            blocks_per_round=blocks,
            rounds=spec.rounds,
            steps_per_round=plan.steps_per_round,
            global_batch_tokens=plan.miners * spec.inner.page_tokens,
            tokens=plan.tokens or None,
            days=days,
            epochs=plan.tokens / corpus.tokens if corpus and plan.tokens else None,
            overlap=plan.phases.until_applied / (blocks * BLOCK_SECONDS),
            efficiency=plan.efficiency,
            gpu_hours=gpu_hours,
            cost=gpu_hours * price if gpu_hours and price is not None else None,
            miner_down_bytes=needs.download_bytes,
            miner_up_bytes=needs.upload_bytes,
            miner_gpu_bytes=fleet.gpu_bytes(spec, size, checkpointing=checkpointing),
            miner_host_bytes=fleet.host_bytes(spec, size),
            miner_disk_bytes=disk_bytes(spec, size, RoleName.MINER),
            coordinator_down_bytes=needs.coordinator_download_bytes,
            coordinator_up_bytes=hub.bytes_per_day * blocks // DAY_BLOCKS,
            validator_down_bytes=spec.update.result_bytes(size.parameters) + audited,
            validator_gpu_bytes=validator_gpu_bytes(spec, size),
            validator_host_bytes=needs.host_bytes,
            validator_disk_bytes=disk_bytes(spec, size, RoleName.VALIDATOR),
            hub_bytes_per_day=hub.bytes_per_day,
            hub_bytes_stored=hub.bytes_stored + size.base_bytes + (corpus.size if corpus else 0),
            corpus_bytes=corpus.size if corpus else None,
        )
