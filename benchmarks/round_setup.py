"""A case of the round benchmark."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from protocol.training.model.causal_lm import parse_config, shapes
from protocol.update.config import Bits, UpdateConfig

MINERS = 4
PATIENCE_SECONDS = 900

_LLAMA = {"model_type": "llama", "max_position_embeddings": 64, "tie_word_embeddings": False}
_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
MODELS = {"1M": (256, 128, 448, 4), "5M": (256, 256, 768, 6), "25M": (32_000, 256, 768, 10)}


@dataclass(frozen=True)
class Setup:
    size: str = "25M"
    megabits: float = 20.0
    """Of each miner's link, each way."""
    bits: Bits = 1
    result_bits: Bits = 1
    round_seconds: int = 60
    rounds: int = 1
    latency_ms: int = 0
    """One way, between two miners."""
    loss_percent: int = 0
    odd_one: Literal["slow", "real", "new", "killed"] | None = None
    """The last miner has a quarter of the link, or a real trainer, or joins as the measurement
    begins, or is killed then and started again."""
    validators: int = 1
    coordinators: int = 1

    @property
    def model(self) -> dict[str, Any]:
        return _LLAMA | dict(zip(_KEYS, MODELS[self.size], strict=True), num_attention_heads=4)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, shapes(parse_config(self.model)).values()))

    @property
    def returns(self) -> bool:
        return self.odd_one in ("new", "killed")

    @property
    def update(self) -> UpdateConfig:
        return UpdateConfig(bits=self.bits, result_bits=self.result_bits)
