"""Repeating a stretch of a miner's work from public things, and judging what it sent.

Under the linear step a contribution depends only on the rows, the rates, the factors, the public
weights, and the steps at which the miner cut and shifted each fragment. A replay does what the
miner's trace says, as `LocalWeights` did it, and compares one part.

Arithmetic differs between machines, by much on some models. So a miss is no failure yet. We replay
again, from an earlier start and in the other precision, and the miner only has to come as close to
either replay as the two make likely. That also keeps our own machine's errors from being verdicts.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from protocol.messages.parts import Contribution
from protocol.messages.report import Stretch
from protocol.messages.trace import Cut, Refresh, Shift, Steps
from protocol.spec import RunSpec
from protocol.state.factor_rows import factor_rows
from protocol.state.shard_cache import ShardCache
from protocol.training import factors
from protocol.training.data.stretches import count
from protocol.training.linear_step import BURN_IN, MOMENTUM, STEP_RMS
from protocol.training.trainer import Trainer
from protocol.update.layout import Span
from protocol.update.rule import UpdateRule
from validator.auditing.past import PublicWeights
from validator.auditing.path import Path, Script, Send

BAR = 0.9
"""At two bits, an error of a quarter of a contribution's length. In bfloat16, one honest part in
some hundreds is off by a sixth."""
BAR_WITH_EXPERTS = 0.7
"""A token that is routed otherwise in the miner's arithmetic alone moves a rare expert by much.
Our own two replays need not show that. The worst of 500 honest parts on a toy scored 0.81."""
QUICK_BURN_IN = math.ceil(math.log(0.05) / math.log(MOMENTUM))
"""For the first replay: the twentieth of the momentum that is left then costs 0.02 at most."""
WITHOUT_MOMENTUM = 0.4
"""About what honest work scores against a replay with no burn-in at all."""
UNRELATED = 0.1
"""After a short burn-in only a score below this fails, as noise and other rows do."""
KEPT_SAMPLES = math.ceil(math.log(0.01) / math.log(factors.MEMORY))
"""Earlier measurements make up under a hundredth of a factor."""
NEXT_TO_ZERO = 2**-5
"""Of the least code, or of a step. Of normally distributed values, one in a hundred is."""
CACHE_BYTES = 2**28
_FLOAT32_ERRORS = 2**-19
"""Of a weight: a few times its last bit, over the root of what the bar allows."""
_PAGES_AT_ONCE = 16

Factors = tuple[Refresh, ...]
Turn = Callable[[Callable[[Trainer], Any]], Awaitable[Any]]
"""Calls its argument on a thread, with a trainer that stays as the last call left it."""


class InconclusiveError(Exception):
    """The replay can show nothing, and another try would not."""


class Replayed(NamedTuple):
    exact: Tensor
    rounded: Tensor
    faint: float = 0.0
    """A sum of squares that is next to nothing for this part."""

    @property
    def is_empty(self) -> bool:
        """As the rows of tokens that did not occur are."""
        return float(self.rounded.square().sum()) < self.faint


def score(sent: Tensor, ours: Replayed) -> float:
    """Of what was sent, against a replay that is rounded alike. For equal lengths it is their
    cosine, but a wrong length counts too, and sending nothing scores 0.

    No code stands for zero, so a value that is next to it is rounded up or down by chance. And a
    part that training left alone holds only the rounding errors of float32.
    """
    is_either = ours.exact.abs() < NEXT_TO_ZERO * ours.rounded.abs()
    due, sent = ours.rounded.copysign(sent).where(is_either, ours.rounded).double(), sent.double()
    squares = float(sent.square().sum() + due.square().sum()) + ours.faint
    return max(1 - float((sent - due).square().sum()) / squares, -1.0) if squares else 1.0


def bar_for(script: Script, agreement: float = 1.0, most: float = BAR) -> float:
    """`agreement` is the score between our own two replays. Two results that each stray that far
    from the truth agree by its square."""
    lacking = 0.0 if script.burn_in is None else (1 - WITHOUT_MOMENTUM) * MOMENTUM**script.burn_in
    return min(most, max(agreement, 0.0) ** 2 * (1 - lacking))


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
    def first_place(self) -> int:
        """The earliest one whose weights either replay needs."""
        script, path = self.script(BURN_IN), self.path
        moments = path.moments[script.start : script.end + 1]
        measured = (path.chain.places[e.factors[0].record] for e in moments if e.factors)
        return min([moments[0].place or 0, *measured])

    def describe(self, found: "Finding | None") -> str:
        stretch = self.stretch
        where = f"its steps {stretch.first_step}-{stretch.last_step}, in record {stretch.record},"
        if found is None:
            return f"{where} are not the steps that its header names"
        return f"{where} score {found.score:.3f} against a replay, where the bar is {found.bar:.3f}"


class Finding(NamedTuple):
    score: float
    bar: float
    replayed: Tensor
    """Rounded, as the miner's part is."""

    @property
    def passes(self) -> bool:
        return self.score >= self.bar


class Replayer:
    """One replay at a time. It raises `UnavailableError` for what is ours to lack."""

    def __init__(
        self,
        rule: UpdateRule,
        spec: RunSpec,
        shards: ShardCache,
        hash_of: Callable[[int], Awaitable[str]],
        read: Callable[[str], bytes],
        turn: Turn,
    ) -> None:
        self.rule, self.shards, self.hash_of, self.read = rule, shards, hash_of, read
        self.learning_rate, self.turn = spec.inner.learning_rate, turn
        has_experts = any(value for key, value in spec.model.items() if key.endswith("experts"))
        self._bar_for = partial(bar_for, most=BAR_WITH_EXPERTS if has_experts else BAR)
        self.cache: OrderedDict[tuple[object, ...], list[Tensor]] = OrderedDict()
        """Factors, which most miners share."""

    async def first(self, cases: Sequence[Case]) -> list[Finding]:
        """Of one miner's parts, all in one replay."""
        replayed = await self._repeat(cases, QUICK_BURN_IN, other_precision=False)
        found = [
            Finding(
                score(self._sent(case), ours),
                self._bar_for(case.script(QUICK_BURN_IN)),
                ours.rounded,
            )
            for case, ours in zip(cases, replayed, strict=True)
        ]
        if all(each.is_empty for each in replayed) and all(each.passes for each in found):
            raise InconclusiveError("its training left the drawn part alone")
        return found

    async def second(self, case: Case, first: Finding) -> Finding:
        script, sent = case.script(BURN_IN), self._sent(case)
        (ours,) = await self._repeat([case], BURN_IN, other_precision=True)
        best = max(first.score, score(sent, ours))
        agreement = score(first.replayed, ours)
        if best < BAR and agreement < WITHOUT_MOMENTUM:
            raise InconclusiveError(f"our own two replays agree by only {agreement:.2f}")
        found = Finding(best, self._bar_for(script, agreement), ours.rounded)
        is_hasty = script.burn_in is not None and script.burn_in < QUICK_BURN_IN
        if UNRELATED < best < found.bar and is_hasty:
            raise InconclusiveError(
                f"it scored {best:.2f} after a burn-in of only {script.burn_in} steps"
            )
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
        self._public = await asyncio.to_thread(
            PublicWeights, self._tools.rule, path.chain, self._tools.read,
            min([start.place, *self._wanted]),
        )  # fmt: skip
        await self._turn(partial(_load_factors, known))
        for each in due:
            await self._measure(each, fresh=each[-1].fresh or (known is None and each is due[0]))
        await self._advance(start.place)
        await self._turn(self._begin)
        found: dict[Script, Replayed] = {}
        for index in self._indices:
            for script in (each for each in self._scripts if each.end == index):
                found[script] = await self._turn(partial(self._part, script.span))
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

    def _begin(self, trainer: Trainer) -> None:
        trainer.write_weights(self._public[self._layout.whole])
        trainer.reset_optimizer()

    async def _play(self, index: int) -> None:
        event, after = self._path.events[index], self._path.moments[index + 1]
        match event:
            case Steps():
                self._rate_factor = event.rate_factor
                for first in range(0, event.count, _PAGES_AT_ONCE):
                    for page in await self._pages(event, first):
                        await self._turn(
                            partial(Trainer.step, page=page, rate_factor=event.rate_factor)
                        )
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

    def _merged_cuts(self, index: int, fragment: int) -> Iterator[int]:
        """The next one of that fragment, if any."""
        for event in self._path.events[index : self._indices.stop]:
            if isinstance(event, Shift) and event.fragment == fragment and event.merged is not None:
                yield event.merged
                return

    def _progress(self, span: Span, trainer: Trainer) -> Tensor:
        trainer.read_weights(values := torch.empty(span.size), span.start)
        return self._public[span].sub_(values)

    def _part(self, span: Span, trainer: Trainer) -> Replayed:
        rule, values = self._tools.rule, self._progress(span, trainer)
        if not math.isfinite(values.abs().sum()):
            raise InconclusiveError("our replay is not finite")
        step = STEP_RMS * self._tools.learning_rate * self._rate_factor
        faint = span.size * (NEXT_TO_ZERO * step) ** 2
        faint += _FLOAT32_ERRORS**2 * float(self._public[span].square().sum())
        return Replayed(values, rule.decode(span, rule.encode(span, values)), faint)

    def _take_out(self, event: Shift, sent: Tensor, trainer: Trainer) -> None:
        fragment = self._layout.fragments[event.fragment]
        for span in self._path.spans_merged(place) if (place := self._places[event.record]) else ():
            trainer.add_to_weights(sent[span.within(fragment).slice], span.start)

    async def _advance(self, place: int, *, follow: bool = False) -> None:
        """Move the public weights on; with `follow`, the trainer's by as much."""
        public, whole = self._public, self._layout.whole

        def step() -> tuple[Tensor, int] | None:
            if public.place in self._wanted:
                self._held[public.place] = public[whole]
            span = self._layout.fragments[self._path.chain.entry(public.place + 1).fragment]
            before = public[span] if follow else None
            public.step()
            return None if before is None else (public[span].sub_(before), span.start)

        while public.place < place:
            if moved := await asyncio.to_thread(step):
                await self._turn(lambda trainer: trainer.add_to_weights(*moved))

    async def _measure(self, factors: Factors, *, fresh: bool) -> None:
        event, cache, key = factors[-1], self._tools.cache, self._key(factors)
        await self._advance(place := self._places[event.record])
        held = self._held.pop(place, None)
        if key in cache:
            cache.move_to_end(key)
            await self._turn(partial(_load_factors, cache[key]))
            return
        number = self._path.chain.marks[place].number
        rows = await factor_rows(self._tools.shards, event.block, number)

        def measure(trainer: Trainer) -> list[Tensor] | None:
            trainer.read_weights(own := torch.empty(self._layout.size))
            trainer.write_weights(self._public[self._layout.whole] if held is None else held)
            trainer.refresh_factors(rows, fresh)
            trainer.write_weights(own)
            state = trainer.optimizer.factor_state()
            fits = sum(each.nbytes for each in state) <= CACHE_BYTES
            return [each.to("cpu", copy=True) for each in state] if fits else None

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

    async def _turn(self, work: Callable[[Trainer], Any]) -> Any:
        def in_precision(trainer: Trainer) -> Any:
            with trainer.other_precision() if self._other_precision else nullcontext():
                return work(trainer)

        return await self._tools.turn(in_precision)


def _load_factors(state: list[Tensor] | None, trainer: Trainer) -> None:
    """With none, those of a trainer that has measured nothing."""
    if state is None:
        trainer.optimizer.refresh_factors((), fresh=True)
    else:
        torch._foreach_copy_(trainer.optimizer.factor_state(), state)
