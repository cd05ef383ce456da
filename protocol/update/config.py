"""The settings of a sync. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal

from protocol.update import sizes

Bits = Literal[1, 2, 4, 8, 16]


@dataclass(frozen=True)
class UpdateConfig:
    bits: Bits = 2
    """Bits for each value of a contribution."""
    result_bits: Bits = 2
    """Bits for each value of a result."""
    fragments: int = 4
    """The model syncs in this many fragments, one after the other."""
    steps_per_sync: int = 1
    """The fewest inner steps between two syncs. More saves traffic, and costs efficiency."""
    result_norm: float = 0.5
    """A result is lengthened to at least this share of a member's norm."""
    outer_rate: float = 1.0
    outer_momentum: float = 0.3
    lookahead: float = 0.3
    """Miners train this many momenta ahead of the global weights, to make up for the delay."""
    parts: int | None = None
    """About how many pieces the stored state has, at most 1,024. By default the size decides."""

    def __post_init__(self) -> None:
        widths = "1, 2, 4, 8 or 16"
        rules = {
            "bits": (self.bits in sizes.BITS, widths),
            "result_bits": (self.result_bits in sizes.BITS, widths),
            "fragments": (
                1 <= self.fragments <= sizes.MAX_FRAGMENTS,
                f"1 to {sizes.MAX_FRAGMENTS}",
            ),
            "steps_per_sync": (1 <= self.steps_per_sync <= 2**20, "1 to 1,048,576"),
            "result_norm": (0 <= self.result_norm <= 2, "a share from 0 to 2"),
            "outer_rate": (0 < self.outer_rate <= 4, "a rate above 0 and at most 4"),
            "outer_momentum": (0 <= self.outer_momentum < 1, "0, or a share below 1"),
            "lookahead": (0 <= self.lookahead <= 4, "0 to 4"),
            "parts": (
                self.parts is None or 1 <= self.parts <= sizes.MAX_PIECES,
                f"1 to {sizes.MAX_PIECES}, or leave it out",
            ),
        }
        for name, (holds, cure) in rules.items():
            if not holds:
                raise ValueError(f"{name} is {getattr(self, name)!r}; use {cure}")

    def piece_length(self, size: int) -> int:
        """The bytes of so many weights and their outer momentum."""
        return sizes.HEADER_BYTES + size * (8 if self.outer_momentum else 4)

    def contribution_bytes(self, parameters: int) -> int:
        """About what a member sends in one outer step, if the model's rows are wide."""
        return _rounded_bytes(parameters, self.bits)

    def result_bytes(self, parameters: int) -> int:
        """Likewise, what the results of one outer step take."""
        return _rounded_bytes(parameters, self.result_bits)

    def state_bytes(self, parameters: int) -> int:
        """What all pieces of the global state take."""
        pieces = len(sizes.piece_bounds(parameters, self.parts)) - 1
        return self.piece_length(parameters) + (pieces - 1) * sizes.HEADER_BYTES


def _rounded_bytes(values: int, bits: int) -> int:
    return sizes.ceil_div(values, sizes.BLOCK) * (2 + sizes.BLOCK * bits // 8)


PRESETS = {"dense": UpdateConfig(), "dense-1bit": UpdateConfig(bits=1, result_bits=1)}
"""From the most bytes to the fewest."""

OWN_LOOP = UpdateConfig(4, 4, result_norm=0.0, outer_momentum=0.2, lookahead=0.0)
"""For a user's own optimizer, whose rate was chosen for one machine. Adam goes further in a step
on a larger batch, which a mean of its steps does not, so a little momentum makes up for that.
Lengthening and 2 bits each cost more than they gain when a sync is tens of steps."""
PLAIN_MEAN = UpdateConfig(8, 8, result_norm=0.0, outer_momentum=0.0, lookahead=0.0)
"""For a model with running statistics. Members measure those at their own weights, so their mean
fits only the mean of the weights. Momentum or a coarse codec would move them away from it."""
