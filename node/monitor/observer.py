"""A run as an outsider sees it: from the chain, and from the Hub checked against signatures."""

import asyncio
import logging
from dataclasses import dataclass

from node.system.backend import START_ATTEMPTS, read_ownership_problem
from protocol.base.errors import InvalidError, NotFoundError, OperatorError, UnavailableError
from protocol.base.interfaces import Chain, Hub
from protocol.base.retry import retry
from protocol.base.tasks import all_of
from protocol.messages import Report, Seal
from protocol.run import Run
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.state.progress import note_newest
from protocol.upgrade.run import AnyCommitments, OldRun, WholeArchive, upgrade_needed

log = logging.getLogger(__name__)

CHAIN_PATIENCE_SECONDS = 60.0
MAX_OTHER_VALIDATORS = 12


@dataclass(frozen=True)
class Observer:
    archive: WholeArchive
    clock: Clock
    view: ChainView

    @property
    def run(self) -> Run:
        return self.archive.run

    async def read_chain(self) -> None:
        """Unlike a node, which waits for its chain for ever, this gives up after a minute."""
        try:
            async with asyncio.timeout(CHAIN_PATIENCE_SECONDS):
                await self.clock.read()
                await self.view.read()
        except TimeoutError:
            raise UnavailableError("the chain does not answer") from None

    async def report(self, commit: str, number: int, repo: str | None = None) -> Report:
        """Any hotkey can sign a report, so only a validator's counts."""
        report = await self.archive.report(commit, number, repo)
        coordinates = report.hotkey in self.run.coordinators_since(number)
        if not coordinates and not self.view.is_validator(report.hotkey):
            raise InvalidError(f"the report is signed by {report.hotkey}, which is no validator")
        return report

    async def other_reports(self, number: int, but_for: str) -> list[Report | str]:
        """For the other validators with the most stake: the report in each one's own repo, or a
        sentence on why we have none."""
        others = [hotkey for hotkey in self.view.validators if hotkey != but_for]
        others.sort(key=lambda hotkey: -self.view.neurons[hotkey].stake)
        return await all_of(*(self._own_report(e, number) for e in others[:MAX_OTHER_VALIDATORS]))

    async def _own_report(self, validator: str, number: int) -> Report | str:
        name = f"Validator UID {self.view.neurons[validator].uid}"
        commitment = self.view.commitments.get(validator)
        if commitment is None or commitment.repo is None:
            return f"{name} names no repo of its own."
        try:
            commit = await self.archive.hub.resolve(commitment.repo)
            report = await self.report(commit, number, commitment.repo)
        except NotFoundError:
            return f"{name} has published no verdicts for round {number}."
        except (UnavailableError, InvalidError) as error:
            return f"{name}'s verdicts cannot be read: {error}."
        is_own = report.hotkey == validator
        return report if is_own else f"{name}'s repo holds another validator's verdicts."

    def note_progress(self, newest: Seal) -> None:
        """Tells the run how many rounds were skipped, by the newest seal that we could read."""
        note_newest(self.run, newest, self.view.head, self.view.block)


def settled_round(run: Run, view: ChainView) -> int:
    """The last round that is known to be sealed or skipped."""
    number = run.round_at(view.block)
    return number if number == 0 or view.has_settled(run.round(number)) else number - 1


async def observe(run: Run, hub: Hub, chain: Chain) -> Observer:
    rules = await retry("read the run's rules", chain.rules, 1.0, START_ATTEMPTS)
    if problem := await read_ownership_problem(run, rules.owner, chain):
        raise OperatorError(problem)
    if isinstance(run, OldRun):
        log.warning("%s", upgrade_needed(run.repo))
    archive, clock = WholeArchive(run, hub), Clock(chain, rules.block_seconds)
    observer = Observer(
        archive, clock, ChainView(run, chain, AnyCommitments(run, chain), clock, archive)
    )
    await observer.read_chain()
    return observer
