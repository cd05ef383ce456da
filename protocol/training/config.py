"""The inner steps' settings. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class InnerConfig:
    """The run's inner optimizer and batch: the same for every miner."""

    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float = 0.012
    betas: tuple[float, float] = (0.9, 0.95)
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float | None = 1.0
    batch_size: int = 8
    """Sequences in a page. A page is one inner step's batch."""
    sequence_length: int = 64


@dataclass(frozen=True)
class RateSchedule:
    """The share of the learning rate in each round, so that fast and slow miners agree on it."""

    warmup_rounds: int = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    decay_rounds: int = 0
    """Rounds after the warm-up over which the rate falls to `final_share`."""
    final_share: float = 0.1


@dataclass(frozen=True)
class LocalConfig:
    """What each operator chooses. None of it changes what is computed, beyond rounding."""

    device: str = "auto"
    micro_batch: int | None = None
    compile: bool = False
    activation_checkpointing: bool = False
