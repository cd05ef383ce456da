"""Repeating a stretch of a miner's work from public things, and judging what it sent.

Under the linear step a contribution depends only on the rows, the rates, the factors, the public
weights, and the steps at which the miner cut and shifted each fragment. A replay does what the
miner's trace says, as `LocalWeights` did it, and compares one part.

Arithmetic differs between machines, by much on some models. So a miss is no failure yet. We replay
again, from an earlier start and in the other precision, and `scoring` judges by both.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

from torch import Tensor

from protocol.messages.parts import Contribution
from protocol.messages.report import Stretch
from protocol.messages.trace import Cut, Refresh, Shift, Steps
from protocol.spec import RunSpec
from protocol.state.factor_rows import factor_rows
from protocol.state.scratch import Scratch
from protocol.state.shard_cache import ShardCache
from protocol.training import factors
from protocol.training.data.stretches import count
from protocol.training.linear_step import BURN_IN, MOMENTUM, STEP_RMS
from protocol.training.steps import ReplayTrainer, swap_weights
from protocol.update.layout import Span
from protocol.update.mean import LEAD
from protocol.update.rule import UpdateRule
from validator.auditing.past import PublicWeights
from validator.auditing.path import Path, Script, Send
from validator.auditing.scoring import (
    BAR,
    BAR_WITH_EXPERTS,
    Finding,
    Replayed,
    added_up,
    fair_bar,
    least_score,
    pooled,
    score,
)

QUICK_BURN_IN = math.ceil(math.log(0.05) / math.log(MOMENTUM))
"""For the first replay, after which a twentieth of the momentum that it lacked is left."""
KEPT_SAMPLES = math.ceil(math.log(0.01) / math.log(factors.MEMORY))
"""Earlier measurements make up under a hundredth of a factor."""
CACHE_BYTES = 2**28
_PAGES_AT_ONCE = 16

Factors = tuple[Refresh, ...]
Turn = Callable[[Callable[[ReplayTrainer], Any]], Awaitable[Any]]
"""Calls its argument on a thread, with a trainer that stays as the last call left it."""


@dataclass(frozen=True)
class Case:
    """One part that a member signed, and the send of its trace that stands for it."""

    path: Path
    send: Send
    part: int
    span: Span
    contribution: Contribution

    def script(self, burn_in: int) -> Script:
        script = self.path.script(self.send, self.span, burn_in)
        assert script, "only what can be replayed is drawn"
        return script

    @property
    def stretch(self) -> Stretch:
        return Stretch(
            record=self.path.chain.marks[self.send.place].number,
            **self.span._asdict(),
            first_step=self.script(0).since + 1,
            last_step=self.path.events[self.send.cut].at,
        )

    @property
    def false_header(self) -> bool:
        """More steps would give it more say in the mean."""
        at = self.path.events[self.send.cut].at
        return self.contribution.at != at or self.contribution.steps > self.send.steps

    @property
    def keeps_pace(self) -> bool:
        """A usual member's progress is merged within two sends: its own, and one while it is on
        its way. This one's was never much older."""
        script, path = self.script(BURN_IN), self.path
        moments = path.moments[script.start : script.end + 1]
        usual = path.chain.usual_steps(moments[0].place or 0, self.send.place)
        return max(each.at - each.oldest for each in moments) <= 2 * LEAD * usual

    @property
    def first_place(self) -> int:
        """The earliest one whose weights either replay needs."""
        script, path = self.script(BURN_IN), self.path
        moments = path.moments[script.start : script.end + 1]
        measured = (path.chain.places[e.factors[0].record] for e in moments if e.factors)
        return min([moments[0].place or 0, *measured])

    def describe(self, found: Finding | None) -> str:
        stretch = self.stretch
        where = f"its steps {stretch.first_step}-{stretch.last_step}, in record {stretch.record},"
        if found is None:
            return f"{where} are not the steps that its header names"
        text = f"{where} score {found.score:.3f} against a replay, where the bar is {found.bar:.3f}"
        if found.passes or found.fails:
            return text
        return f"{text}; they are hard to repeat, and count for {found.credit:.0%}"


class Replayer:
    """One replay at a time. It raises `UnavailableError` for what is ours to lack."""

    def __init__(
        self,
        rule: UpdateRule,
        spec: RunSpec,
        shards: ShardCache,
        hash_of: Callable[[int], Awaitable[str]],
        read: Callable[[str], bytes],
        scratch: Scratch,
        turn: Turn,
    ) -> None:
        self.rule, self.shards, self.hash_of, self.read = rule, shards, hash_of, read
        self.learning_rate, self.scratch, self.turn = spec.inner.learning_rate, scratch, turn
        has_experts = any(value for key, value in spec.model.items() if key.endswith("experts"))
        self.bar = BAR_WITH_EXPERTS if has_experts else BAR
        self.cache: OrderedDict[tuple[object, ...], list[Tensor]] = OrderedDict()
        """Factors, which most miners share."""

    async def first(self, cases: Sequence[Case]) -> list[Finding]:
        """Of one miner's parts, all in one replay. None of them fails yet."""
        replayed = await self._repeat(cases, QUICK_BURN_IN, other_precision=False)
        findings = [
            Finding(score(self._sent(case), ours), self.bar, -1.0, ours)
            for case, ours in zip(cases, replayed, strict=True)
        ]
        return pooled(findings, [case.send.steps for case in cases])

    async def second(self, cases: Sequence[Case], firsts: Sequence[Finding]) -> list[Finding]:
        """Of those that missed in one first replay."""
        replayed, found = await self._repeat(cases, BURN_IN, other_precision=True), []
        for case, first, ours in zip(cases, firsts, replayed, strict=True):
            best = max(first.score, score(self._sent(case), ours))
            agreement = score(first.replayed.rounded, ours)
            bar = min(self.bar, fair_bar(agreement)) if case.keeps_pace else self.bar
            least = least_score(agreement, case.script(BURN_IN).burn_in)
            found.append(Finding(best, bar, least, ours))
        return found

    def _sent(self, case: Case) -> Tensor:
        return self.rule.decode(case.span, case.contribution.payload)

    async def _repeat(
        self, cases: Sequence[Case], burn_in: int, *, other_precision: bool
    ) -> list[Replayed]:
        scripts = [case.script(burn_in) for case in cases]
        return await _Replay(self, cases[0].path, scripts, other_precision).run()


class _Replay:
    _public: PublicWeights

    def __init__(
        self, tools: Replayer, path: Path, scripts: Sequence[Script], other_precision: bool
    ) -> None:
        self._tools, self._path, self._scripts = tools, path, scripts
        self._layout, self._places = tools.rule.layout, path.chain.places
        self._other_precision = other_precision
        self._indices = range(min(e.start for e in scripts), max(e.end for e in scripts) + 1)
        self._cuts: dict[tuple[int, int | None], Tensor] = {}
        self._rate_factor = 0.0
        self._squares: dict[Script, list[float]] = {each: [] for each in scripts}
        """Of each step that a part holds."""
        self._wanted: set[int] = set()
        self._held: dict[int, Tensor] = {}
        """The public weights of the wanted places that we have passed, to measure factors at."""

    async def run(self) -> list[Replayed]:
        path, start = self._path, self._path.moments[self._indices.start]
        assert start.place is not None and start.factors is not None
        known, due = self._plan(start.factors)
        later = [path.events[index] for index in self._indices]
        measured = [*(each[-1] for each in due), *(e for e in later if isinstance(e, Refresh))]
        self._wanted = {
            self._places[each.record] for each in measured if each.record in self._places
        }
        tools, first = self._tools, min([start.place, *self._wanted])
        self._public = await asyncio.to_thread(
            PublicWeights, tools.rule, path.chain, tools.read, tools.scratch, first
        )
        await self._turn(methodcaller("load_factors", known))
        for each in due:
            await self._measure(each, fresh=each[-1].fresh or (known is None and each is due[0]))
        await self._advance(start.place)
        await self._turn(self._begin)
        found: dict[Script, Replayed] = {}
        for index in self._indices:
            for script in (each for each in self._scripts if each.end == index):
                found[script] = await self._turn(partial(self._part, script))
            await self._play(index)
        return [found[script] for script in self._scripts]

    def _plan(self, factors: Factors) -> tuple[list[Tensor] | None, list[Factors]]:
        """The latest factors on the way to these that we know, and the measurements after them."""
        least = max(len(factors) - KEPT_SAMPLES, 0)
        lengths = range(len(factors), least, -1)
        done = next((n for n in lengths if self._key(factors[:n]) in self._tools.cache), least)
        due = [factors[: n + 1] for n in range(done, len(factors))]
        return self._tools.cache.get(self._key(factors[:done])), due

    def _key(self, factors: Factors) -> tuple[object, ...]:
        return self._other_precision, *((each.record, each.block) for each in factors)

    def _begin(self, trainer: ReplayTrainer) -> None:
        for span, public in self._public.stretches(self._layout.whole):
            trainer.write_weights(public, span.start)
        trainer.reset_optimizer()

    async def _play(self, index: int) -> None:
        event, after = self._path.events[index], self._path.moments[index + 1]
        match event:
            case Steps():
                self._rate_factor = event.rate_factor
                for first in range(0, event.count, _PAGES_AT_ONCE):
                    for page in await self._pages(event, first):
                        await self._turn(partial(self._step, index, page))
            case Cut() if event.at in self._merged_cuts(index, event.fragment):
                span = self._layout.fragments[event.fragment]
                self._cuts[event.fragment, event.at] = await self._turn(
                    partial(self._progress, span)
                )
            case Shift():
                await self._advance(after.place or 0, follow=True)
                if (sent := self._cuts.pop((event.fragment, event.merged), None)) is not None:
                    await self._turn(partial(self._take_out, event, sent))
            case Refresh() if after.factors:
                await self._advance(after.place or 0, follow=True)
                await self._measure(after.factors, fresh=event.fresh)
        if isinstance(event, Refresh) and event.forgets:
            await self._turn(methodcaller("reset_optimizer"))

    def _step(self, index: int, page: Tensor, trainer: ReplayTrainer) -> None:
        at = self._path.moments[index].at
        parts = [each for each in self._squares if each.since <= at and index < each.end]
        before = [self._weights(each.span, trainer) for each in parts]
        trainer.step(page, self._rate_factor)
        for script, weights in zip(parts, before, strict=True):
            step = weights.sub_(self._weights(script.span, trainer)).nan_to_num_(0, 0, 0)
            self._squares[script].append(float(step.norm()) ** 2)

    def _merged_cuts(self, index: int, fragment: int) -> Iterator[int]:
        """The next one of that fragment, if any."""
        for event in self._path.events[index : self._indices.stop]:
            if isinstance(event, Shift) and event.fragment == fragment and event.merged is not None:
                yield event.merged
                return

    def _weights(self, span: Span, trainer: ReplayTrainer) -> Tensor:
        trainer.read_weights(values := self._tools.scratch.empty(span.size), span.start)
        return values

    def _progress(self, span: Span, trainer: ReplayTrainer) -> Tensor:
        return self._public.less(self._weights(span, trainer), span)

    def _part(self, script: Script, trainer: ReplayTrainer) -> Replayed:
        rule, span = self._tools.rule, script.span
        values = self._progress(span, trainer).nan_to_num_(0, 0, 0)
        step = STEP_RMS * self._tools.learning_rate * self._rate_factor * trainer.least_rate_scale
        usual = span.size * step**2 * (self._path.moments[script.end].at - script.since)
        rounded = rule.decode(span, rule.encode(span, values))
        return Replayed(values, rounded, usual, added_up(self._squares[script]))

    def _take_out(self, event: Shift, sent: Tensor, trainer: ReplayTrainer) -> None:
        fragment = self._layout.fragments[event.fragment]
        for span in self._path.spans_merged(place) if (place := self._places[event.record]) else ():
            trainer.add_to_weights(sent[span.within(fragment).slice], span.start)

    async def _advance(self, place: int, *, follow: bool = False) -> None:
        """Move the public weights on; with `follow`, the trainer's by as much."""
        public, whole = self._public, self._layout.whole

        def step() -> tuple[Tensor, int] | None:
            if public.place in self._wanted:
                self._held[public.place] = public.copy(whole)
            span = self._layout.fragments[self._path.chain.entry(public.place + 1).fragment]
            before = public.copy(span) if follow else None
            public.step()
            return None if before is None else (public.less(before, span), span.start)

        while public.place < place:
            if moved := await asyncio.to_thread(step):
                await self._turn(lambda trainer: trainer.add_to_weights(*moved))

    async def _measure(self, factors: Factors, *, fresh: bool) -> None:
        event, cache, key = factors[-1], self._tools.cache, self._key(factors)
        await self._advance(place := self._places[event.record])
        held = self._held.pop(place, None)
        if key in cache:
            cache.move_to_end(key)
            await self._turn(methodcaller("load_factors", cache[key]))
            return
        number = self._path.chain.marks[place].number
        rows = await factor_rows(self._tools.shards, event.block, number)

        def measure(trainer: ReplayTrainer) -> list[Tensor] | None:
            weights = self._public.copy(self._layout.whole) if held is None else held
            swap_weights(trainer, weights)
            trainer.refresh_factors(rows, fresh)
            trainer.write_weights(weights)
            return trainer.saved_factors(CACHE_BYTES)

        if state := await self._turn(measure):
            cache[key] = state
            while len(cache) * sum(each.nbytes for each in state) > CACHE_BYTES:
                cache.popitem(last=False)

    async def _pages(self, event: Steps, first: int) -> tuple[Tensor, ...]:
        corpus, hotkey = self._tools.shards.corpus, self._path.hotkey
        is_dealt = count(event.rows) >= event.count * corpus.batch_size
        block_hash = "" if is_dealt else await self._tools.hash_of(event.block)
        dealt = ((0, event.first * corpus.batch_size), *event.rows)  # as if from the block's start
        counters = range(event.first, event.first + event.count)[first : first + _PAGES_AT_ONCE]
        pages = (corpus.places(hotkey, event.block, block_hash, n, dealt) for n in counters)
        rows = await self._tools.shards.rows([place for page in pages for place in page])
        return tuple(rows.split(corpus.batch_size))

    async def _turn(self, work: Callable[[ReplayTrainer], Any]) -> Any:
        def in_precision(trainer: ReplayTrainer) -> Any:
            with trainer.other_precision() if self._other_precision else nullcontext():
                return work(trainer)

        return await self._tools.turn(in_precision)
