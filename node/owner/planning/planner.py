"""The planner: a pure function from a model, a fleet and a budget to a run spec.

Outer steps come as fast as the links and the work allow, whatever a round's length. So the planner
first chooses what makes them frequent: the bits, the fragments and the batch. Then comes the
shortest round that a newcomer can catch up with, and last the run's length, schedule and rate.
Whatever the source or the owner states is kept, and the rest is chosen around it.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from node.owner.planning import pace, training
from node.owner.planning.hardware import CPU, MINERS
from node.owner.planning.plan import MOST_OVERRUN, Document, Plan, Request
from node.owner.recipes.needs import BLOCK_SECONDS
from node.owner.spec_file import validate_spec
from protocol.base.errors import OperatorError
from protocol.spec import LATEST_VERSION, Deadlines
from protocol.spec.hub_plan import DAY_BLOCKS, GB, hub_plan
from protocol.training.config import MAX_ROUNDS
from protocol.update.config import OWN_LOOP

FEWEST_ROUNDS = 4
"""Whatever the budget: the rate changes only between rounds."""
STEP_LIMIT = "max_steps_per_round"
HUB_BUDGET = {"gb_per_day": 48, "gb_stored": 190}

_FEWEST_STEPS = 250
"""In a whole run, even if that makes them inefficient."""
_PACE = ("blocks_per_round", "deadlines")
_DRAFT_PACE = {"blocks_per_round": pace.LONGEST_ROUND}


def plan_run(request: Request) -> Plan:
    """A large fleet gets only the seats that the budget keeps busy. A handful keeps its own, and
    rests, so that no friend is left out."""
    plan, miners = plan_for_all(request), request.fleet.miners
    is_fixed = "seats" in request.section("roster") or request.stated.keys() & {
        "rounds",
        STEP_LIMIT,
    }
    if is_fixed or miners <= MINERS or not plan.is_crowded:
        return plan

    def seating(miners: int) -> Plan:
        return plan_for_all(replace(request, fleet=replace(request.fleet, miners=miners)))

    counts = range(MINERS, miners + 1)
    too_many = bisect_left(counts, True, key=lambda miners: seating(miners).is_crowded)
    return replace(seating(counts[max(too_many - 1, 0)]), request=request)


def plan_for_all(request: Request) -> Plan:
    """The most efficient; among equals, the one that rounds least."""
    plans = (_plan_with(update, request) for update in _updates(request))
    return max(plans, key=lambda plan: round(plan.efficiency, 2))


def _updates(request: Request) -> Iterator[Document]:
    """Only the linear step is white enough to be rounded to one or two bits. Two fragments double
    the outer steps where even one step to a sync is too much, but delay each result for longer."""
    settings: list[Document] = [{"bits": bits, "result_bits": bits} for bits in (2, 1)]
    if request.section("inner").get("optimizer", "kron") != "kron":
        settings = [{key: value for key, value in asdict(OWN_LOOP).items() if value is not None}]
    for fragments in (4,) if request.is_fine_tuning else (4, 2):
        yield from (each | {"fragments": fragments} for each in settings)


def _plan_with(update: Document, request: Request) -> Plan:
    fleet, seats = request.fleet, request.fleet.seats or request.fleet.miners
    inner = training.inner_defaults(request.size, request.context, request.is_pretrained)
    inner["sequence_length"] = request.chat_length or inner["sequence_length"]
    chosen: Document = {
        "version": LATEST_VERSION,
        "inner": inner,
        "update": update,
        "roster": {"seats": seats, "newcomer_seats": math.ceil(seats / 8)},
        **({"sharding": True} if fleet.gpus_per_miner > 1 else {}),
    }
    # A stated pace or schedule may be whole only once ours joins it.
    inner["batch_size"] = _batch_size(_draft(chosen | _DRAFT_PACE, request, *_PACE, "schedule"))
    draft = _draft(chosen | _DRAFT_PACE, request, *_PACE, "schedule")
    update["steps_per_sync"] = _steps_per_sync(draft)
    chosen |= _pace(_draft(chosen | _DRAFT_PACE, request, *_PACE, "schedule"))
    chosen |= _end_and_schedule(_draft(chosen, request, "schedule"))
    draft = _draft(chosen, request)
    steps = round((draft.tokens or request.wanted_tokens) / draft.tokens_per_round)
    rate = training.learning_rate(draft.spec, request.size, steps * draft.steps_per_round)
    chosen["inner"] = {"optimizer": "kron", "learning_rate": rate} | inner
    return _draft(chosen | {"publish": _hub_budget(draft)} | _audits(draft), request)


def _audits(draft: Plan) -> Document:
    """As many replays as keep a card like a miner's three quarters busy. Fewer than the
    default lengthen the time of vesting."""
    steps = draft.spec.period * draft.round_seconds / draft.step_seconds
    fit = max(math.floor(0.75 * steps / draft.replay_steps), 1)
    is_fewer = draft.spec.is_replayed and fit < draft.spec.incentives.audits
    return {"incentives": {"audits": fit}} if is_fewer else {}


def _batch_size(draft: Plan) -> int:
    """A miner's share of the batch that suits the budget; or as little as a quarter of it, so that
    a step for each fragment fits into the time that the link needs anyway."""
    request, spec = draft.request, draft.spec
    tokens = request.wanted_tokens
    a_round = draft.miners * draft.tokens_per_second * pace.SHORTEST_ROUND * BLOCK_SECONDS
    if spec.rounds and not request.budget:
        tokens = spec.rounds * a_round
    share = training.global_batch(tokens) / draft.miners
    sending = pace.transfer_seconds(draft.traffic.busiest_up, request.fleet.link)
    fitting = draft.tokens_per_second * sending / spec.update.fragments
    # Miners that would only rest have the time for steps that are too small to be efficient.
    rests = tokens < (spec.rounds or FEWEST_ROUNDS) * a_round
    most = share if rests else tokens / draft.miners / _FEWEST_STEPS
    wanted = min(max(fitting, share / 4), share)
    return training.batch_size(request.size, spec.inner.sequence_length, wanted, most)


def _steps_per_sync(draft: Plan) -> int:
    spec, size, fleet = draft.spec, draft.request.size, draft.request.fleet
    on_cpu = fleet.card_for(size) == CPU
    steps = pace.steps_between_syncs(spec, size.parameters, draft.step_seconds, on_cpu)
    if fleet.traffic:
        outer = DAY_BLOCKS * BLOCK_SECONDS * draft.traffic.up / (fleet.traffic * GB)
        steps = max(steps, math.ceil(outer / (spec.update.fragments * draft.step_seconds)))
    return min(steps, 2**20)


def _pace(draft: Plan) -> Document:
    """The phases are those of the shortest round, in which storing the state weighs most."""
    request, stated = draft.request, _counts(draft.request.section("deadlines"))
    stated = {phase: stated[phase] for phase in Deadlines.model_fields if stated.get(phase)}
    steps = request.steps_per_round if request.schedule else None
    seconds = max(draft.catch_up_seconds / pace.CATCH_UP_ROUNDS, (steps or 0) * draft.step_seconds)

    def wanted(blocks: int) -> dict[str, int]:
        spec = draft.spec.model_copy(update={"blocks_per_round": blocks})
        return replace(draft, spec=spec).phase_blocks

    if not (blocks := _counts(request.stated).get("blocks_per_round")):
        blocks = pace.shortest_round(draft.phase_blocks, stated, seconds)
        blocks = pace.shortest_round(wanted(blocks), stated, seconds)
    if len(stated) < len(Deadlines.model_fields):
        stated = pace.choose_deadlines(blocks, wanted(blocks), stated)
    return {"blocks_per_round": blocks, "deadlines": stated}


def _end_and_schedule(draft: Plan) -> Document:
    request, theirs = draft.request, draft.request.schedule
    if theirs and theirs.total and not request.tokens:
        return theirs.in_rounds(request.steps_per_round or draft.steps_per_round)
    rounds = draft.spec.rounds or _rounds(draft)
    limit = _step_limit(draft, rounds)
    steps, end = min([draft.steps_per_round, *limit.values()]), {"rounds": rounds} | limit
    if theirs:
        per_round = request.steps_per_round or steps
        return training.stretched(theirs, rounds * per_round).in_rounds(per_round) | end
    schedule = training.own_schedule(rounds, steps)
    stated = _counts(schedule | request.section("schedule"))
    left = rounds - stated.get("warmup_rounds", 0) - stated.get("hold_rounds", 0)
    return end | {"schedule": schedule | {"decay_rounds": max(left, 1)}}


def _rounds(draft: Plan) -> int:
    rounds = math.ceil(draft.request.wanted_tokens / draft.tokens_per_round)
    if rounds > MAX_ROUNDS:
        raise OperatorError(
            f"these miners would need over {MAX_ROUNDS:,} rounds; lower --tokens, or add miners"
        )
    return max(rounds, FEWEST_ROUNDS)


def _step_limit(draft: Plan, rounds: int) -> dict[str, int]:
    """Each miner's share of the budget. A stated budget, and one of epochs, must hold on cards that
    are faster than we assume; the usual one only needs a limit if ours overrun it."""
    request = draft.request
    if not (budget := request.budget) or STEP_LIMIT in request.stated:
        return {}
    overruns = rounds * draft.tokens_per_round > MOST_OVERRUN * budget
    if not (request.tokens or request.counts_epochs or overruns):
        return {}
    return {STEP_LIMIT: math.ceil(budget / (rounds * draft.miners * draft.spec.inner.page_tokens))}


def _hub_budget(draft: Plan) -> Document:
    """The usual budget, doubled until it holds the least that this model must publish."""
    spec, budget = draft.spec, dict(HUB_BUDGET)
    while True:
        trial = spec.model_copy(update={"publish": spec.publish.model_copy(update=budget)})
        if hub_plan(trial, draft.request.size.parameters).fits(trial):
            return budget
        budget = {key: 2 * limit for key, limit in budget.items()}


def _draft(chosen: Document, request: Request, *later: str) -> Plan:
    """The choices so far under what is stated, but for the `later` keys."""
    stated = {key: value for key, value in request.stated.items() if key not in later}
    sections = {
        key: value | stated[key]
        for key, value in chosen.items()
        if isinstance(value, dict) and isinstance(stated.get(key), dict)
    }
    document = {key: value for key, value in (chosen | stated | sections).items() if value != {}}
    return Plan(request, document, validate_spec(document, f"the run spec for {request.source}"))


def _counts(section: Mapping[str, Any]) -> dict[str, int]:
    """A value of another kind is left for the spec's validation, which explains it."""
    return {key: value for key, value in section.items() if type(value) is int and value >= 0}
