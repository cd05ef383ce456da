"""The inner steps' settings. Importing this does not import torch."""

import math
from dataclasses import dataclass
from typing import Literal

MAX_BATCH_SIZE = 2**16
MAX_SEQUENCE_LENGTH = 2**20
MAX_PAGE_TOKENS = 2**25
MAX_ROUNDS = 10**9


@dataclass(frozen=True)
class InnerConfig:
    """The run's inner optimizer and batch: the same for every miner."""

    optimizer: Literal["muon", "adamw", "kron"] = "kron"
    """`kron` is the linear step. It alone can be replayed, so the others need trusted members."""
    learning_rate: float = 0.012
    betas: tuple[float, float] = (0.9, 0.95)
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    """Decoupled, and on matrices only: never on norms and biases."""
    clip_norm: float | None = 1.0
    batch_size: int = 8
    """Sequences in a page. A page is one inner step's batch."""
    sequence_length: int = 64
    muon_momentum: float = 0.95

    def __post_init__(self) -> None:
        _check_choice("optimizer", self.optimizer, ("muon", "adamw", "kron"))
        _check_range("learning_rate", self.learning_rate, 1e-12, 1)
        if len(self.betas) != 2:
            raise ValueError(f"betas is {self.betas}; give two numbers, such as [0.9, 0.95]")
        for beta in self.betas:
            _check_range("one of betas", beta, 0, 0.999999)
        _check_range("epsilon", self.epsilon, 1e-30, 1)
        _check_range("weight_decay", self.weight_decay, 0, 1)
        if self.clip_norm is not None and not 0 < self.clip_norm < math.inf:
            raise ValueError(
                f"clip_norm is {self.clip_norm}; give a positive number, or null for no clipping"
            )
        _check_range("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        _check_range("sequence_length", self.sequence_length, 1, MAX_SEQUENCE_LENGTH)
        _check_range("batch_size times sequence_length", self.page_tokens, 1, MAX_PAGE_TOKENS)
        _check_range("muon_momentum", self.muon_momentum, 0, 0.999999)

    @property
    def page_tokens(self) -> int:
        """Tokens that one inner step predicts."""
        return self.batch_size * self.sequence_length

    @property
    def has_dropout(self) -> bool:
        """The linear step must be repeatable, and masks differ between kinds of device."""
        return self.optimizer != "kron"


@dataclass(frozen=True)
class RateSchedule:
    """The share of the learning rate in each round, so that fast and slow miners agree on it."""

    warmup_rounds: int = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    decay_rounds: int = 0
    """Rounds over which the rate falls to `final_share`, where it then stays."""
    final_share: float = 0.1
    hold_rounds: int = 0
    """Rounds at the full rate between the warm-up and the decay."""

    def __post_init__(self) -> None:
        _check_choice("decay", self.decay, ("constant", "linear", "cosine"))
        _check_range("warmup_rounds", self.warmup_rounds, 0, MAX_ROUNDS)
        _check_range("hold_rounds", self.hold_rounds, 0, MAX_ROUNDS)
        _check_range("decay_rounds", self.decay_rounds, int(self.decay != "constant"), MAX_ROUNDS)
        _check_range("final_share", self.final_share, 0, 1)

    def share(self, round: float) -> float:
        """Rounds count from 1. The warm-up's last round has the full rate."""
        round = max(round, 1)
        if round < self.warmup_rounds:
            return round / self.warmup_rounds
        decayed = round - self.warmup_rounds - self.hold_rounds
        if self.decay == "constant" or decayed <= 0:
            return 1.0
        progress = min(decayed / self.decay_rounds, 1.0)
        left = 1 - progress if self.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.final_share + (1 - self.final_share) * left


@dataclass(frozen=True)
class LocalConfig:
    """What each operator chooses. None of it changes what is computed, beyond rounding."""

    device: str = "auto"
    micro_batch: int | None = None
    """Sequences in one forward pass. With none, as many as fit."""
    compile: bool | None = None
    """With none, on CUDA devices where the machine has what that takes."""
    activation_checkpointing: bool = False

    def __post_init__(self) -> None:
        if self.micro_batch is not None:
            _check_range("micro_batch", self.micro_batch, 1, MAX_BATCH_SIZE)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name} is {value}; choose a value from {low} to {high}")


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; choose one of {', '.join(choices)}")
