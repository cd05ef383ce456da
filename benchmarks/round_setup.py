"""What both sides of the round benchmark have in common."""

import math
from dataclasses import dataclass
from typing import Any

from protocol.training.model.causal_lm import parse_config, shapes

MINERS = 4
CROWD = 32
"""The miners of the case in which the coordinator's link is the one that is shaped."""
WARM_UP_ROUNDS = 1
"""Not measured: they open connections and touch memory for the first time."""
PATIENCE_SECONDS = 900

_LLAMA = {"model_type": "llama", "max_position_embeddings": 64, "tie_word_embeddings": False}
_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
MODELS = {"1M": (256, 128, 448, 4), "25M": (32_000, 256, 768, 10)}


@dataclass(frozen=True)
class Setup:
    size: str
    megabits: float | None
    """Of each miner's link, each way. With none, all peers are on loopback."""
    rounds: int
    validators: int = 1
    coordinators: int = 1

    @property
    def model(self) -> dict[str, Any]:
        return _LLAMA | dict(zip(_KEYS, MODELS[self.size], strict=True), num_attention_heads=4)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, shapes(parse_config(self.model)).values()))
