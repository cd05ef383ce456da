"""A run as an outsider sees it: from the chain, and from the Hub checked against signatures."""

import asyncio
from dataclasses import dataclass

from node.system.backend import START_ATTEMPTS, read_ownership_problem
from protocol.base.errors import InvalidError, OperatorError, UnavailableError
from protocol.base.interfaces import Chain, Hub
from protocol.base.retry import retry
from protocol.messages import Report
from protocol.run import Run
from protocol.state.archive import Archive
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock

CHAIN_PATIENCE_SECONDS = 60.0


@dataclass(frozen=True)
class Observer:
    archive: Archive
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


async def observe(run: Run, hub: Hub, chain: Chain) -> Observer:
    rules = await retry("read the subnet's rules", chain.rules, 1.0, START_ATTEMPTS)
    if problem := await read_ownership_problem(run, rules.owner, chain):
        raise OperatorError(problem)
    archive, clock = Archive(run, hub), Clock(chain, rules.block_seconds)
    observer = Observer(archive, clock, ChainView(run, chain, chain, clock, archive))
    await observer.read_chain()
    return observer
