"""The inner steps' settings for a model and a budget: batch, rate, warm-up and decay."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from node.owner.planning.efficiency import BENCHMARK_STEPS
from node.owner.recipes.recipe import StepSchedule
from protocol.spec import RunSpec
from protocol.training.config import MAX_SEQUENCE_LENGTH
from protocol.training.linear_step import peak_rate
from protocol.training.memory import ModelSize

EPOCHS = 3
"""Of chats, or of a pretrained model's text, with no budget given."""
WEIGHT_DECAY = 0.1
PRETRAINED_WEIGHT_DECAY = 0.01

_WARMUP_STEPS = 1000
_FEWEST_TUNED_STEPS = 60
"""No shorter run was measured, so none gets a higher rate."""
_PRETRAINED_SHARE = 0.011
"""Of `peak_rate`. The best was 2.5e-4, for 256 steps of a model 128 wide."""
_LORA_SHARE = 0.5
"""Likewise: 0.012, for 60 steps of a model 576 wide, with a `lora_alpha` of 16."""


def inner_defaults(size: ModelSize, context: int | None, pretrained: bool) -> dict[str, Any]:
    return {
        "optimizer": "kron",
        "weight_decay": PRETRAINED_WEIGHT_DECAY if pretrained else WEIGHT_DECAY,
        "sequence_length": min(context or 2048, 2048, 2 ** size.width.bit_length()),
    }


def learning_rate(spec: RunSpec, size: ModelSize, steps: int) -> float:
    """For a run in which a miner takes so many steps."""
    if spec.inner.optimizer != "kron":
        # The usual rates of fine-tuning; or the demo's, falling with the width as muP has it.
        rate = 3e-4 if spec.lora else 1e-4 if spec.start_from else 0.012 * min(128 / size.width, 1)
        return float(f"{rate:.1g}")
    rate = peak_rate(max(steps, _FEWEST_TUNED_STEPS), size.width)
    if lora := spec.lora:
        # An adapter is alpha times the product of two matrices, and each grows with the rate.
        alpha = lora.lora_alpha * (math.sqrt(lora.r) if lora.use_rslora else 1)
        rate *= _LORA_SHARE * math.sqrt(16 / alpha)
    elif spec.start_from:
        rate *= _PRETRAINED_SHARE
    # Under muP the blocks' matrices get only a share of the rate, and it is theirs that must fit.
    return float(f"{min(rate / (spec.model.get('kernel_rate_scale') or 1), 1):.2g}")


def length_for(lengths: npt.NDArray[np.int64], context: int | None) -> int:
    """A sequence length that holds the longest example, and enough usual ones to pack well."""
    wanted = max(int(lengths.max()) - 1, 2 * float(lengths.mean()))
    return min(1 << math.ceil(math.log2(wanted)), context or MAX_SEQUENCE_LENGTH)


def global_batch(tokens: float) -> float:
    """Tokens in one step of data-parallel training. The batch that a run can use grows about as the
    root of its budget: this gives 0.6M for 2.5B tokens, and 3.8M for 100B."""
    return min(12 * math.sqrt(tokens), tokens / BENCHMARK_STEPS)


def batch_size(size: ModelSize, sequence_length: int, wanted: float, most: float) -> int:
    """The largest power of two within `wanted` tokens, as far as that is efficient, and `most`."""
    # Under the lower bound, the optimizer's step would cost as much as the passes.
    tokens = min(max(min(wanted, size.total / 1024), 8 * size.width), most)
    return 1 << max(math.floor(math.log2(tokens / sequence_length)), 0)


def own_schedule(rounds: int, steps_per_round: int) -> dict[str, Any]:
    """A short warm-up, then a linear decay towards zero that ends with the run. A warm-up of one
    round is none, since its last round has the full rate."""
    steps = min(_WARMUP_STEPS, rounds * steps_per_round // 20)
    warmup = max(min(math.ceil(steps / steps_per_round), rounds // 4), 1)
    final_share = float(f"{min(1 / rounds, 0.1):.1g}")
    return {"warmup_rounds": warmup, "decay": "linear", "final_share": final_share}


def stretched(schedule: StepSchedule, steps: int) -> StepSchedule:
    """A source's schedule for a run of another length. The warm-up stays if it leaves room."""
    if schedule.total is None or schedule.total <= schedule.warmup:
        return replace(schedule, total=steps)
    warmup = min(schedule.warmup, steps // 4)
    scale = (steps - warmup) / (schedule.total - schedule.warmup)
    hold, decay = int(schedule.hold * scale), math.ceil(schedule.decay_steps * scale)
    return replace(schedule, warmup=warmup, hold=hold, decay_steps=decay, total=steps)
