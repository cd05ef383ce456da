"""What a planned run takes, by arithmetic. The fields are the keys of `node plan --json`."""

import math
from dataclasses import dataclass
from typing import Self

from node.owner.planning.hardware import CPU
from node.owner.planning.plan import Plan
from node.owner.recipes.footprint import disk_bytes, host_bytes, miner_disk_bytes
from node.owner.recipes.needs import validator_gpu_bytes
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
    """`dense`, the only one."""
    bits: int
    result_bits: int
    blocks_per_round: int
    rounds: int | None
    steps_per_round: int
    outer_steps: int | None
    """Of the whole run."""
    seconds_per_outer_step: float
    """While miners train."""
    catch_up_seconds: float
    """A newcomer's, on a miner's link."""
    global_batch_tokens: int
    tokens: int | None
    days: float | None
    epochs: float | None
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
    validator_gpus: int
    validator_gpu_bytes: int
    """On each."""
    validator_host_bytes: int
    validator_disk_bytes: int
    hub_bytes_per_day: int
    hub_bytes_stored: int
    """With the frozen base; and the corpus, if its size is known."""
    corpus_bytes: int | None

    @classmethod
    def of(cls, plan: Plan, corpus: Corpus | None = None, price: float | None = None) -> Self:
        spec, size, fleet = plan.spec, plan.request.size, plan.request.fleet
        hub, blocks = hub_plan(spec, size.parameters), spec.blocks_per_round
        traffic, outer_steps = plan.traffic, plan.outer_steps_per_round
        gpus = 0 if fleet.card_for(size) == CPU else fleet.gpus_per_miner
        miner, validator = RoleName.MINER, RoleName.VALIDATOR
        days = spec.rounds * blocks / DAY_BLOCKS if spec.rounds else None
        validator_gpus = fleet.validator_gpus(spec, size)
        gpu_hours = days and 24 * days * (plan.miners * fleet.gpus_per_miner + validator_gpus)
        checkpointing = not fleet.holds(spec, size, checkpointing=False)
        return cls(
            parameters=size.total,
            trainable_parameters=size.parameters,
            miners=plan.miners,
            gpu=card.name if (card := fleet.card_for(size)) else None,
            tokens_per_second=plan.tokens_per_second,
            codec="dense",
            bits=spec.update.bits,
            result_bits=spec.update.result_bits,
            blocks_per_round=blocks,
            rounds=spec.rounds,
            steps_per_round=plan.steps_per_round,
            outer_steps=math.ceil(spec.rounds * outer_steps) if spec.rounds else None,
            seconds_per_outer_step=plan.outer_seconds,
            catch_up_seconds=plan.catch_up_seconds,
            global_batch_tokens=plan.miners * spec.inner.page_tokens,
            tokens=plan.tokens or None,
            days=days,
            epochs=plan.tokens / corpus.tokens if corpus and plan.tokens else None,
            efficiency=plan.efficiency,
            gpu_hours=gpu_hours,
            cost=gpu_hours * price if gpu_hours and price is not None else None,
            miner_down_bytes=round(outer_steps * traffic.down),
            miner_up_bytes=round(outer_steps * traffic.up),
            miner_gpu_bytes=fleet.gpu_bytes(spec, size, checkpointing=checkpointing),
            miner_host_bytes=host_bytes(spec, size, miner, gpus=gpus, outer_steps=outer_steps),
            miner_disk_bytes=miner_disk_bytes(spec, size, outer_steps),
            coordinator_down_bytes=round(outer_steps * traffic.validator_down),
            coordinator_up_bytes=hub.bytes_per_day * blocks // DAY_BLOCKS,
            validator_down_bytes=round(outer_steps * traffic.validator_down),
            validator_gpus=validator_gpus,
            validator_gpu_bytes=validator_gpu_bytes(spec, size, validator_gpus),
            validator_host_bytes=host_bytes(
                spec, size, validator, gpus=min(gpus, validator_gpus), outer_steps=outer_steps
            ),
            validator_disk_bytes=disk_bytes(spec, size, validator, outer_steps),
            hub_bytes_per_day=hub.bytes_per_day,
            hub_bytes_stored=hub.bytes_stored + size.base_bytes + (corpus.size if corpus else 0),
            corpus_bytes=corpus.size if corpus else None,
        )
