"""The codec's and the outer step's settings. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class UpdateConfig:
    codec: Literal["dense", "sparse"] = "dense"
    bits: Literal[1, 2, 4, 8, 16] = 2
    """Bits for each value of a contribution."""
    k: int = 64
    """How many of every 4,096 values the sparse codec sends."""
    result_bits: Literal[1, 2, 4, 8, 16] = 4
    """Bits for each value of a reduced part."""
    feedback_decay: float = 0.95
    outer_rate: float = 0.8
    outer_momentum: float = 0.6
    parts: int | None = None
    """About how many parts a contribution has, at most 1,024. By default the size decides."""
