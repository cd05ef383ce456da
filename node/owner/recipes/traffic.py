"""The bytes that one outer step moves, when every member reduces an equal part."""

from dataclasses import dataclass
from typing import Self

from protocol.update.config import UpdateConfig
from protocol.update.sizes import MIN_PART_VALUES

_ENVELOPE = 300
"""Around one part: its signature and header, the request for it, and the stream that carries it."""


@dataclass(frozen=True)
class Traffic:
    parts: int
    """In one sync."""
    up: int
    down: int
    """A miner's, on average."""
    busiest_up: int
    """Of a reducer whose inputs the validators sample. The others wait for it."""
    validator_down: int

    @classmethod
    def of(cls, update: UpdateConfig, parameters: int, miners: int, validators: int = 1) -> Self:
        """A member sends the other reducers their parts of its contribution, and its own part of
        the result to the other members and to each validator. Each validator also takes the inputs
        of one part in an outer step, which add up to one fragment of a contribution."""
        fragments = update.fragments
        parts = min(miners, max(parameters // fragments // MIN_PART_VALUES, 1))
        envelopes = _ENVELOPE * parts * fragments
        sent = update.contribution_bytes(parameters) + envelopes
        result, sample = update.result_bytes(parameters) + envelopes, sent // fragments
        exchanged = (sent + result) * (miners - 1) // miners
        served = exchanged + validators * result // miners
        return cls(
            parts=parts,
            up=served + validators * sample // miners,
            down=exchanged,
            busiest_up=served + min(validators, fragments) * sample,
            validator_down=result + sample,
        )


def closing_outer_steps(update: UpdateConfig) -> float:
    """What a round's close takes: the two open syncs end, and then each fragment syncs once."""
    return 1 + min(2 / update.fragments, 1)
