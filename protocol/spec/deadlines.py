"""How a round's blocks are shared among its phases."""

from typing import Self

from pydantic import Field, model_validator

from protocol.base.errors import OperatorError
from protocol.base.schema import StrictModel

SHORTEST_SLOT = 16
"""Three minutes. Of a shorter slot, finality's lag would leave too little for the transfers."""
MOST_SLOTS = 3
"""More would shorten each slot, for the rare round in which three coordinators are down."""


class Deadlines(StrictModel):
    """Lengths in blocks. A round's phases follow its boundary in this order."""

    announce: int = Field(25, ge=1)
    """Manifests close this long after the boundary. Then the first coordinator's slot begins."""
    collect: int = Field(50, ge=1)
    """How long a reducer waits for a majority of the members, and a coordinator for the outer step
    that closes a round."""
    reduce: int = Field(50, ge=2)
    """How long anybody waits for a majority of a sync's results, and for peers to hold a seal."""
    slot: int = Field(150, ge=1)
    """Each coordinator's time to close the round, seal it and anchor."""
    anchor: int = Field(8, ge=1)
    """The end of a slot that is kept for the anchor: finality's lag, and inclusion."""

    @property
    def stride(self) -> int:
        """How long one holder of a blob gets, at first, before the next is asked."""
        return max(self.reduce // 8, 2)

    def slots_in(self, blocks_per_round: int) -> int:
        """How many coordinators' slots a round of that length has room for."""
        return (blocks_per_round - self.announce - 1) // self.slot

    @model_validator(mode="after")
    def _phases_fit(self) -> Self:
        needed = self.collect + self.reduce + self.anchor
        if self.slot <= needed:
            raise ValueError(
                f"slot is {self.slot} blocks, but collect, reduce and anchor take {needed} and "
                "sealing needs time too; lengthen the slot or shorten them"
            )
        return self


def fit_deadlines(blocks_per_round: int, coordinators: int = 1) -> Deadlines:
    """Deadlines that fill a round. If it is too short to give every coordinator a slot,
    they take turns: see `Run.round`."""
    announce = max(blocks_per_round // 20, 4)
    judging = max(blocks_per_round // 20, 1)
    room = blocks_per_round - announce - judging
    if room < SHORTEST_SLOT:
        raise OperatorError(
            f"a round of {blocks_per_round} blocks is too short to announce, seal and anchor in; "
            f"give it {announce + judging + SHORTEST_SLOT} or more"
        )
    slot = room // min(max(coordinators, 1), room // SHORTEST_SLOT, MOST_SLOTS)
    anchor = min(max(slot // 4, 5), 8)
    return Deadlines(
        announce=announce, collect=slot // 3, reduce=slot // 3, slot=slot, anchor=anchor
    )
