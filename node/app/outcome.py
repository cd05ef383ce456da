"""How a private run has turned out: the last lines of its host and its members.

They are read from what the run has published, so every node tells the same, after a restart too.
"""

import asyncio
import logging
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from node.miner.loop import Miner
from node.system.settings import DEFAULT_HOME
from protocol.base.errors import UnavailableError
from protocol.base.retry import retry
from protocol.peer import Peer, Role
from validator.publishing.totals import read_totals
from validator.publishing.training_log import read_losses

log = logging.getLogger(__name__)

LEAST_FALL = 0.005
"""A share of the first loss. Rounding alone moves a loss by about a tenth of this."""
CONCLUDING_SECONDS = 2.0

Names = Callable[[], Mapping[str, str]]
"""Members' names, by hotkey."""


@dataclass(frozen=True)
class Outcome:
    losses: Mapping[int, float]
    """Held out, by round, in order."""
    work: Mapping[str, int]
    """What each member has had merged, by name."""
    unit: str
    sealed: int
    skipped: int

    @property
    def failure(self) -> str | None:
        losses = list(self.losses.values())
        if len(losses) > 1 and losses[-1] > losses[0] - LEAST_FALL * abs(losses[0]):
            cause = (
                "too high" if losses[-1] > losses[0] + LEAST_FALL * abs(losses[0]) else "too low"
            )
            return (
                f"the model has learnt nothing: its held-out loss went from {losses[0]:.3f} to "
                f"{losses[-1]:.3f}. Check the data; the learning rate may be {cause}"
            )
        if self.skipped > self.sealed:
            return (
                f"most rounds were skipped: {self.skipped:,} of {self.skipped + self.sealed:,}. "
                "Unless all members were away, they or the host were too slow for a round, and "
                "the next run needs a longer --round-seconds; the host's log gives each cause"
            )
        return None

    def lines(self, home: Path) -> list[str]:
        total, found = sum(self.work.values()), [self._loss_line()]
        for name, work in sorted(self.work.items(), key=lambda each: -each[1]):
            found.append(f"{name}: {work / max(total, 1):.1%} of the work, {work:,} {self.unit}")
        is_usual = home.expanduser() == DEFAULT_HOME.expanduser()
        flag = "" if is_usual else f" --home {shlex.quote(str(home.expanduser().absolute()))}"
        return [*found, f"to fetch the model: node download --out model{flag}"]

    def _loss_line(self) -> str:
        rounds = f"{self.sealed:,} round(s) sealed, {self.skipped:,} skipped"
        if not self.losses:
            return f"{rounds}; no held-out loss was measured or reported"
        ends = dict.fromkeys((min(self.losses), max(self.losses)))
        losses = (
            f"{self.losses[each]:.3f} {f'after round {each}' if each else 'at the start'}"
            for each in ends
        )
        return f"{rounds}; held-out loss {', '.join(losses)}"


async def read_outcome(peer: Peer, names: Names) -> Outcome:
    run, archive, head = peer.run, peer.archive, peer.state.head.message
    commit, named = await archive.latest(), names()
    losses = {n: e for n, e in (await read_losses(archive, commit)).items() if not run.is_void(n)}
    work = dict.fromkeys(named.values(), 0)
    for hotkey, tokens in (await read_totals(archive, commit)).tokens.items():
        name = named.get(hotkey, hotkey[:8])
        work[name] = work.get(name, 0) + tokens
    unit = "steps" if run.spec.has_custom_model else "tokens"
    skipped = head.round - head.turn - sum(map(run.is_void, range(head.round)))
    return Outcome(losses, work, unit, head.turn, max(skipped, 0))


def names_in(peer: Peer) -> dict[str, str]:
    """Members' names as a guest learns them: the host files each one's repo under its name."""
    view = peer.view
    repos = {key: each.repo for key, each in view.commitments.items() if not view.is_validator(key)}
    return {key: repo.partition("/")[0] for key, repo in repos.items() if repo}


class Ending:
    """Tells the outcome each time that the run ends, since its owner may extend it."""

    def __init__(self, home: Path, names: Names | None = None) -> None:
        self.told: Outcome | None = None
        """For as long as the run has ended."""
        self._home, self._names = home, names
        self._peer: Peer | None = None

    async def watch(self, peer: Peer, role: Role) -> None:
        self._peer, pace = peer, min(peer.rules.block_seconds, 1.0)
        while True:
            await asyncio.sleep(pace)
            if peer.journal.phase != "finished":
                self.told = None
            elif (
                self.told is None
                and _has_last_verdict(peer, role)
                and await retry("read the run's results", lambda: _is_published(peer), pace, None)
            ):
                self.told = await retry("read the run's results", self._tell, pace, None)
                if self.told and (failure := self.told.failure):
                    log.error("%s", failure)

    async def tell_so_far(self) -> None:
        """Gives the summary when a host is stopped early, or its run has no set end."""
        if self.told is None:
            with suppress(TimeoutError, UnavailableError):
                async with asyncio.timeout(CONCLUDING_SECONDS):
                    await self._tell()

    async def _tell(self) -> Outcome | None:
        """Logs the summary, unless no round has been sealed."""
        peer = self._peer
        if peer is None or not peer.state.recent or not peer.state.head.message.turn:
            return None
        outcome = await read_outcome(peer, self._names or (lambda: names_in(peer)))
        for line in outcome.lines(self._home):
            log.info("%s", line)
        return outcome


def _has_last_verdict(peer: Peer, role: Role) -> bool:
    """A miner logs that first, so that the summary ends its log."""
    return not isinstance(role, Miner) or role.publisher.judged >= peer.state.head.message.round


async def _is_published(peer: Peer) -> bool:
    index = await peer.archive.index(await peer.archive.latest())
    return min(index.checkpoint, index.judged) >= peer.state.head.message.round
