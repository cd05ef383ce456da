"""A Hub repo that only this node writes to, within the Hub's limits however short the rounds."""

from collections.abc import Collection, Mapping
from pathlib import Path

from protocol.base.errors import QuotaError
from protocol.base.interfaces import Hub
from protocol.run import Run
from protocol.spec.hub_plan import GB, HOUR_BLOCKS, WRITES_AN_HOUR
from protocol.state.clock import Clock

HISTORY_BYTES = 20 * GB
"""A repo with weights in it is squashed at about this size, before it has `max_commits`."""
_BURST = 4
"""How many writes we may be ahead of our pace when a commit begins. A commit itself takes at most
as many."""
_BLOCKS_A_WRITE = HOUR_BLOCKS / (WRITES_AN_HOUR - 2 * _BURST)


class OwnRepo:
    def __init__(self, hub: Hub, name: str, clock: Clock, run: Run) -> None:
        self._hub = hub
        self._name = name
        self._clock = clock
        self._run = run
        self._created = False
        self._paid_until: float | None = None

    async def wait_for_turn(self) -> None:
        """Waits until the pace allows a commit. Decide what to publish afterwards, so that it is
        the newest."""
        await self._clock.reach(int((self._paid_until or 0) - _BURST * _BLOCKS_A_WRITE) + 1)

    async def publish(
        self, files: Mapping[str, bytes | Path], tag: str, delete: Collection[str] = ()
    ) -> None:
        hub, name = self._hub, self._name
        if not self._created:
            await hub.create(name)
            self._created = True
        try:
            commit = await hub.commit(name, files, tag, delete=delete)
        except QuotaError:
            self._spend(await hub.prune(name, 1, _BURST))
            raise
        self._spend(2)
        await hub.tag(name, commit, tag)
        size = sum(file.stat().st_size for file in files.values() if isinstance(file, Path))
        max_commits = min(self._run.spec.publish.max_commits, max(HISTORY_BYTES // max(size, 1), 2))
        self._spend(await hub.prune(name, max_commits, 2))

    def _spend(self, writes: int) -> None:
        now = self._clock.block
        if self._paid_until is None:  # before a restart, we may have used up our lead
            self._paid_until = now + _BURST * _BLOCKS_A_WRITE * (self._run.round_at(now) > 1)
        self._paid_until = max(self._paid_until, now) + writes * _BLOCKS_A_WRITE
