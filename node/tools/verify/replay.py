"""Replaying one round from its seal and blobs, check by check."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from node.monitor.observer import Observer
from node.tools.verify.arithmetic import Arithmetic
from node.tools.verify.lineage import Lineage
from node.tools.verify.receipts import ReceiptReplay
from node.tools.verify.round_files import Bundle, RoundFiles
from protocol.base.errors import InvalidError, NotFoundError, OperatorError
from protocol.messages import Manifest, Seal
from protocol.spec.hub_plan import hub_rounds, sample_rounds
from protocol.state.archive import CONTRIBUTIONS, REDUCED, SAMPLE
from protocol.state.samples import SampleDraw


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
    """As we worked it out; None if we did not get that far."""
    checks: list[Check] = []


async def verify(
    observer: Observer,
    round: int | None,
    scratch: Path,
    on_check: Callable[[Check], object] = lambda _: None,
) -> Verification:
    """By default the newest round that the Hub holds. Stops at the first thing that differs."""
    head = observer.view.head.round
    if round is not None and round > head:
        raise OperatorError(f"round {round} is not sealed; choose a --round up to {head}")
    replay = _Replay(observer, round, scratch)
    result = replay.result
    for name, check in replay.checks():
        try:
            outcome, text = Outcome.SAME, await check()
        except NotFoundError as error:
            outcome, text = Outcome.UNCHECKED, str(error)
        except InvalidError as error:
            outcome, text = Outcome.DIFFERS, str(error)
        if text is None:
            continue
        result.checks.append(Check(name=name, outcome=outcome, text=text))
        on_check(result.checks[-1])
        if outcome is not Outcome.SAME:
            result.outcome = outcome
            if outcome is Outcome.DIFFERS or name == "seal":
                break
    return result


class _Replay:
    """Each check returns what it found, or None if this round has no such thing."""

    def __init__(self, observer: Observer, round: int | None, scratch: Path) -> None:
        self._run, self._view, self._wanted = observer.run, observer.view, round
        self._keep = self._run.spec.publish
        self._round_files = RoundFiles(observer.archive, scratch)
        self._lineage = Lineage(self._round_files)
        self._arithmetic = Arithmetic(self._run)
        self._plan, self._clock = self._arithmetic.hub_plan, observer.clock
        self._draw = SampleDraw(self._run, self._plan, self._clock)
        self._seal = self._run.genesis.message
        self._contributions: tuple[list[Manifest], Bundle] | None = None
        self._receipts = None
        if self._run.spec.has_receipts and not self._plan.sample_every:
            self._receipts = ReceiptReplay(observer, self._arithmetic.rule, scratch)
        number = self._view.head.round if round is None else round
        self.result = Verification(run=self._run.repo, round=number)

    def checks(self) -> list[tuple[str, Callable[[], Awaitable[str | None]]]]:
        if self._plan.sample_every:
            return [
                ("seal", self._check_seal),
                ("sample", self._check_sample),
                ("checkpoint", self._check_checkpoint),
            ]
        return [
            ("seal", self._check_seal),
            ("contributions", self._check_contributions),
            ("reduction", self._check_reduction),
            ("reduced parts", self._check_reduced),
            ("outer step", self._check_outer_step),
            ("receipts", self._check_receipts),
            ("checkpoint", self._check_checkpoint),
        ]

    async def _check_seal(self) -> str:
        if self._wanted == 0:
            return f"signed with the run spec by the subnet's owner, {self._run.owner}"
        try:
            newest = await self._lineage.newest(self._view)
            number = self._wanted or await self._last_published(newest)
            if number > newest.round or newest.round == 0 < self._view.head.round:
                raise NotFoundError(f"round {self._view.head.round}'s seal is not on the Hub yet")
            seals = await self._lineage.back_to(number, newest)
        except NotFoundError as error:
            kept = hub_rounds(self._run.spec)
            raise NotFoundError(f"{error}; it keeps the last {kept} rounds' seals") from None
        self._seal = seal = seals[-1]
        if seal.round != number:
            raise OperatorError(
                f"round {number} was skipped, so there is nothing to replay; choose --round "
                f"{seal.round} or {seals[-2].round}"
            )
        self.result.round = number
        link = f"an ancestor of round {newest.round}'s, which is " if seal is not newest else ""
        return f"round {number}'s is signed by {seal.hotkey}, and {link}anchored on the chain"

    async def _last_published(self, newest: Seal) -> int:
        """A round's large files may come later than its seal. But a coordinator must not choose
        what is checked, so we go back by one round, or by one sample, and no further."""
        if not self._plan.uploads_apart or not newest.round:
            return newest.round
        if not self._plan.sample_every:
            is_up = await self._round_files.commit(newest.round)
            return newest.round if is_up else (await self._lineage.before(newest)).round or 1
        seal, drawn = newest, list[int]()
        while seal.round and len(drawn) < 2:
            if self._is_drawn(seal.round) and await self._draw.round(seal.round) == seal.round:
                drawn.append(seal.round)
                with suppress(NotFoundError):
                    await self._sample(seal)
                    break
            seal = await self._lineage.before(seal)
        return drawn[-1] if drawn else newest.round

    def _is_drawn(self, number: int) -> bool:
        return self._run.round(self._draw.period_of(number)[-1]).end <= self._clock.block

    async def _check_sample(self) -> str | None:
        seal = self._seal
        if not seal.round:
            return None
        period = self._draw.period_of(seal.round)
        if not self._is_drawn(seal.round):
            raise NotFoundError(f"the chain draws the sample after round {period[-1]}")
        if (drawn := await self._draw.round(seal.round)) != seal.round:
            raise NotFoundError(
                f"of rounds {period[0]} to {period[-1]}, the chain drew {drawn} for the Hub"
            )
        parts, base = await self._draw.parts(seal.round), await self._lineage.before(seal)
        bundle = Bundle(await self._sample(seal))
        await asyncio.to_thread(self._arithmetic.check_sample, seal, base, parts, bundle)
        return (
            f"{len(seal.roster)} manifest(s) are signed by their miners; the {len(parts)} of "
            f"{len(seal.pieces)} parts that the chain drew reduce and step to the sealed state"
        )

    async def _sample(self, seal: Seal) -> Path:
        limit = self._arithmetic.contributions_limit(seal) + self._arithmetic.checkpoint_limit
        return await self._fetch(seal, SAMPLE, limit)

    async def _check_contributions(self) -> str | None:
        seal, arithmetic = self._seal, self._arithmetic
        if not seal.round:
            return None
        base, limit = await self._lineage.before(seal), arithmetic.contributions_limit(seal)
        bundle = Bundle(await self._fetch(seal, CONTRIBUTIONS, limit))
        manifests = await asyncio.to_thread(arithmetic.open_contributions, seal, base, bundle)
        self._contributions = manifests, bundle
        return (
            f"{len(manifests)} manifest(s) are signed by their miners, and all "
            f"{len(manifests) * len(seal.reduced)} parts have the digests that they name"
        )

    async def _check_reduction(self) -> str | None:
        if not self._seal.round:
            return None
        if self._contributions is None:
            raise NotFoundError("it needs the contributions")
        await asyncio.to_thread(self._arithmetic.reduce, self._seal, *self._contributions)
        return f"the contributions reduce to the {len(self._seal.reduced)} sealed parts"

    async def _check_reduced(self) -> str | None:
        if not self._seal.round:
            return None
        await self._reduced(self._seal)
        return "those on the Hub have the sealed digests"

    async def _check_outer_step(self) -> str | None:
        if not self._seal.round:
            return None
        commit, number = await self._earlier_checkpoint()
        *later, base = await self._lineage.back_to(number, self._seal)
        steps = [(seal, await self._reduced(seal)) for seal in reversed(later)]
        self.result.state_digest = await self._replay(commit, base, steps)
        return f"{len(steps)} step(s) from round {number}'s checkpoint give the sealed state"

    async def _check_receipts(self) -> str | None:
        """If the contributions or the outer step are missing, that has been said."""
        if not (self._receipts and self._contributions and self.result.state_digest):
            return None
        manifests, bundle = self._contributions
        return await self._receipts.repeat(self._seal, manifests, bundle.read)

    async def _check_checkpoint(self) -> str | None:
        """The weights that people download for this round, where it has any."""
        for commit in (
            await self._round_files.commit(),
            await self._round_files.commit(self._seal.round),
        ):
            if commit and await self._round_files.checkpoint_round(commit) == self._seal.round:
                digest = await self._replay(commit, self._seal, [])
                if not self._seal.round:
                    self.result.state_digest = digest
                return "the weights and outer state on the Hub are the sealed state"
        if not self._seal.round:
            raise NotFoundError(self._squashed("round 0's checkpoint"))
        return None

    async def _earlier_checkpoint(self) -> tuple[str, int]:
        """The commit with the newest checkpoint from before our round, and that one's round."""
        seal, commit = self._seal, await self._round_files.commit()
        for _ in range(self._keep.keep_rounds + 2):
            if (
                commit
                and (number := await self._round_files.checkpoint_round(commit)) < self._seal.round
            ):
                return commit, number
            if not seal.round:
                break
            seal = await self._lineage.before(seal)
            commit = await self._round_files.commit(seal.round)
        raise NotFoundError(self._squashed(f"a checkpoint from before round {self._seal.round}"))

    async def _replay(self, commit: str, base: Seal, steps: list[tuple[Seal, Bundle]]) -> str:
        folder = await self._round_files.checkpoint(commit, self._arithmetic.checkpoint_limit)
        if self._receipts:
            await self._receipts.open()
        on_step = self._receipts.note_step if self._receipts else None
        return await asyncio.to_thread(self._arithmetic.replay, folder, base, steps, on_step)

    async def _reduced(self, seal: Seal) -> Bundle:
        file = await self._fetch(seal, REDUCED, self._arithmetic.reduced_limit)
        return await asyncio.to_thread(self._arithmetic.open_reduced, seal, file)

    async def _fetch(self, seal: Seal, name: str, limit: int) -> Path:
        try:
            return await self._round_files.round_file(seal.round, name, limit)
        except NotFoundError as error:
            kept = self._keep.keep_rounds if name == REDUCED else self._keep.keep_contributions
            if name == SAMPLE and kept:
                kept = sample_rounds(self._run.spec, self._plan.sample_every)
            is_due = self._view.head.round - seal.round < kept
            clause = "although" if is_due else "as"
            raise NotFoundError(f"{error}, {clause} the run keeps it for {kept} round(s)") from None

    def _squashed(self, what: str) -> str:
        return f"{what} is no longer on the Hub, whose history has been squashed since"
