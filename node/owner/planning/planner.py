"""The planner: a pure function from a model, a fleet and a budget to a run spec.

What counts is the number of outer steps, so a round is as short as the links allow. Whatever the
source or the owner states is kept, and the rest is chosen around it. Rounds pass by the clock, so
what holds fast miners to a budget is the spec's limit on their steps in a round.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from node.owner.planning import pace, training
from node.owner.planning.efficiency import Case, nearest_case
from node.owner.planning.fleet import Fleet
from node.owner.planning.hardware import MINERS
from node.owner.recipes.needs import BLOCK_SECONDS, Needs
from node.owner.recipes.recipe import StepSchedule
from node.owner.spec_file import validate_spec
from protocol.base.errors import OperatorError
from protocol.spec import LATEST_VERSION, Deadlines, RunSpec
from protocol.spec.hub_plan import hub_plan
from protocol.training.config import MAX_ROUNDS
from protocol.training.memory import ModelSize

Document = dict[str, Any]

STEPS_A_ROUND = 15
"""The fewest: as many as the quality benchmark takes."""
FEWEST_ROUNDS = 4
"""Whatever the budget: a warm-up and a decay need that many."""
USUAL_ROUNDS = 100
"""A run with no end is judged as if it had as many rounds as the quality benchmark."""
MOST_OVERRUN = 1.25
"""Rounds are whole, so a run may take this many times its budget."""
TOKENS_A_PARAMETER = 20
"""Chinchilla's compute-optimal ratio. Continued training gets one."""
STEP_LIMIT = "max_steps_per_round"
HUB_BUDGET = {"gb_per_day": 48, "gb_stored": 190}


@dataclass(frozen=True)
class Chats:
    """A prepared corpus that has some."""

    tokens: int
    sequence_length: int


@dataclass(frozen=True)
class Request:
    size: ModelSize
    context: int | None
    """The most positions that the model takes."""
    fleet: Fleet
    stated: Document
    """Keys of the spec that the source or the owner decided; at least `name` and `model`."""
    tokens: float | None = None
    schedule: StepSchedule | None = None
    """The source's own."""
    steps_per_round: int | None = None
    """Turns that schedule into rounds, in place of the fleet's own steps."""
    source: str = "the model"
    """Named in errors."""
    chats: Chats | None = None

    @property
    def has_own_seats(self) -> bool:
        return "seats" in _section(self.stated, "roster")

    @property
    def budget(self) -> float | None:
        """In tokens. None, if the run's length was stated in another way; but however many rounds
        fine-tuning is given, it does not read its chats more often."""
        has_own_rounds = "rounds" in self.stated and not (self.chats and _is_pretrained(self))
        has_own_end = has_own_rounds or (self.schedule and self.schedule.total)
        return self.tokens or (None if has_own_end else _usual_tokens(self))


@dataclass(frozen=True)
class Plan:
    request: Request
    document: Document
    """Only the keys that were chosen or stated."""
    spec: RunSpec

    @property
    def miners(self) -> int:
        return _miners(self.request, self.spec)

    @property
    def needs(self) -> Needs:
        return Needs.of(self.spec, self.request.size)

    @property
    def tokens_per_second(self) -> float:
        """One miner's."""
        return self.request.fleet.speed(self.spec, self.request.size)

    @property
    def steps_per_round(self) -> int:
        return _steps(self.request, self.spec, self.spec.blocks_per_round)

    @property
    def tokens(self) -> int:
        a_round = _round_tokens(self.request, self.spec, self.spec.blocks_per_round)
        return round((self.spec.rounds or 0) * self.miners * a_round)

    @property
    def budget(self) -> float | None:
        return self.request.budget

    @property
    def overruns(self) -> bool:
        return self.budget is not None and self.tokens > MOST_OVERRUN * self.budget

    @property
    def is_crowded(self) -> bool:
        """Whether the miners would overrun the budget if they never rested."""
        seconds = (self.spec.rounds or 0) * self.spec.blocks_per_round * BLOCK_SECONDS
        tokens = seconds * self.miners * self.tokens_per_second
        return self.budget is not None and tokens > MOST_OVERRUN * self.budget

    @property
    def phases(self) -> pace.Phases:
        return pace.Phases.of(self.spec, self.request.size, self.request.fleet)

    @property
    def has_headroom(self) -> bool:
        return pace.has_headroom(self.spec, self.phases)

    @property
    def efficiency(self) -> float:
        return self.nearest_case.scaled_to(self.miners, self.spec.rounds or USUAL_ROUNDS)

    @property
    def nearest_case(self) -> Case:
        codec, rounds = "dense", self.spec.rounds or USUAL_ROUNDS
        return nearest_case(codec, self.miners, rounds, fine_tuning=_is_fine_tuning(self.request))


def plan_run(request: Request) -> Plan:
    """A large fleet gets only the seats that the budget keeps busy. A handful keeps its own, and
    rests, so that no friend is left out."""
    plan, miners = plan_for_all(request), request.fleet.miners
    if (
        not plan.is_crowded
        or request.has_own_seats
        or request.stated.keys() & {"rounds", STEP_LIMIT}
    ):
        return plan

    def seating(miners: int) -> Plan:
        return plan_for_all(replace(request, fleet=replace(request.fleet, miners=miners)))

    counts = range(min(MINERS, miners), miners + 1)
    too_many = bisect_left(counts, True, key=lambda miners: seating(miners).is_crowded)
    return replace(seating(counts[max(too_many - 1, 0)]), request=request)


def plan_for_all(request: Request) -> Plan:
    chosen = _first_choices(request)
    chosen["inner"]["batch_size"] = _batch_size(request, _draft(chosen, request))
    draft = _draft(chosen, request)
    chosen |= _pace(request, draft)
    chosen |= _end_and_schedule(request, draft, chosen["blocks_per_round"])
    chosen["publish"] = _hub_budget(request, _validate(_merge(chosen, request.stated), request))
    document = _merge(chosen, request.stated)
    return Plan(request, document, _validate(document, request))


def _first_choices(request: Request) -> Document:
    """Those that depend on neither the pace nor the budget."""
    fleet = request.fleet
    inner = training.inner_defaults(request.size, request.context, _is_pretrained(request))
    if request.stated.get("lora"):
        inner["learning_rate"] = training.LORA_RATE
    if request.chats:
        inner["sequence_length"] = request.chats.sequence_length
    chosen: Document = {
        "version": LATEST_VERSION,
        "inner": inner,
        "roster": {"seats": fleet.miners, "newcomer_seats": math.ceil(fleet.miners / 8)},
    }
    if fleet.gpus_per_miner > 1:
        chosen["sharding"] = True
    return chosen


def _draft(chosen: Document, request: Request) -> RunSpec:
    """The choices so far, checked. A stated pace or schedule may be whole only once ours joins."""
    later = ("blocks_per_round", "deadlines", "schedule", "coordinators")
    stated = {key: value for key, value in request.stated.items() if key not in later}
    return _validate(_merge(chosen, stated), request)


def _batch_size(request: Request, draft: RunSpec) -> int:
    """Small enough that a slow card still takes its steps in the round that the links allow."""
    miners, length = _miners(request, draft), draft.inner.sequence_length
    blocks = _stated_blocks(request) or _shortest_round(request, draft, 0)
    a_round = request.fleet.speed(draft, request.size) * blocks * BLOCK_SECONDS
    budget, most = request.budget or math.inf, a_round / STEPS_A_ROUND
    usual = request.tokens or _usual_tokens(request)
    tokens = min(draft.rounds * miners * a_round, budget) if draft.rounds else usual
    if tokens < (draft.rounds or FEWEST_ROUNDS) * miners * a_round:
        # Miners that would only rest have the time for small steps, and the run needs many.
        most = min(most, tokens / miners / training.FEWEST_STEPS)
    return training.batch_size(request.size, length, training.global_batch(tokens) / miners, most)


def _pace(request: Request, draft: RunSpec) -> Document:
    step = draft.inner.page_tokens / request.fleet.speed(draft, request.size)
    steps = request.steps_per_round if request.schedule else None
    least = (steps or STEPS_A_ROUND) * step / BLOCK_SECONDS
    blocks = _stated_blocks(request) or _shortest_round(request, draft, least)
    deadlines = _stated_deadlines(request)
    if len(deadlines) < len(Deadlines.model_fields):
        phases = pace.Phases.of(draft, request.size, request.fleet)
        deadlines = pace.choose_deadlines(blocks, phases, deadlines)
    return {"blocks_per_round": blocks, "deadlines": deadlines}


def _shortest_round(request: Request, draft: RunSpec, least: float) -> int:
    phases = pace.Phases.of(draft, request.size, request.fleet)
    return pace.shortest_round(phases, _stated_deadlines(request), least)


def _end_and_schedule(request: Request, draft: RunSpec, blocks: int) -> Document:
    theirs = request.schedule
    if theirs and theirs.total and not request.tokens:
        return theirs.in_rounds(request.steps_per_round or _steps(request, draft, blocks))
    a_round = _miners(request, draft) * _round_tokens(request, draft, blocks)
    rounds = draft.rounds or _rounds(request, a_round)
    limit = _step_limit(request, draft, rounds, rounds * a_round)
    steps, end = _steps(request, draft.model_copy(update=limit), blocks), {"rounds": rounds} | limit
    if theirs:
        per_round = request.steps_per_round or steps
        return training.stretched(theirs, rounds * per_round).in_rounds(per_round) | end
    schedule = training.own_schedule(rounds, steps, _is_pretrained(request))
    stated = _counts(schedule | _section(request.stated, "schedule"))
    left = rounds - stated.get("warmup_rounds", 0) - stated.get("hold_rounds", 0)
    return end | {"schedule": schedule | {"decay_rounds": max(left, 1)}}


def _step_limit(request: Request, draft: RunSpec, rounds: int, unlimited: float) -> dict[str, int]:
    """Each miner's share of the budget. A stated budget, and that of chats, must hold on cards
    that are faster than we assume; the usual one of text only needs a limit if ours overrun it."""
    budget = request.budget
    if not budget or STEP_LIMIT in request.stated:
        return {}
    if not (request.tokens or request.chats or unlimited > MOST_OVERRUN * budget):
        return {}
    a_step = _miners(request, draft) * draft.inner.page_tokens
    return {STEP_LIMIT: math.ceil(budget / (rounds * a_step))}


def _rounds(request: Request, tokens_a_round: float) -> int:
    rounds = math.ceil((request.tokens or _usual_tokens(request)) / tokens_a_round)
    if rounds > MAX_ROUNDS:
        raise OperatorError(
            f"these miners would need over {MAX_ROUNDS:,} rounds; lower --tokens, or add miners"
        )
    return max(rounds, FEWEST_ROUNDS)


def _hub_budget(request: Request, spec: RunSpec) -> Document:
    """The usual budget, doubled until it holds the least that this model must publish."""
    budget = dict(HUB_BUDGET) if spec.version > 1 else {}
    while budget:
        trial = spec.model_copy(update={"publish": spec.publish.model_copy(update=budget)})
        if hub_plan(trial, request.size.parameters).fits(trial):
            break
        budget = {key: 2 * limit for key, limit in budget.items()}
    return budget


def _miners(request: Request, spec: RunSpec) -> int:
    return min(request.fleet.miners, spec.roster.seats)


def _round_tokens(request: Request, spec: RunSpec, blocks: int) -> float:
    """One miner's."""
    tokens = request.fleet.speed(spec, request.size) * blocks * BLOCK_SECONDS
    return min(tokens, (spec.max_steps_per_round or math.inf) * spec.inner.page_tokens)


def _steps(request: Request, spec: RunSpec, blocks: int) -> int:
    return max(round(_round_tokens(request, spec, blocks) / spec.inner.page_tokens), 1)


def _usual_tokens(request: Request) -> int:
    if request.chats:
        return training.EPOCHS * request.chats.tokens
    return request.size.total * (1 if _is_pretrained(request) else TOKENS_A_PARAMETER)


def _is_pretrained(request: Request) -> bool:
    return bool(request.stated.get("start_from"))


def _is_fine_tuning(request: Request) -> bool:
    return _is_pretrained(request) and bool(request.chats or request.stated.get("lora"))


def _stated_blocks(request: Request) -> int | None:
    return _counts(request.stated).get("blocks_per_round")


def _stated_deadlines(request: Request) -> dict[str, int]:
    stated = _counts(_section(request.stated, "deadlines"))
    return {phase: stated[phase] for phase in Deadlines.model_fields if stated.get(phase)}


def _counts(section: Mapping[str, Any]) -> dict[str, int]:
    """A value of another kind is left for the spec's validation, which explains it."""
    return {key: value for key, value in section.items() if type(value) is int and value >= 0}


def _section(document: Mapping[str, Any], key: str) -> Document:
    return section if isinstance(section := document.get(key), dict) else {}


def _merge(chosen: Document, stated: Document) -> Document:
    sections = {
        key: chosen[key] | stated[key]
        for key in chosen
        if isinstance(chosen[key], dict) and isinstance(stated.get(key), dict)
    }
    return {key: value for key, value in (chosen | stated | sections).items() if value != {}}


def _validate(document: Document, request: Request) -> RunSpec:
    return validate_spec(document, f"the run spec for {request.source}")
