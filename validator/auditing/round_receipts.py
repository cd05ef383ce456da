"""After the seal: check some of every member's receipts, and more of those in doubt."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial

from torch import Tensor

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.schema import as_reason
from protocol.base.tasks import all_of
from protocol.messages import ReceiptCheck
from protocol.spec import IncentiveSpec
from protocol.training.data.pages import Place
from protocol.training.evaluator import Evaluator
from validator.auditing.receipt_grades import Grading, unchecked
from validator.auditing.receipt_sample import SECOND_LOOK, Sample
from validator.auditing.receipt_scores import Question, RowScore, score

_FETCHES_AT_ONCE = 8

Ask = Callable[[str, int], Awaitable[list[Question]]]
"""For a hotkey and a count, the rows drawn and their receipts."""
OnModel = Callable[[Callable[[Evaluator], None]], Awaitable[None]]
"""Runs work on the model, with the weights loaded against which receipts are checked."""


class ReceiptRound:
    """If `run` is cancelled, `checks` still gives what was found until then."""

    def __init__(
        self,
        config: IncentiveSpec,
        claims: Mapping[str, int],
        ask: Ask,
        read: Callable[[Sequence[Place]], Awaitable[Tensor]],
        on_model: OnModel,
        patience: Callable[[], AbstractAsyncContextManager[object]] = nullcontext,
        *,
        is_first_round: bool,
    ) -> None:
        """`patience` ends a look's fetching, so that what has come is still checked."""
        self._config = config
        self._claims = claims
        self._ask = ask
        self._read = read
        self._on_model = on_model
        self._patience = patience
        self._is_first_round = is_first_round
        self._samples: dict[str, Sample] = {}
        self._problems: dict[str, str] = {}

    async def run(self, order: Iterable[str]) -> None:
        rows = self._config.receipt_rows
        await self._look(list(order), 0, rows)
        for _ in range(2):  # Once some are refuted, the standard is clearer for the rest.
            await self._look(Grading(self._samples).doubted(), rows, SECOND_LOOK * rows)

    def checks(self) -> list[ReceiptCheck]:
        graded = {each.hotkey: each for each in Grading(dict(self._samples)).checks()}
        return [
            graded.get(key) or unchecked(key, self._problems.get(key, "we had no time left"))
            for key in self._claims
        ]

    async def _look(self, hotkeys: Sequence[str], first: int, count: int) -> None:
        """Fetched first, so that a slow Hub never keeps the model from the next screening."""
        work, turns = [], asyncio.Semaphore(_FETCHES_AT_ONCE)

        async def fetch(hotkey: str) -> None:
            async with turns:
                if fetched := await self._fetch(hotkey, first, count):
                    work.append(fetched)

        async with self._patience():
            await all_of(*map(fetch, hotkeys))
        if work:

            def measure(evaluator: Evaluator) -> None:
                for note, asked, rows in work:
                    note(score(evaluator, asked, rows))

            with suppress(UnavailableError, OSError):
                await self._on_model(measure)

    async def _fetch(
        self, hotkey: str, first: int, count: int
    ) -> tuple[Callable[[list[RowScore]], None], list[Question], Tensor] | None:
        try:
            asked = await self._ask(hotkey, count + 1)
            is_whole = bool(first) or len(asked) <= count
            asked = asked[first:count]
            rows = await self._read([each.place for each in asked])
        except (UnavailableError, InvalidError, OSError) as error:
            self._problems[hotkey] = as_reason(error)[:200]
            return None
        return partial(self._note, hotkey, is_whole), asked, rows

    def _note(self, hotkey: str, is_whole: bool, scores: list[RowScore]) -> None:
        earlier = self._samples[hotkey].drawn if hotkey in self._samples else ()
        if scores := [*earlier, *scores]:
            self._samples[hotkey] = Sample(
                self._config, scores, self._claims[hotkey], is_whole, self._is_first_round
            )
        else:
            self._problems[hotkey] = "our own pass gave no gradient"
