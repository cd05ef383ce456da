"""The inner steps' settings for a model and a budget: batch, rates, warm-up and decay."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from node.owner.recipes.recipe import StepSchedule
from protocol.training.config import MAX_SEQUENCE_LENGTH
from protocol.training.memory import ModelSize

PRETRAINED_RATE = 1e-4
LORA_RATE = 3e-4
EPOCHS = 3
"""Of chats, with no budget given."""
WEIGHT_DECAY = 0.1
PRETRAINED_WEIGHT_DECAY = 0.01
FINAL_SHARE = 0.1

FEWEST_STEPS = 1500
"""In a whole run: as many as the quality benchmark takes."""
_WARMUP_STEPS = 1000
_WARMUP_ROUNDS = 3
"""The rate changes only between rounds, so a shorter warm-up would hardly be one."""


def inner_defaults(size: ModelSize, context: int | None, pretrained: bool) -> dict[str, Any]:
    # The demo's measured rate, falling with the width as muP has it.
    rate = float(f"{0.012 * min(128 / size.width, 1):.1g}")
    return {
        "optimizer": "kron",
        "learning_rate": PRETRAINED_RATE if pretrained else rate,
        "weight_decay": PRETRAINED_WEIGHT_DECAY if pretrained else WEIGHT_DECAY,
        "sequence_length": min(context or 2048, 2048, 2 ** size.width.bit_length()),
    }


def length_for(lengths: npt.NDArray[np.int64], context: int | None) -> int:
    """A sequence length that holds the longest example, and enough usual ones to pack well."""
    wanted = max(int(lengths.max()) - 1, 2 * float(lengths.mean()))
    return min(1 << math.ceil(math.log2(wanted)), context or MAX_SEQUENCE_LENGTH)


def global_batch(tokens: float) -> float:
    """Tokens in one step of all miners together. The batch that a run can use grows about as the
    root of its budget: this gives 0.6M for 2.5B tokens, and 3.8M for 100B."""
    return min(12 * math.sqrt(tokens), tokens / FEWEST_STEPS)


def batch_size(size: ModelSize, sequence_length: int, share: float, most: float) -> int:
    """The power of two nearest to a miner's `share` of the global batch, within `most` tokens."""
    # Under the lower bound, the optimizer's step would cost as much as the passes.
    tokens = max(min(share, size.total / 1024), 8 * size.width)
    nearest = round(math.log2(tokens / sequence_length))
    return 1 << max(min(nearest, math.floor(math.log2(most / sequence_length))), 0)


def own_schedule(rounds: int, steps_per_round: int, pretrained: bool) -> dict[str, Any]:
    """A warm-up, then a linear decay that ends with the run."""
    steps = min(_WARMUP_STEPS, rounds * steps_per_round // 20)
    warmup = max(math.ceil(steps / steps_per_round), 0 if pretrained else _WARMUP_ROUNDS)
    warmup = min(warmup, max(rounds // 4, 1))
    return {"warmup_rounds": warmup, "decay": "linear", "final_share": FINAL_SHARE}


def stretched(schedule: StepSchedule, steps: int) -> StepSchedule:
    """A source's schedule for a run of another length. The warm-up stays if it leaves room."""
    if schedule.total is None or schedule.total <= schedule.warmup:
        return replace(schedule, total=steps)
    warmup = min(schedule.warmup, steps // 4)
    scale = (steps - warmup) / (schedule.total - schedule.warmup)
    hold, decay = int(schedule.hold * scale), math.ceil(schedule.decay_steps * scale)
    return replace(schedule, warmup=warmup, hold=hold, decay_steps=decay, total=steps)
