"""How often work is replayed and how slowly pay vests, so that no way of cheating wins.

A miner has an unvested stake S, and earns c in a round. With chance p one of those steps is drawn,
each as likely as any other, and if its replay fails the miner forfeits S + c. So faking a share f
of the round saves f·c of work, and costs f·p·(S + c) on average. No f gains, if

    p · (S + c) >= c.

That holds round by round, so it holds for any strategy over time. Nothing in it depends on other
miners or on who the miner was before. Equality would only make cheating break even, so p is
`MARGIN` times as large. A new hotkey has S = 0 and so needs more than one draw: it gets two, and
is paid after them.

A replay may end `patience` rounds late. By then some of S + c has vested, and so has some of what
the miner earned meanwhile, at most `GROWTH` times c a round. `chance` takes both off the stake.

One that never ends must not be a way out. So a lapse stops the stake from vesting until the miner
has passed, and a replay that is hard to judge cuts the stake as it would cut one step's pay.

A steady miner's stake is `rounds` times its earnings, so a full roster calls for about
MARGIN · seats / (rounds - patience) replays a round. The spec says how many a validator can make,
and that gives the time of vesting.
"""

import math
from dataclasses import dataclass
from typing import Self

from protocol.spec import RunSpec

PATIENCE = 2
"""Periods for which a drawn replay may wait its turn: one for a busy round, and one to catch up."""
MARGIN = 1.25
"""Cheating still loses if one draw in five goes missing unnoticed, as in a validator's restart."""
NEWCOMER_DRAWS = math.ceil(MARGIN)
GROWTH = 2
"""While a miner's replay is due, earnings that have grown by more wait for one of their own."""


@dataclass(frozen=True)
class Vesting:
    rounds: int
    """Each sealed round vests one part in so many of a stake."""
    patience: int = 0
    """In rounds; 0 in a run that replays nothing."""

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        least, period = spec.incentives.memory_rounds, spec.period
        if not spec.is_replayed:
            return cls(least * period)
        turns = math.ceil(MARGIN * spec.roster.seats / spec.incentives.audits)
        return cls(max(least, turns + PATIENCE) * period, PATIENCE * period)

    def chance(self, earned: float, stake: float) -> float:
        """Of a replay of those earnings. `stake` does not include them."""
        if not self.patience or not earned:
            return 0.0
        left = (stake + earned) * (1 - 1 / self.rounds) ** (self.patience + 1)
        meanwhile = GROWTH * earned * sum(range(self.patience + 1)) / self.rounds
        return MARGIN * earned / max(left - meanwhile, MARGIN * earned)

    def vouches(self, stake: float, earned: float, lump: float) -> bool:
        """Whether those earnings need not wait for a replay.

        Only sampled sends can be replayed. If a `lump` of the earnings lies in one send, our
        samples hold too much of it, or none. The chance makes up for that by following what they
        hold, so it needs that much room under 1.
        """
        return self.chance(earned, stake) * (1 + lump) < 1
