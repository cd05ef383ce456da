"""The codec's and the outer step's settings. Importing this does not import torch."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from protocol.update import sizes
from protocol.update.codec import CODECS, Codec

MAX_K = 1024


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
    outer_rate: float = 1.0
    outer_momentum: float = 0.6
    parts: int | None = None
    """About how many parts a contribution has, at most 1,024. By default the size decides."""
    mean: Literal["senders", "roster"] = "senders"
    """Whom a sparse coordinate is averaged over. Under the dense codec they are the same."""
    unsent: Literal["buffer", "weights"] = "buffer"
    """Where a miner keeps the progress that it has not sent. In its weights, it trains on it."""
    result_norm: float = 0.0
    """Each matrix of a result is scaled up to at least this share of a contribution's norm."""
    orthogonalise: bool = False
    """Whether the outer step evens out the singular values of each matrix's update."""

    def __post_init__(self) -> None:
        widths = "1, 2, 4, 8 or 16"
        rules = {
            "codec": (self.codec in CODECS, " or ".join(CODECS)),
            "bits": (self.bits in sizes.BITS, widths),
            "k": (1 <= self.k <= MAX_K, f"1 to {MAX_K}; beyond that the dense codec is smaller"),
            "result_bits": (self.result_bits in sizes.BITS, widths),
            "feedback_decay": (0 <= self.feedback_decay <= 1, "a share from 0 to 1"),
            "outer_rate": (0 < self.outer_rate <= 4, "a rate above 0 and at most 4"),
            "outer_momentum": (0 <= self.outer_momentum < 1, "0, or a share below 1"),
            "parts": (
                self.parts is None or 1 <= self.parts <= sizes.MAX_PARTS,
                f"1 to {sizes.MAX_PARTS}, or leave it out",
            ),
            "mean": (self.mean in ("senders", "roster"), "senders or roster"),
            "unsent": (self.unsent in ("buffer", "weights"), "buffer or weights"),
            "result_norm": (0 <= self.result_norm <= 2, "a share from 0 to 2"),
        }
        for name, (holds, cure) in rules.items():
            if not holds:
                raise ValueError(f"{name} is {getattr(self, name)!r}; use {cure}")

    def make_codec(self) -> Codec:
        return CODECS[self.codec](self.bits, self.result_bits, self.k)

    def max_payload(self, size: int) -> int:
        """The most bytes that one part of a contribution takes, given its number of values."""
        return self.make_codec().max_payload(size)

    def max_result(self, size: int, members: int | None = None) -> int:
        """The most bytes that one reduced part takes; with no `members`, for any roster."""
        return self.make_codec().max_result(size, members)

    def piece_length(self, size: int) -> int:
        """The bytes of one part's weights and outer momentum."""
        return sizes.HEADER_BYTES + size * (8 if self.outer_momentum else 4)

    def contribution_bytes(self, parameters: int) -> int:
        """The most that all payloads of one contribution take."""
        return sum(self.max_payload(size) for size in self._part_sizes(parameters))

    def result_bytes(self, parameters: int, members: int | None = None) -> int:
        """The most that all reduced parts of one round take."""
        return sum(self.max_result(size, members) for size in self._part_sizes(parameters))

    def state_bytes(self, parameters: int) -> int:
        """What all pieces of the global state take."""
        return sum(self.piece_length(size) for size in self._part_sizes(parameters))

    def _part_sizes(self, parameters: int) -> list[int]:
        return [stop - start for start, stop in pairwise(sizes.part_bounds(parameters, self.parts))]


PRESETS = {
    "dense": UpdateConfig(),
    "dense-1bit": UpdateConfig(bits=1),
    "sparse-256": UpdateConfig("sparse", k=256, outer_momentum=0.0),
    "sparse": UpdateConfig("sparse", outer_momentum=0.0),
}
"""Settings that a version 1 run can have, from the most bytes to the fewest."""

TUNED = {
    "dense": UpdateConfig(result_norm=0.4),
    "sparse": UpdateConfig(
        "sparse",
        bits=1,
        k=160,
        feedback_decay=1.0,
        mean="roster",
        unsent="weights",
        result_norm=0.7,
        orthogonalise=True,
    ),
}
"""What did best in `benchmarks.quality`, and `node plan` chooses. They need version 2."""

MUON_MOMENTUM = {"dense": 0.9, "sparse": 0.6}
"""The inner momentum that suits `PRESETS`. Error feedback is a momentum of its own."""
