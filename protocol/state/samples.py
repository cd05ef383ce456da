"""Which parts of which round a coordinator must publish, when the Hub cannot hold every round.

Both are drawn with the hash of a block that comes after the last chance to anchor the round. So a
coordinator does not know, when it signs a seal, which of its sums anyone will be able to check.
"""

from protocol.base.signing import digest_of
from protocol.run import Run
from protocol.spec.hub_plan import HubPlan
from protocol.state.clock import Clock


class SampleDraw:
    """Each draw waits until its block is finalized."""

    def __init__(self, run: Run, plan: HubPlan, clock: Clock) -> None:
        self._run = run
        self._plan = plan
        self._clock = clock

    def period_of(self, number: int) -> range:
        """The rounds among which one is sampled."""
        first = number - (number - 1) % self._plan.sample_every
        return range(first, first + self._plan.sample_every)

    async def round(self, number: int) -> int:
        """The sampled round of the period that this round lies in."""
        period = self.period_of(number)
        return (await self._shuffled("round", period, period[-1]))[0]

    async def parts(self, number: int) -> list[int]:
        parts = range(len(self._run.genesis.message.pieces))
        return sorted((await self._shuffled("part", parts, number))[: self._plan.sample_parts])

    async def _shuffled(self, kind: str, choices: range, after: int) -> list[int]:
        seed = await self._clock.hash_of(self._run.round(after).end)
        return sorted(choices, key=lambda choice: digest_of(f"{seed} {kind} {choice}".encode()))
