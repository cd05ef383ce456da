"""Checking one round against the chain and the Hub, one check after the other.

The Hub holds seals, verdicts and checkpoints, and nothing of the syncs between two seals. So we can
show that a round is the one that the chain anchored, and that its verdicts and weights belong to
it. Whether its syncs were added up rightly is checked by validators, while the round is played.
A replay that a miner failed comes with its own evidence, and we repeat it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from node.monitor.observer import Observer
from node.tools.verify.lineage import Lineage
from node.tools.verify.replays import Repeater
from node.tools.verify.round_files import RoundFiles
from protocol.base.errors import InvalidError, NotFoundError, OperatorError
from protocol.base.reasons import Code
from protocol.base.signing import digest_of
from protocol.messages import Report, Seal, Signed
from protocol.spec.hub_plan import hub_rounds
from protocol.state.checkpoint import read_checkpoint
from protocol.state.frozen_base import model_config, update_rule
from protocol.validity import check_seal

_HEADERS_SLACK = 2**24
_SYNCS = "the sums of its syncs and its members' manifests, which the run's repo does not hold"
_WEIGHTS = "its weights, since the run's repo has no checkpoint of this round"


class Outcome(StrEnum):
    SAME = "same"
    UNCHECKED = "unchecked"
    DIFFERS = "differs"


class Check(BaseModel):
    name: str
    outcome: Outcome
    text: str


class Verification(BaseModel):
    version: Literal[1] = 1
    run: str
    round: int
    outcome: Outcome = Outcome.SAME
    """The worst of its checks'."""
    state_digest: str | None = None
    """That of the anchored seal. None if we did not get that far, or something differs."""
    outer_steps: float | None = None
    checks: list[Check] = []
    not_public: list[str] = []
    """What nobody can check of this round from the chain and the Hub."""


async def verify(
    observer: Observer,
    round: int | None,
    scratch: Path,
    on_check: Callable[[Check], object] = lambda _: None,
    evidence: Path | None = None,
) -> Verification:
    """By default the newest round that the Hub holds. Stops at the first thing that differs."""
    head = observer.view.head.round
    if round is not None and round > head:
        raise OperatorError(f"round {round} is not sealed; choose a --round up to {head}")
    checker = _Checker(observer, round, scratch, evidence)
    result = checker.result
    for name, check in checker.checks().items():
        try:
            outcome, text = Outcome.SAME, await check()
        except NotFoundError as error:
            outcome, text = Outcome.UNCHECKED, str(error)
        except InvalidError as error:
            outcome, text, result.state_digest = Outcome.DIFFERS, str(error), None
        if text is None:
            continue
        result.checks.append(Check(name=name, outcome=outcome, text=text))
        on_check(result.checks[-1])
        if outcome is not Outcome.SAME:
            result.outcome = outcome
            if outcome is Outcome.DIFFERS or name == "seal":
                break
    return result


class _Checker:
    """Each check returns what it found, or None if this round has no such thing."""

    def __init__(
        self, observer: Observer, round: int | None, scratch: Path, evidence: Path | None
    ) -> None:
        self._observer, self._run, self._wanted = observer, observer.run, round
        self._files = RoundFiles(observer.archive, scratch)
        self._lineage = Lineage(self._files)
        self._signed = self._run.genesis
        self._report: Report | None = None
        self._reports: list[Report] = []
        self._repeater = partial(Repeater, observer, self._files, scratch, evidence)
        number = observer.view.head.round if round is None else round
        self.result = Verification(run=self._run.repo, round=number)

    @property
    def _seal(self) -> Seal:
        return self._signed.message

    def checks(self) -> dict[str, Callable[[], Awaitable[str | None]]]:
        return {
            "seal": self._check_lineage,
            "roster": self._check_roster,
            "verdicts": self._check_verdicts,
            "disputes": self._check_disputes,
            "replays": self._check_replays,
            "checkpoint": self._check_checkpoint,
        }

    async def _check_lineage(self) -> str:
        text = f"signed with the run spec by its owner, {self._run.owner}"
        if self.result.round != self._seal.round:
            self._signed, newest = await self._find_seal()
            link = f"an ancestor of round {newest}'s, which is " * (self._seal.round != newest)
            if self._seal.previous:
                text = (
                    f"round {self._seal.round}'s is signed by {self._seal.hotkey}, and "
                    f"{link}anchored"
                )
                self.result.not_public.append(_SYNCS)
        self.result.round, self.result.outer_steps = self._seal.round, self._seal.outer_steps
        self.result.state_digest = self._seal.state_digest
        return text

    async def _find_seal(self) -> tuple[Signed[Seal], int]:
        """Ours, and the round of the newest, from which we came to it."""
        view, first = self._observer.view, self._seal.round
        if self.result.round < first:
            raise NotFoundError(
                f"it was sealed before the run's upgrade, whose first seal, of round {first}, is "
                "the earliest that later seals lead to"
            )
        try:
            newest = await self._lineage.newest(view)
            last = newest.message.round
            number = last if self._wanted is None else self._wanted
            if number > last or newest.message.previous is None:
                raise NotFoundError(f"round {view.head.round}'s seal is not published yet")
            seals = await self._lineage.back_to(number, newest)
        except NotFoundError as error:
            kept = hub_rounds(self._run.spec)
            raise NotFoundError(f"{error}; it keeps the last {kept} rounds' seals") from None
        if seals[-1].message.round != number:
            raise OperatorError(
                f"round {number} was skipped, so there is nothing to check; choose --round "
                f"{seals[-1].message.round} or {seals[-2].message.round}"
            )
        return seals[-1], last

    async def _check_roster(self) -> str | None:
        seal = self._seal
        if seal.previous is None:
            return None
        check_seal(self._run, (await self._lineage.before(seal)).message, seal, {})
        rows = ", and its rows follow from the last seal's" if seal.table else ""
        return (
            f"it was signed in its coordinator's slot, for {len(seal.roster)} member(s) and "
            f"{seal.outer_steps:g} outer step(s){rows}"
        )

    async def _check_verdicts(self) -> str | None:
        seal = self._seal
        if seal.previous is None:
            return None
        self._report = report = await self._files.report(self._observer, seal.round)
        _check_fit(report, self._signed)
        return f"the {len(report.verdicts)} that validator {report.hotkey} signed fit the seal"

    async def _check_disputes(self) -> str | None:
        """A dispute is a validator's word. It keeps a round from passing, and proves nothing."""
        if self._report is None:
            return None
        others = await self._observer.other_reports(self._seal.round, self._report.hotkey)
        self._reports = reports = [
            self._report,
            *(each for each in others if isinstance(each, Report)),
        ]
        for report in reports:
            if report.seal != self._signed.ref.digest:
                raise NotFoundError(f"validator {report.hotkey} judged another seal")
            if report.disputes:
                raise NotFoundError(f"validator {report.hotkey} disputes it: {report.disputes[0]}")
        return f"none, in the reports of {len(reports)} validator(s)"

    async def _check_replays(self) -> str | None:
        """Each miner's failure once, whichever validators report it."""
        audits = ((report.hotkey, each) for report in self._reports[::-1] for each in report.audits)
        failed = {
            each.hotkey: (by, each) for by, each in audits if not each.passed and each.stretch
        }
        if not failed:
            return None
        repeater = self._repeater()
        found = [await repeater.repeat(by, audit, self._signed) for by, audit in failed.values()]
        return f"the {len(found)} that failed fail here too. {'; '.join(found)}"

    async def _check_checkpoint(self) -> str | None:
        """The weights that people download for this round, where it has any."""
        number = self._seal.round
        for commit in (await self._files.commit(), await self._files.commit(number)):
            if commit and await self._files.checkpoint_round(commit) == number:
                await self._compare_checkpoint(commit)
                return "the published weights and outer state are the sealed state"
        if self._seal.previous is None:
            raise NotFoundError(
                f"round {number}'s checkpoint is no longer in the run's repo, whose history has "
                "been squashed since"
            )
        self.result.not_public.append(_WEIGHTS)
        return None

    async def _compare_checkpoint(self, commit: str) -> None:
        config = model_config(self._run.spec)
        rule = update_rule(self._run.spec, config)
        folder = await self._files.checkpoint(commit, 8 * rule.layout.size + _HEADERS_SLACK)
        digests = await asyncio.to_thread(
            lambda: list(map(digest_of, read_checkpoint(config, rule, folder)))
        )
        for index, (found, sealed) in enumerate(zip(digests, self._seal.pieces, strict=True)):
            if found != sealed:
                raise InvalidError(
                    f"for piece {index}, round {self._seal.round}'s checkpoint holds {found}, and "
                    f"the seal says {sealed}"
                )


def _check_fit(report: Report, signed: Signed[Seal]) -> None:
    if report.seal != signed.ref.digest:
        raise InvalidError(f"they are about seal {report.seal}, and not {signed.ref.digest}")
    members = {member.hotkey: member for member in signed.message.roster}
    for verdict in report.verdicts:
        member = members.get(verdict.hotkey)
        if verdict.merged != (member is not None):
            said, sealed = ("was", "leaves it out") if verdict.merged else ("was not", "names it")
            raise InvalidError(f"they say that {verdict.hotkey} {said} merged; the seal {sealed}")
        claimed = member.tokens if member else 0
        if verdict.tokens > claimed and verdict.code != Code.LEFT_OUT:
            raise InvalidError(
                f"they pay {verdict.hotkey} for {verdict.tokens:,} tokens, and the seal has "
                f"{claimed:,}"
            )
